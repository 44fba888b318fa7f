"""Where a run came from: its command, its folder and its commit. Never its environment."""

import itertools
import re
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from trainmon.runtime.terminal.text import redacted

_HIDDEN = "***"
_GIT_SECONDS = 2.0
_MAX_ARGUMENTS, _MAX_CHARACTERS = 500, 2000
# Such as --hf-token or wandb.api_key, but not --max-tokens, --eos-token or --pad-token.
_SECRET_NAME = re.compile(
    r"[-+]*([\w.-]*[._-])?(password|passwd|secret|(api|access|secret|wandb)[._-]?key)"
    r"|[-+]*([\w.-]*\.)?(([\w-]*[_-])?(hf|hub|auth|access|api|trainmon|wandb|github)[_-])?token",
    re.IGNORECASE,
)
# In a URL: a user and a password, or a bot's id and key where a host would be.
_CREDENTIALS = re.compile(
    r"(?<=://)(?:[^/@\s:]*:(?!\d+/)\S*(?=@)|[^/\s]+(?=@)|\d+:(?!\d+\b)[^/\s]+)"
)
_QUERY_SECRET = re.compile(
    r"([?&][\w-]*(?:token|key|secret|password|sig\w*)=)[^&\s]+", re.IGNORECASE
)


class Origin(NamedTuple):
    command: tuple[str, ...]
    working_directory: str | None
    script_folder: Path | None

    @classmethod
    def of_this_process(cls, secrets: Sequence[str]) -> "Origin":
        folder = script_folder = None
        with suppress(OSError):  # the working directory has been deleted
            folder = str(Path.cwd())
            if script := getattr(sys.modules.get("__main__"), "__file__", None):
                script_folder = Path(script).absolute().parent
        return cls(without_secrets(sys.orig_argv[:_MAX_ARGUMENTS], secrets), folder, script_folder)

    def git_commit(self) -> str | None:
        """Of the script, or else of the working directory. It runs git, so it may take a while."""
        is_installed = self.script_folder and "site-packages" in self.script_folder.parts
        for folder in filter(
            None, (not is_installed and self.script_folder, self.working_directory)
        ):
            with suppress(OSError, subprocess.SubprocessError):
                return subprocess.check_output(
                    ["git", "-C", str(folder), "rev-parse", "--verify", "HEAD"],
                    stdin=subprocess.DEVNULL,
                    stderr=subprocess.DEVNULL,
                    timeout=_GIT_SECONDS,
                    text=True,
                ).strip()
        return None


def without_secrets(arguments: list[str], secrets: Sequence[str]) -> tuple[str, ...]:
    def shown(before: str, argument: str) -> str:
        name, equals, value = argument.partition("=")
        if equals and (_SECRET_NAME.fullmatch(name) or value in secrets):
            return f"{name}={_HIDDEN}"
        is_value = before.startswith("-") and not argument.startswith("--")
        if argument in secrets or (is_value and _SECRET_NAME.fullmatch(before)):
            return _HIDDEN
        argument = redacted(argument, [s for s in secrets if "://" in s])  # such as one of a list
        argument = _CREDENTIALS.sub(_HIDDEN, argument[: 2 * _MAX_CHARACTERS])
        return _QUERY_SECRET.sub(rf"\1{_HIDDEN}", argument)[:_MAX_CHARACTERS]

    return tuple(itertools.starmap(shown, itertools.pairwise(["", *arguments])))
