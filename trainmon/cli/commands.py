"""The subcommands of `trainmon` and their options."""

import json
import math
import time
from collections.abc import Iterator
from typing import Annotated

import typer

from trainmon.cli import views
from trainmon.cli.browser import open_page
from trainmon.cli.demo import demo
from trainmon.cli.errors import CommandError
from trainmon.cli.find import find_run
from trainmon.cli.orders import AsJson, RunName, add_subcommand
from trainmon.cli.runs import Run, RunInFolder, Sighting
from trainmon.cli.status import show_status
from trainmon.core.commands import COMMANDS
from trainmon.runtime.directory.layout import RunDirectory
from trainmon.runtime.terminal.text import printable
from trainmon.version import __version__

WATCH_SECONDS = 1.0


def create_app() -> typer.Typer:
    app = typer.Typer(
        help="Watch and control training runs.",
        callback=_options,
        no_args_is_help=True,
        add_completion=False,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,  # a traceback with locals would show the token
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    app.command("list")(list_runs)
    app.command("open")(open_in_browser)
    for function in (status, watch, stacks, demo):
        app.command()(function)
    for name, command in COMMANDS.items():
        add_subcommand(app, name, command)
    return app


def _show_version(wanted: bool) -> None:
    if wanted:
        typer.echo(f"trainmon {__version__}")
        raise typer.Exit


def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version and exit.")
    ] = False,
) -> None:
    pass


def list_runs(as_json: AsJson = False) -> None:
    """List the runs in the run directory, live ones first."""
    directory = RunDirectory()
    directory.prune()
    sightings = [s for run in directory.published() if (s := RunInFolder(run).look_in_folder())]
    sightings.sort(
        key=lambda s: math.inf if s.state == "live" else s.status.timestamp_seconds, reverse=True
    )
    if as_json:
        _echo_json([sighting.to_json() for sighting in sightings])
    elif not sightings:
        typer.echo(printable(f"no runs in {directory.path}"))
    else:
        views.show(views.run_table(sightings))


def status(run: RunName = None, as_json: AsJson = False) -> None:
    """Show a run's progress, or how it ended."""
    show_status(run, as_json)


def watch(run: RunName = None, as_json: AsJson = False) -> None:
    """Follow a run until it ends."""
    sightings = _follow(find_run(run, or_latest=True))
    if as_json:
        for sighting in sightings:
            _echo_json(sighting.to_json())
    else:
        views.show_each(sightings)


def stacks(run: RunName = None, as_json: AsJson = False) -> None:
    """Print the Python stacks of a run's process."""
    dump = find_run(run).connect().stacks()
    if as_json:
        _echo_json({"stacks": dump})
    else:
        typer.echo("\n".join(map(printable, dump.rstrip("\n").split("\n"))))


def open_in_browser(run: RunName = None, as_json: AsJson = False) -> None:
    """Open a run's live page, signed in."""
    page = open_page(find_run(run))
    if as_json:
        _echo_json({"url": page})
    else:
        typer.echo(printable(f"opened {page}"))


def _follow(run: Run) -> Iterator[Sighting]:
    while (sighting := run.look()).state == "live":
        yield sighting
        time.sleep(WATCH_SECONDS)
    yield sighting
    if sighting.state != "ended":
        raise CommandError(f"{sighting.status.name} is gone, and did not end in order")


def _echo_json(data: object) -> None:
    typer.echo(json.dumps(data))
