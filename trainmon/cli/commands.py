"""The subcommands of `trainmon` and their options."""

import json
import math
import time
from collections.abc import Iterator
from dataclasses import asdict
from typing import Annotated

import typer

from trainmon.cli import views
from trainmon.cli.browser import open_page
from trainmon.cli.demo import demo
from trainmon.cli.errors import CommandError
from trainmon.cli.find import find_run
from trainmon.cli.runs import Order, Run, RunInFolder, Sighting
from trainmon.cli.status import show_status
from trainmon.core.intervals import parse_duration, parse_every
from trainmon.core.requests import Request
from trainmon.runtime.directory.layout import RunDirectory
from trainmon.runtime.terminal.text import join, printable
from trainmon.version import __version__

WATCH_SECONDS = 1.0

RunName = Annotated[
    str | None,
    typer.Argument(metavar="[RUN]", help="A run's name or URL. Default: the one live run."),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Wait = Annotated[bool, typer.Option(help="Wait for the outcome.")]
Timeout = Annotated[str, typer.Option(metavar="DURATION", help="How long to wait.")]
Interval = Annotated[
    str | None, typer.Option(metavar="INTERVAL", help="Like 15m, '500 steps', '1 epoch' or off.")
]

app = typer.Typer(
    help="Watch and control training runs.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,  # a traceback with locals would show the token
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _show_version(wanted: bool) -> None:
    if wanted:
        typer.echo(f"trainmon {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version and exit.")
    ] = False,
) -> None:
    pass


app.command()(demo)


@app.command("list")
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


@app.command()
def status(run: RunName = None, as_json: AsJson = False) -> None:
    """Show a run's progress, or how it ended."""
    show_status(run, as_json)


@app.command()
def watch(run: RunName = None, as_json: AsJson = False) -> None:
    """Follow a run until it ends."""
    sightings = _follow(find_run(run, or_latest=True))
    if as_json:
        for sighting in sightings:
            _echo_json(sighting.to_json())
    else:
        views.show_each(sightings)


@app.command()
def checkpoint(
    run: RunName = None, wait: Wait = True, timeout: Timeout = "1h", as_json: AsJson = False
) -> None:
    """Save a checkpoint at the next step."""
    _give(run, Order("checkpoint", _wait_seconds(wait, timeout)), as_json)


@app.command()
def evaluate(
    run: RunName = None, wait: Wait = True, timeout: Timeout = "1h", as_json: AsJson = False
) -> None:
    """Evaluate at the next step."""
    _give(run, Order("evaluate", _wait_seconds(wait, timeout)), as_json)


@app.command()
def stop(
    run: RunName = None,
    save: Annotated[bool, typer.Option(help="Save a checkpoint first.")] = True,
    wait: Wait = True,
    timeout: Timeout = "1h",
    as_json: AsJson = False,
) -> None:
    """Save and end the run at the next step."""
    _give(run, Order("stop", _wait_seconds(wait, timeout), save=save), as_json)


@app.command()
def schedule(
    run: RunName = None,
    save_every: Interval = None,
    eval_every: Interval = None,
    log_every: Interval = None,
    wait: Wait = True,
    timeout: Timeout = "1h",
    as_json: AsJson = False,
) -> None:
    """Show or change how often a run saves, evaluates and logs."""
    given = {"save_every": save_every, "eval_every": eval_every, "log_every": log_every}
    changes = {key: _interval(key, value) for key, value in given.items() if value is not None}
    if changes:
        _give(run, Order("schedule", _wait_seconds(wait, timeout), changes=changes), as_json)
    elif as_json:
        _echo_json(find_run(run).look().status.schedule)
    else:
        for key, every in find_run(run).look().status.schedule.items():
            typer.echo(printable(f"{key}: {every or 'off'}"))


@app.command()
def stacks(run: RunName = None, as_json: AsJson = False) -> None:
    """Print the Python stacks of a run's process."""
    dump = find_run(run).connect().stacks()
    if as_json:
        _echo_json({"stacks": dump})
    else:
        typer.echo("\n".join(map(printable, dump.rstrip("\n").split("\n"))))


@app.command("open")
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


def _give(run: str | None, order: Order, as_json: bool) -> None:
    request = find_run(run).carry_out(order)
    if as_json:
        _echo_json(asdict(request))
    if request.state == "failed":
        raise CommandError(f"{order.action} failed: {request.error}")
    if request.is_open and order.wait_seconds:
        raise CommandError(f"timed out: {order.action} is still {request.state}, and stays asked")
    if not as_json:
        typer.echo(printable(_outcome(order, request)))


def _outcome(order: Order, request: Request) -> str:
    if request.is_open:
        return f"{order.action} requested"
    changed = join(*(f"{key} is {every}" for key, every in order.changes.items()))
    done = {"checkpoint": "saved", "evaluate": "evaluated", "stop": "stopped"}
    at_step = None if request.step is None else f"at step {request.step}"
    what = join(done.get(order.action, changed), at_step, separator=" ")
    return join(what, request.path, separator=": ")


def _wait_seconds(wait: bool, timeout: str) -> float:
    try:
        return parse_duration(timeout) if wait else 0
    except ValueError as error:
        raise CommandError(f"--timeout: {error}") from None


def _interval(key: str, value: str) -> str:
    option = f"--{key.replace('_', '-')}"
    if not value.strip():  # an unset shell variable must not switch saves off
        raise CommandError(f"{option} is empty: give an interval, or 'off'")
    try:
        return str(parse_every(value, allow_auto=key == "save_every"))
    except ValueError as error:
        raise CommandError(f"{option}: {error}") from None


def _echo_json(data: object) -> None:
    typer.echo(json.dumps(data))
