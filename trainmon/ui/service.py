"""The ui's life: its token, its port and its trace in the run directory."""

import errno
import importlib
import logging
import secrets
import socket
from collections.abc import Callable, Iterator
from concurrent import futures
from contextlib import ExitStack, contextmanager, suppress
from typing import TypeVar

from trainmon.runs.errors import CommandError
from trainmon.runtime.directory.layout import TOKEN, RunDirectory
from trainmon.runtime.directory.owner import Owner
from trainmon.runtime.futures import in_background
from trainmon.runtime.inputs import read_token, variable
from trainmon.runtime.ticker import Ticker
from trainmon.ui.presence import Presence, folder_of

logger = logging.getLogger("trainmon")

DEFAULT_HOST = "127.0.0.1"
DEFAULT_PORT = 18660  # beside the 18666 of a run
HUNG_SECONDS = 10.0
_REPUBLISH_SECONDS = 2.0
_WITHDRAW_SECONDS = 2.0

T = TypeVar("T")


@contextmanager
def serving(host: str = DEFAULT_HOST, port: int | None = None) -> Iterator[Presence]:
    """Without a port it takes the default, or any free one. Raises CommandError if it can't."""
    from trainmon.server.access import Access  # FastAPI would slow down every other command
    from trainmon.ui.app import UiServer

    with suppress(ImportError):  # or the first page would wait for NumPy and pyarrow to load
        importlib.import_module("trainmon.runtime.history.reading")
    owner, token = Owner.this_process("ui", None), _token()
    access = Access(token, f"{folder_of(owner) / TOKEN} on {owner.host}")
    with ExitStack() as stack:
        server = UiServer(host, DEFAULT_PORT if port is None else port, access)
        try:
            stack.enter_context(server)
        except (OSError, UnicodeError) as error:
            raise CommandError(_why_not(host, error)) from None
        if port and server.port != port:  # a Prometheus or a tunnel counts on it
            raise CommandError(f"port {port} is in use: choose another, or leave out --port")
        presence = Presence(owner, server.url, server.public_url, token)
        stack.callback(_withdraw, presence)
        try:
            unless_hung(presence.publish)
        except OSError as error:
            hint = "" if variable("TRAINMON_TOKEN") else ", and the buttons need TRAINMON_TOKEN"
            logger.warning("%s, so `trainmon open` won't find this ui%s", error, hint)
        stack.enter_context(Ticker("ui", _REPUBLISH_SECONDS, lambda: _republish(presence)))
        yield presence


def unless_hung(work: Callable[[], T], seconds: float | None = None) -> T:
    """On a thread that can be left behind, since Ctrl-C does not end a read of a dead mount."""
    outcome = in_background("disk", work)
    if not futures.wait([outcome], seconds or HUNG_SECONDS).done:
        raise CommandError(f"the run directory {RunDirectory().path} does not answer")
    return outcome.result()


def _token() -> str | None:
    try:
        token = read_token(variable("TRAINMON_TOKEN") or True)
    except ValueError as error:
        raise CommandError(f"TRAINMON_TOKEN: {error}") from None
    return secrets.token_urlsafe(24) if token is True else token or None


def _why_not(host: str, error: OSError | UnicodeError) -> str:
    if isinstance(error, socket.gaierror | UnicodeError) or error.errno == errno.EADDRNOTAVAIL:
        return f"--host: {host!r} is no address of this machine"
    return f"can't serve: {error}"


def _republish(presence: Presence) -> None:
    with suppress(OSError):
        presence.publish()


def _withdraw(presence: Presence) -> None:
    with suppress(CommandError):
        unless_hung(presence.withdraw, _WITHDRAW_SECONDS)
