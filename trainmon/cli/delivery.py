"""Takes a command to a run, over HTTP or else through files, and waits for its outcome."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from trainmon.cli.client import Client
from trainmon.cli.decode import decode
from trainmon.cli.errors import CommandError, UnreachableError
from trainmon.cli.runs import Run, RunInFolder
from trainmon.core.commands import COMMANDS, MAX_WAIT_SECONDS
from trainmon.core.requests import Request
from trainmon.runtime.directory.mailbox import Letter

_POLL_SECONDS = 0.1
_PICKUP_SECONDS = 90.0  # NFS may show a new file a minute late


@dataclass(frozen=True)
class Order:
    action: str
    wait_seconds: float  # for the outcome; with 0, only until the run has the order
    parameters: Mapping[str, Any] = field(default_factory=dict)


def deliver(order: Order, run: Run) -> Request:
    try:
        client = run.connect()
    except UnreachableError:
        if not isinstance(run, RunInFolder):
            raise
        return _through_files(order, run)
    return _over_http(order, client)


def _over_http(order: Order, client: Client) -> Request:
    deadline, wait = (
        time.monotonic() + order.wait_seconds,
        min(order.wait_seconds, MAX_WAIT_SECONDS),
    )
    method = COMMANDS[order.action].method
    # A run of an earlier version reads a POST's query and a PATCH's body, and nothing else.
    query, body = (order.parameters, None) if method == "POST" else ({}, order.parameters)
    request = client.ask(
        Request, method, f"/{order.action}", wait, params={"wait": wait, **query}, json=body
    )
    while request.is_open and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
        request = client.ask(Request, "GET", f"/requests/{request.id}")
    return request


def _through_files(order: Order, run: RunInFolder) -> Request:
    started = time.monotonic()
    folder, process_id = run.published.path, run.published.owner.process_id
    try:
        letter = Letter.send(folder, process_id, order.action, order.parameters)
    except OSError as error:
        raise CommandError(f"can't reach {run.name}, or leave it a command: {error}") from None
    try:
        while True:
            state = run.state()  # first, because a run writes its last reply before it ends
            request, waited = decode(Request, letter.reply()), time.monotonic() - started
            if request and (not request.is_open or waited >= order.wait_seconds):
                return request
            if state != "live":
                raise CommandError(f"{run.name} {run.fate(state)}, and gave no answer")
            if waited >= (order.wait_seconds or _PICKUP_SECONDS) and not request:
                fate = "it was withdrawn" if letter.withdraw() else "it may still be obeyed"
                raise CommandError(f"{run.name} did not answer the command in time; {fate}")
            time.sleep(_POLL_SECONDS)
    finally:
        letter.withdraw()  # after Ctrl-C, nothing lies in wait for a run that is frozen
