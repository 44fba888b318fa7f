"""The entry point of the `trainmon` command."""

import atexit
import gc
import io
import os
import sys

from trainmon.cli.status import show_status
from trainmon.runs.errors import CommandError
from trainmon.runtime.inputs import NoFolderError
from trainmon.runtime.terminal.text import printable


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace", line_buffering=True)
    try:
        _run(sys.argv[1:])
    except (CommandError, NoFolderError) as error:
        print(f"trainmon: {printable(str(error))}", file=sys.stderr)
        sys.exit(1)
    except KeyboardInterrupt:
        sys.exit(130)
    except BrokenPipeError:  # as after `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # for the flush at exit
        sys.exit(1)


def _run(arguments: list[str]) -> None:
    # Scripts poll `status`, and loading Typer would double the time it takes.
    names = [argument for argument in arguments[1:] if argument != "--json"]
    if arguments[:1] == ["status"] and len(names) < 2 and not "".join(names).startswith("-"):
        atexit.register(gc.freeze)  # spares the exit a search for garbage
        show_status(names[0] if names else None, as_json="--json" in arguments)
    else:
        from trainmon.cli.commands import create_app

        create_app()(arguments, prog_name="trainmon")
