"""`trainmon notify`: sends a trial message."""

import socket
from typing import Annotated

import typer

from trainmon.notifying import wording
from trainmon.notifying.sender import GIVE_UP_SECONDS, Outcome, Sender
from trainmon.notifying.setting import read_notify
from trainmon.runs.errors import CommandError
from trainmon.runtime.inputs import variable

VARIABLE = "TRAINMON_NOTIFY"

_URLS_HELP = f"Apprise URLs. Default: {VARIABLE}, which other users of the host can't see."


def notify(
    context: typer.Context,
    given: Annotated[list[str] | None, typer.Argument(metavar="URL", help=_URLS_HELP)] = None,
) -> None:
    """Send a trial notification."""
    if not (urls := read_urls(given)):
        context.fail(f"give an Apprise URL, or set {VARIABLE}")
    outcomes: list[Outcome] = []
    sender = Sender(urls, outcomes.append)
    sender.send(wording.trial(socket.gethostname()))
    sender.close(2 * GIVE_UP_SECONDS)
    for receiver in sorted(receiver for receiver, failure in outcomes if not failure):
        print(f"sent a trial to {receiver}")
    if failures := sorted(f"{receiver}: {failure}" for receiver, failure in outcomes if failure):
        raise CommandError(f"could not notify {'; '.join(failures)}")
    if len(outcomes) < len(urls):
        raise CommandError("could not notify: the sending process does not answer")


def read_urls(given: list[str] | None) -> tuple[str, ...]:
    """From the command line, or else from the variable."""
    try:
        return read_notify(given or variable(VARIABLE))
    except ValueError as error:
        raise CommandError(str(error) if given else f"{VARIABLE}: {error}") from None
