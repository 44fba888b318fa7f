"""The subcommands of `trainmon` and their options."""

import json
import re
import time
from collections.abc import Iterator
from dataclasses import asdict
from inspect import Parameter, signature
from typing import Annotated, Any

import typer
from pydantic.fields import FieldInfo

from trainmon.cli import listing, views
from trainmon.cli.demo import demo
from trainmon.cli.export import export
from trainmon.cli.notify import notify
from trainmon.cli.opening import open_run
from trainmon.cli.profile import profile_lines
from trainmon.cli.removal import remove_runs
from trainmon.cli.run import CONTEXT_SETTINGS
from trainmon.cli.run import run as run_script
from trainmon.cli.sections import SectionedGroup
from trainmon.cli.status import run_json, show_list, show_status
from trainmon.cli.ui import ui
from trainmon.core.commands import COMMANDS, Command
from trainmon.core.intervals import parse_duration
from trainmon.core.requests import Request
from trainmon.runs.delivery import deliver
from trainmon.runs.errors import CommandError
from trainmon.runs.find import find_run
from trainmon.runs.found import FoundRun
from trainmon.runs.observation import Observation
from trainmon.runtime.terminal.text import join, printable, scalars
from trainmon.version import __version__

WATCH_SECONDS = 1.0

RunName = Annotated[
    str | None,
    typer.Argument(metavar="RUN", help="A run's name, id or URL. Default: the one live run."),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def create_app() -> typer.Typer:
    app = typer.Typer(
        cls=SectionedGroup,
        help="Watch and control training runs.",
        callback=_global_options,
        no_args_is_help=True,
        add_completion=False,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,  # a traceback with locals would show the token
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    app.command("run", context_settings=CONTEXT_SETTINGS)(run_script)
    app.command("list")(list_runs)
    app.command("open")(open_in_browser)
    for function in (status, watch, stacks, export, ui, notify, demo):
        app.command()(function)
    app.command("rm")(remove)
    app.command("checkpoints")(list_checkpoints)
    for name, command in COMMANDS.items():
        _add_from_table(app, name, command)
    return app


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"trainmon {__version__}")
        raise typer.Exit


def _global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version and exit.")
    ] = False,
) -> None:
    pass


