class CommandError(Exception):
    """Ends the command with exit code 1 and its message, which is one line."""


class UnreachableError(CommandError):
    """Nothing answered at a run's address, or something that is not a run."""
