"""The entry point of the `trainmon` command."""

import atexit
import gc
import io
import os
import sys

from trainmon.cli.status import show_list, show_status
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
    # Scripts poll `status` and `list`, and loading Typer would double the time they take.
    command, as_json = arguments[:1], "--json" in arguments
    rest = [argument for argument in arguments[1:] if argument != "--json"]
    if command == ["status"] and len(rest) < 2 and not "".join(rest).startswith("-"):
        atexit.register(gc.freeze)  # spares the exit a search for garbage
        show_status(rest[0] if rest else None, as_json)
    elif command == ["list"] and rest in ([], ["--all"]):
        atexit.register(gc.freeze)
        show_list(bool(rest), as_json)
    else:
        from trainmon.cli.commands import create_app

        create_app()(arguments, prog_name="trainmon")
