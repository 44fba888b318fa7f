"""Takes a command to a run, over HTTP or else through files, and waits for its outcome."""

import time
from typing import Any

from trainmon.cli.client import Client
from trainmon.cli.decode import decode
from trainmon.cli.errors import CommandError, UnreachableError
from trainmon.cli.runs import FoundRun, RunInFolder
from trainmon.core.commands import COMMANDS, MAX_WAIT_SECONDS
from trainmon.core.requests import Request
from trainmon.runtime.directory.mailbox import Letter

_POLL_SECONDS = 0.1
_PICKUP_SECONDS = 90.0  # NFS may show a new file a minute late


def deliver(run: FoundRun, name: str, parameters: dict[str, Any], timeout: float) -> Request:
    """With a `timeout` of 0, it waits only until the run has taken the command."""
    try:
        client = run.connect()
    except UnreachableError:
        if isinstance(run, RunInFolder):
            return _by_files(run, name, parameters, timeout)
        raise
    return _by_http(client, name, parameters, timeout)


def _by_http(client: Client, name: str, parameters: dict[str, Any], timeout: float) -> Request:
    deadline = time.monotonic() + timeout
    method, wait = COMMANDS[name].method, min(timeout, MAX_WAIT_SECONDS)
    # A run of an earlier version reads a POST's query and a PATCH's body, and nothing else.
    query, body = (parameters, None) if method == "POST" else ({}, parameters)
    request = client.ask(
        Request, method, f"/{name}", wait, params=query | {"wait": wait}, json=body
    )
    while request.is_open and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
        request = client.ask(Request, "GET", f"/requests/{request.id}")
    return request


def _by_files(run: RunInFolder, name: str, parameters: dict[str, Any], timeout: float) -> Request:
    started = time.monotonic()
    try:
        letter = Letter.send(run.published.path, run.published.owner.process_id, name, parameters)
    except OSError as error:
        raise CommandError(f"can't reach {run.name}, or leave it a command: {error}") from None
    try:
        while True:
            state = run.state()  # first, because a run writes its last reply before it ends
            request, waited = decode(Request, letter.reply()), time.monotonic() - started
            if request and (not request.is_open or waited >= timeout):
                return request
            if state != "live":
                raise CommandError(f"{run.name} {run.describe(state)}, and gave no answer")
            if waited >= (timeout or _PICKUP_SECONDS) and not request:
                outcome = "it was withdrawn" if letter.withdraw() else "it may still be obeyed"
                raise CommandError(f"{run.name} did not answer the command in time; {outcome}")
            time.sleep(_POLL_SECONDS)
    finally:
        letter.withdraw()  # so that a frozen run which wakes up does not obey it after a Ctrl-C
