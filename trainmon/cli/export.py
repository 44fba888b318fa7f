"""`trainmon export`. Only the form that needs NumPy, pyarrow or TensorBoard imports them."""

import json
import sys
from importlib.util import find_spec
from typing import Annotated

import typer

from trainmon.runs.errors import CommandError
from trainmon.runs.find import find_history
from trainmon.runtime.history.attempts import RunHistory
from trainmon.runtime.inputs import expand_home, is_url
from trainmon.runtime.terminal.text import printable


def export(
    context: typer.Context,
    run: Annotated[
        str | None,
        typer.Argument(
            metavar="RUN", help="A run's name or id. Default: the one live run, or else the last."
        ),
    ] = None,
    events: Annotated[
        bool, typer.Option("--events", help="Print the events instead, as JSON lines.")
    ] = False,
    tensorboard: Annotated[
        str | None,
        typer.Option(metavar="DIR", help="Write an event file for TensorBoard instead."),
    ] = None,
) -> None:
    """Print every step of a run as CSV."""
    if events and tensorboard is not None:
        context.fail("give either --events or --tensorboard")
    if tensorboard is not None and (not tensorboard.strip() or is_url(tensorboard)):
        context.fail("--tensorboard needs a folder")
    history = find_history(run)
    try:
        if events:
            sys.stdout.writelines(json.dumps(event) + "\n" for event in history.events())
        elif tensorboard is None:
            from trainmon.cli.export_csv import write_csv

            write_csv(history, sys.stdout.buffer)
        else:
            _to_tensorboard(history, tensorboard)
    except BrokenPipeError:
        raise
    except OSError as error:
        raise CommandError(f"can't export {history.name}: {error}") from None


def _to_tensorboard(history: RunHistory, folder: str) -> None:
    if find_spec("tensorboard") is None:
        raise CommandError("--tensorboard needs TensorBoard: pip install 'trainmon[tensorboard]'")
    from trainmon.cli.export_tensorboard import write_event_file

    path = write_event_file(history, expand_home(folder))
    print(printable(f"wrote {history.name} to {path}"))
