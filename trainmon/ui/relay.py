"""Takes commands to runs, and remembers what became of them.

A letter in a mailbox has no request until the run takes it. So the ui gives out requests of its
own, and a thread for each keeps it up to date with the run's.
"""

import secrets
import threading
import time
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from trainmon.core.commands import MAX_WAIT_SECONDS
from trainmon.core.requests import MAX_REMEMBERED, Request, TooManyRequestsError
from trainmon.runs.delivery import PICKUP_SECONDS, Delivery, send
from trainmon.runs.errors import CommandError
from trainmon.runs.found import LocalRun

MAX_OPEN = 64
POLL_SECONDS = 0.1
_CLOSE_SECONDS = 0.5


class Relay:
    """One thread submits, and any may look."""

    def __init__(self) -> None:
        self._requests: dict[str, Request] = {}
        self._threads: list[threading.Thread] = []
        self._closed = threading.Event()

    def submit(self, run: LocalRun, name: str, parameters: Mapping[str, Any]) -> Request:
        self._threads = [thread for thread in self._threads if thread.is_alive()]
        if len(self._threads) >= MAX_OPEN:
            raise TooManyRequestsError(f"{MAX_OPEN} commands are under way already")
        if len(self._requests) >= MAX_REMEMBERED:
            del self._requests[next(r.id for r in [*self._requests.values()] if not r.is_open)]
        request = Request(secrets.token_hex(8), name)
        self._requests[request.id] = request
        arguments = request, run, dict(parameters)
        self._threads.append(threading.Thread(None, self._carry, "relay", arguments, daemon=True))
        self._threads[-1].start()
        return request

    def get(self, id: str) -> Request | None:
        return self._requests.get(id)

    def close(self) -> None:
        """Withdraws the letters that no run has taken, so that none is obeyed hours later."""
        self._closed.set()
        deadline = time.monotonic() + _CLOSE_SECONDS
        for thread in self._threads:
            thread.join(max(0.0, deadline - time.monotonic()))

    def _carry(self, ours: Request, run: LocalRun, parameters: dict[str, Any]) -> None:
        try:
            # A server that stops is gone before a poll could see that, so the first call waits.
            self._follow(ours.id, send(run, ours.action, parameters, wait=MAX_WAIT_SECONDS))
        except (CommandError, OSError) as error:
            self._requests[ours.id] = replace(ours, state="failed", error=str(error))

    def _follow(self, id: str, delivery: Delivery) -> None:
        gives_up_at = time.monotonic() + PICKUP_SECONDS
        while True:
            if theirs := delivery.request():
                self._requests[id] = replace(theirs, id=id)
                if not theirs.is_open:
                    return
            elif time.monotonic() > gives_up_at and delivery.withdraw():
                raise CommandError("the run did not take the command in time, so it was withdrawn")
            if self._closed.wait(POLL_SECONDS):
                delivery.withdraw()
                return
