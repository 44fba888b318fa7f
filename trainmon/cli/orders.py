"""The subcommands that act on a run: one for each row of the table of commands."""

import json
import re
from dataclasses import asdict
from inspect import Parameter, signature
from typing import Annotated, Any

import typer
from pydantic.fields import FieldInfo

from trainmon.cli.delivery import Order, deliver
from trainmon.cli.errors import CommandError
from trainmon.cli.find import find_run
from trainmon.core.commands import Command
from trainmon.core.intervals import parse_duration
from trainmon.runtime.terminal.text import join, printable

RunName = Annotated[
    str | None,
    typer.Argument(metavar="[RUN]", help="A run's name or URL. Default: the one live run."),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def add_subcommand(app: typer.Typer, name: str, command: Command) -> None:
    def give(
        run: RunName = None,
        *,
        wait: Annotated[bool, typer.Option(help="Wait for the outcome.")] = True,
        timeout: Annotated[str, typer.Option(metavar="DURATION", help="How long to wait.")] = "1h",
        as_json: AsJson = False,
        **options: Any,
    ) -> None:
        given = {key: value for key, value in options.items() if value is not None}
        if command.shows and not given:
            _show(getattr(find_run(run).look().status, command.shows), as_json)
        else:
            order = Order(name, _wait_seconds(wait, timeout), _read(command, given))
            _carry_out(run, order, command.done, as_json)

    # Typer finds a command's options in its signature, so the row's take the place of **options.
    run, *common, _ = signature(give).parameters.values()
    own = [_option(key, field) for key, field in command.parameters.model_fields.items()]
    give.__signature__ = signature(give).replace(parameters=[run, *own, *common])  # type: ignore[attr-defined]
    alone = f" With no option, show the {command.shows}." if command.shows else ""
    app.command(name, help=command.summary + alone)(give)


def _option(name: str, field: FieldInfo) -> Parameter:
    """A flag, or else text, which the table reads just as it reads a query."""
    is_flag = field.annotation is bool
    metavar = None if is_flag else (field.title or name).upper()
    option = typer.Option(help=field.description, metavar=metavar)
    default = None if field.is_required() else field.default
    annotation = Annotated[bool, option] if is_flag else Annotated[str | None, option]
    return Parameter(name, Parameter.KEYWORD_ONLY, default=default, annotation=annotation)


def _read(command: Command, given: dict[str, Any]) -> dict[str, Any]:
    try:
        return command.parameters.read(given)
    except ValueError as error:
        name, rest = re.split(r"(?=\W)", str(error), maxsplit=1)
        option = f"--{name.replace('_', '-')}" if name in command.parameters.model_fields else name
        raise CommandError(option + rest) from None


def _wait_seconds(wait: bool, timeout: str) -> float:
    try:
        return parse_duration(timeout) if wait else 0
    except ValueError as error:
        raise CommandError(f"--timeout: {error}") from None


def _show(settings: dict[str, Any], as_json: bool) -> None:
    lines = (printable(f"{key}: {value or 'off'}") for key, value in settings.items())
    typer.echo(json.dumps(settings) if as_json else "\n".join(lines))


def _carry_out(run: str | None, order: Order, done: str, as_json: bool) -> None:
    request = deliver(order, find_run(run))
    if as_json:
        typer.echo(json.dumps(asdict(request)))
    if request.state == "failed":
        raise CommandError(f"{order.action} failed: {request.error}")
    if request.is_open and order.wait_seconds:
        raise CommandError(f"timed out: {order.action} is still {request.state}, and stays asked")
    if not as_json:
        done = done or join(*(f"{key} is {value}" for key, value in order.parameters.items()))
        at_step = None if request.step is None else f"at step {request.step}"
        outcome = join(join(done, at_step, separator=" "), request.path, separator=": ")
        typer.echo(f"{order.action} requested" if request.is_open else printable(outcome))