def list_runs(
    with_earlier: Annotated[
        bool, typer.Option("--all", help="Also earlier runs of each name, with their ids.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """List the latest run of each name, live ones first."""
    show_list(with_earlier, as_json)


def status(run: RunName = None, as_json: AsJson = False) -> None:
    """Show a run's progress, or how it ended."""
    show_status(run, as_json)


def watch(run: RunName = None, as_json: AsJson = False) -> None:
    """Follow a run until it ends."""
    observations = _follow(find_run(run, or_latest=True))
    if as_json:
        for seen in observations:
            print(json.dumps(run_json(seen)))
    else:
        views.show_each(observations)


def stacks(run: RunName = None, as_json: AsJson = False) -> None:
    """Print the Python stacks of a run's process."""
    dump = find_run(run).connect().stacks()
    _answer(as_json, {"stacks": dump}, *dump.rstrip("\n").split("\n"))


def open_in_browser(run: RunName = None, as_json: AsJson = False) -> None:
    """Open the page of a live or ended run, signed in."""
    open_run(run, as_json)


def remove(
    runs: Annotated[list[str], typer.Argument(metavar="RUN", help="Names or ids.")],
    as_json: AsJson = False,
) -> None:
    """Delete the history of runs that are over. Their checkpoints stay."""
    done = []
    try:
        for run in remove_runs(runs):
            done.append(asdict(run))
            if not as_json:
                print(printable(f"removed {run.name} ({run.key}): {join(*run.removed)}"))
    finally:
        if as_json and done:
            print(json.dumps(done))


def list_checkpoints(
    context: typer.Context,
    folder: Annotated[
        str | None, typer.Argument(metavar="FOLDER", help="A checkpoint folder.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """List the checkpoints in a folder, oldest first."""
    if folder is None or not folder.strip():
        context.fail("name the folder to list. To make a run save, use `trainmon checkpoint`")
    path = listing.find_folder(folder)
    rows = listing.read_rows(path)
    if as_json:
        print(json.dumps([row.to_json() for row in rows]))
    elif rows:
        views.show(views.checkpoint_table(rows))
        paths = [f"latest: {row.entry.path}" for row in rows if row.is_latest]
        paths += [f"best by {row.best_by}: {row.entry.path}" for row in rows if row.best_by]
        print("", *map(printable, paths), sep="\n")
    else:
        print(printable(listing.explain_empty(path, folder)))


def _find_run_for(command: str, run: str | None) -> FoundRun:
    try:
        return find_run(run)
    except CommandError as error:
        if command == "checkpoint" and run and (hint := listing.hint_at_listing(run)):
            raise CommandError(f"{error}. {hint}") from None
        raise


def _add_from_table(app: typer.Typer, name: str, command: Command) -> None:
    def send(
        run: RunName = None,
        *,
        wait: Annotated[bool, typer.Option(help="Wait for the outcome.")] = True,
        timeout: Annotated[str, typer.Option(metavar="DURATION", help="How long to wait.")] = "1h",
        as_json: AsJson = False,
        **options: Any,
    ) -> None:
        given = {key: value for key, value in options.items() if value is not None}
        if command.shows and not given:
            shown = getattr(find_run(run).observe().status, command.shows)
            _answer(as_json, shown, *(f"{key}: {value or 'off'}" for key, value in shown.items()))
            return
        seconds = _read_timeout(timeout) if wait else 0
        parameters = _read_options(command, given)
        request = deliver(_find_run_for(name, run), name, parameters, seconds)
        changes = join(*(f"{key} is {value}" for key, value in parameters.items()))
        _report(request, command.done or changes, wait, as_json)

    # Typer finds a command's options in its signature, so the row's take the place of **options.
    run, *common, _ = signature(send).parameters.values()
    own = [_option(key, field) for key, field in command.parameters.model_fields.items()]
    send.__signature__ = signature(send).replace(parameters=[run, *own, *common])  # type: ignore[attr-defined]
    alone = f" With no option, show the {command.shows}." if command.shows else ""
    app.command(name, help=command.summary + alone)(send)


def _option(name: str, field: FieldInfo) -> Parameter:
    """A flag, or else text, which the table reads just as it reads a query."""
    is_flag = field.annotation is bool
    metavar = None if is_flag else (field.title or name).upper()
    option = typer.Option(help=field.description, metavar=metavar)
    default = None if field.is_required() else field.default
    annotation = Annotated[bool, option] if is_flag else Annotated[str | None, option]
    return Parameter(name, Parameter.KEYWORD_ONLY, default=default, annotation=annotation)


def _read_options(command: Command, given: dict[str, Any]) -> dict[str, Any]:
    try:
        return command.parameters.read(given)
    except ValueError as error:
        name, rest = re.split(r"(?=\W)", str(error), maxsplit=1)
        option = f"--{name.replace('_', '-')}" if name in command.parameters.model_fields else name
        raise CommandError(option + rest) from None


def _read_timeout(timeout: str) -> float:
    try:
        return parse_duration(timeout)
    except ValueError as error:
        raise CommandError(f"--timeout: {error}") from None


def _report(request: Request, done: str, has_waited: bool, as_json: bool) -> None:
    if as_json:
        print(json.dumps(asdict(request)))
    if request.state == "failed":
        raise CommandError(f"{request.action} failed: {request.error}")
    if request.is_open and has_waited:
        raise CommandError(f"timed out: {request.action} is still {request.state}, not withdrawn")
    if request.profile and not as_json:
        print(*map(printable, profile_lines(request, request.profile)), sep="\n")
    elif not as_json:
        at_step = "" if request.step is None else f" at step {request.step}"
        scores = join(*scalars(request.scores or {}))
        outcome = join(done + at_step, request.path, scores, separator=": ")
        print(f"{request.action} requested" if request.is_open else printable(outcome))


def _follow(run: FoundRun) -> Iterator[Observation]:
    while (seen := run.observe()).state == "live":
        yield seen
        time.sleep(WATCH_SECONDS)
    yield seen
    if seen.state != "ended":
        raise CommandError(f"{seen.status.name} is gone, and did not end in order")


def _answer(as_json: bool, data: object, *lines: str) -> None:
    print(json.dumps(data) if as_json else "\n".join(map(printable, lines)))
