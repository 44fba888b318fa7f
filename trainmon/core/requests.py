"""The one queue through which commands reach the training thread."""

import secrets
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from threading import RLock
from typing import Literal

from trainmon.core.intervals import Every

Action = Literal["checkpoint", "evaluate", "stop", "schedule"]
State = Literal["pending", "running", "done", "failed"]

MAX_OPEN = 1000
MAX_REMEMBERED = 2 * MAX_OPEN


class RunEndedError(RuntimeError):
    pass


class TooManyRequestsError(RuntimeError):
    pass


@dataclass(frozen=True)
class Request:
    """A command, and what has become of it so far."""

    id: str
    action: Action
    state: State = "pending"
    step: int | None = None
    path: str | None = None
    error: str | None = None

    @property
    def is_open(self) -> bool:
        return self.state in ("pending", "running")


class Requests:
    """Any thread may submit and look. Only the run starts and finishes requests."""

    def __init__(self, on_submit: Callable[[], None] = lambda: None) -> None:
        self._on_submit = on_submit
        self._lock = RLock()  # re-entrant, because a user's signal handler may submit
        self._open: dict[str, Request] = {}
        self._finished: dict[str, Request] = {}
        self._changes: dict[str, Mapping[str, Every]] = {}
        self._closed = False
        self.stop_saves = False

    def submit(
        self, action: Action, *, save: bool = True, changes: Mapping[str, Every] | None = None
    ) -> Request:
        """`save` goes with a stop. `changes` goes with a schedule: keys like "save_every"."""
        with self._lock:
            if self._closed:
                raise RunEndedError("the run has ended")
            # However long the queue, a first stop gets in.
            if len(self._open) >= MAX_OPEN and (action != "stop" or "stop" in self.pending()):
                raise TooManyRequestsError(f"{MAX_OPEN} requests are open already")
            request = Request(secrets.token_hex(8), action)
            if changes:
                self._changes[request.id] = changes
            self.stop_saves |= action == "stop" and save
            self._open[request.id] = request
        self._on_submit()
        return request

    def get(self, request_id: str) -> Request | None:
        with self._lock:
            return self._open.get(request_id) or self._finished.get(request_id)

    def pending(self) -> set[Action]:
        # list() copies atomically, so the training thread needs no lock to look.
        return {r.action for r in list(self._open.values()) if r.state == "pending"}

    def start(self, action: Action, step: int) -> list[str]:
        """Takes up every pending request for `action`, so that one action answers them all."""
        with self._lock:
            taken = [
                r for r in list(self._open.values()) if (r.action, r.state) == (action, "pending")
            ]
            for request in taken:
                self._open[request.id] = replace(request, state="running", step=step)
        return [request.id for request in taken]

    def changes(self, ids: list[str]) -> dict[str, Every]:
        """What these schedule requests ask for. The latest wins."""
        return {key: every for id_ in ids for key, every in self._changes.get(id_, {}).items()}

    def finish(self, ids: list[str], *, path: str | None = None, error: str | None = None) -> None:
        state: State = "failed" if error else "done"
        with self._lock:
            for id_ in ids:
                self._changes.pop(id_, None)
                if request := self._open.pop(id_, None):
                    self._finished[id_] = replace(request, state=state, path=path, error=error)
            while len(self._finished) > MAX_REMEMBERED:
                del self._finished[next(iter(self._finished))]

    def close(self, error: str) -> None:
        """Fails what is still open, and refuses what comes later."""
        with self._lock:
            self._closed = True
            self.finish(list(self._open), error=error)
