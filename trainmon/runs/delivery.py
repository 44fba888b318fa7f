"""Takes a command to one process, over HTTP or else through files, and follows its request."""

import time
from typing import Any, Protocol

from trainmon.core.commands import COMMANDS, MAX_WAIT_SECONDS
from trainmon.core.requests import Request
from trainmon.runs.client import Client
from trainmon.runs.decode import decode
from trainmon.runs.errors import CommandError, UnreachableError
from trainmon.runs.found import FoundRun, RunInFolder
from trainmon.runtime.directory.mailbox import Letter

_POLL_SECONDS = 0.1
PICKUP_SECONDS = 90.0  # NFS may show a new file a minute late


class Delivery(Protocol):
    """A command that has been sent."""

    def request(self) -> Request | None:
        """As it stands now, or None until the run has taken the command."""

    def withdraw(self) -> bool:
        """False if the run has taken the command already."""


def send(run: FoundRun, name: str, parameters: dict[str, Any], wait: float = 0) -> Delivery:
    """`wait` is for how many seconds a server may hold its answer back for the outcome."""
    try:
        client = run.connect()
    except UnreachableError:
        if isinstance(run, RunInFolder):
            return _ByFiles(run, name, parameters)
        raise
    return _ByHttp(client, name, parameters, min(wait, MAX_WAIT_SECONDS))


def deliver(run: FoundRun, name: str, parameters: dict[str, Any], timeout: float) -> Request:
    """Waits for the outcome. With a `timeout` of 0, only until the run has taken the command."""
    started = time.monotonic()
    delivery = send(run, name, parameters, wait=timeout)
    try:
        while True:
            request, waited = delivery.request(), time.monotonic() - started
            if request and (not request.is_open or waited >= timeout):
                return request
            if waited >= (timeout or PICKUP_SECONDS) and not request:
                outcome = "it was withdrawn" if delivery.withdraw() else "it may still be obeyed"
                raise CommandError(f"the run did not answer the command in time; {outcome}")
            time.sleep(_POLL_SECONDS)
    finally:
        delivery.withdraw()  # so that a frozen run which wakes up does not obey it after a Ctrl-C


class _ByHttp:
    def __init__(self, client: Client, name: str, parameters: dict[str, Any], wait: float) -> None:
        method = COMMANDS[name].method
        # A run of an earlier version reads a POST's query and a PATCH's body, and nothing else.
        query, body = (parameters, None) if method == "POST" else ({}, parameters)
        self._client = client
        self._request = client.ask(
            Request, method, f"/{name}", wait, params=query | {"wait": wait}, json=body
        )
        self._answered = time.monotonic()

    def request(self) -> Request:
        if self._request.is_open and time.monotonic() - self._answered >= _POLL_SECONDS:
            self._request = self._client.ask(Request, "GET", f"/requests/{self._request.id}")
        return self._request

    def withdraw(self) -> bool:
        return False


class _ByFiles:
    def __init__(self, run: RunInFolder, name: str, parameters: dict[str, Any]) -> None:
        self._run, folder = run, run.published
        try:
            self._letter = Letter.send(folder.path, folder.owner.process_id, name, parameters)
        except OSError as error:
            raise CommandError(f"can't reach {run.name}, or leave it a command: {error}") from None

    def request(self) -> Request | None:
        state = self._run.state()  # first, because a run writes its last reply before it ends
        request = decode(Request, self._letter.reply())
        if state != "live" and (request is None or request.is_open):
            raise CommandError(f"{self._run.name} {self._run.describe(state)}, and gave no answer")
        return request

    def withdraw(self) -> bool:
        return self._letter.withdraw()
