"""The one queue through which commands reach the training thread."""

import secrets
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from threading import RLock
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import Field

from trainmon.core.commands import COMMANDS
from trainmon.core.status import json_numbers

Stage = Literal["pending", "running", "done", "failed"]

MAX_OPEN = 1000
MAX_REMEMBERED = 2 * MAX_OPEN


class RunEndedError(RuntimeError):
    pass


class TooManyRequestsError(RuntimeError):
    pass


@dataclass(frozen=True)
class Operator:
    """Its times leave out those of the operators that it called."""

    name: str
    calls: int
    self_seconds: float  # on the host
    device_seconds: float | None  # of its kernels, where the profile has any
    share_ratio: float  # of all operators' time: on the device if there is one, else on the host


@dataclass(frozen=True)
class Profile:
    """What a profile found. Its trace is the request's `path`, on `host`."""

    rank: int
    host: str
    steps: int  # that were recorded whole
    operators: tuple[Operator, ...]  # the few that took the most time, longest first
    note: str | None = None  # why the trace has less than was asked for


@dataclass(frozen=True)
class Request:
    """A command, and what has become of it so far."""

    id: str
    action: Annotated[str, Field(json_schema_extra=lambda s: s.update(enum=[*COMMANDS]))]
    state: Stage = "pending"
    step: int | None = None
    path: str | None = None
    error: str | None = None
    scores: Mapping[str, float | Literal["NaN", "Infinity", "-Infinity"]] | None = None
    profile: Profile | None = None

    @property
    def is_open(self) -> bool:
        return self.state in ("pending", "running")


class _Wanted(NamedTuple):
    command: str
    parameters: Mapping[str, Any]
    intents: frozenset[str]


class Requests:
    """Any thread may submit and look. Only the run starts and finishes requests.

    A signal handler may ask in the middle of any method. So the lock is re-entrant, and every
    loop runs over a copy, which is made atomically.
    """

    def __init__(self, on_submit: Callable[[], None] = lambda: None) -> None:
        self._on_submit = on_submit
        self._lock = RLock()
        self._open: dict[str, Request] = {}
        self._finished: dict[str, Request] = {}
        self._pending: dict[str, _Wanted] = {}
        self._running: dict[str, _Wanted] = {}
        self._closed = False
        # Why this run can never carry out a command with these parameters, if that is so.
        self.objection: Callable[[str, Mapping[str, Any]], str | None] = lambda *_: None

    def submit(self, command: str, parameters: Mapping[str, Any] = {}) -> Request:
        """Raises ValueError for what the table of commands refuses."""
        wanted = _read(command, parameters)
        with self._lock:
            if self._closed:
                raise RunEndedError("the run has ended")
            # However long the queue, a first stop gets in, and so does a first one that saves.
            is_first_stop = command == "stop" and not wanted.intents <= self.intents()
            if len(self._open) >= MAX_OPEN and not is_first_stop:
                raise TooManyRequestsError(f"{MAX_OPEN} requests are open already")
            if error := self.objection(command, wanted.parameters):
                request = Request(secrets.token_hex(8), command)
                self._open[request.id] = request
                self.finish([request.id], error=error)
                return self._finished[request.id]
            request = self._add(wanted)
        self._on_submit()
        return request

    def ask(self, command: str, **parameters: Any) -> None:
        """For a caller that follows no outcome. It joins an equal request, and is never refused."""
        wanted = _read(command, parameters)
        with self._lock:
            if not (self._closed or wanted in self._pending.copy().values()):
                self._add(wanted)
        self._on_submit()

    def get(self, request_id: str) -> Request | None:
        with self._lock:
            return self._open.get(request_id) or self._finished.get(request_id)

    def intents(self) -> frozenset[str]:
        """What the pending requests ask for. It takes no lock."""
        return frozenset().union(*(wanted.intents for wanted in self._pending.copy().values()))

    def start(self, intent: str, step: int) -> list[str]:
        """Takes up every pending request with this intent, so that one action answers them all."""
        with self._lock:
            ids = [id_ for id_, wanted in self._pending.copy().items() if intent in wanted.intents]
            for id_ in ids:
                self._running[id_] = self._pending.pop(id_)
            self.move(ids, step)
        return ids

    def move(self, ids: list[str], step: int) -> None:
        """Names the step of their action, which may be later than the one that offered it."""
        with self._lock:
            for id_ in self._open.keys() & ids:
                self._open[id_] = replace(self._open[id_], state="running", step=step)

    def parameters(self, ids: list[str]) -> dict[str, Any]:
        """Those of requests that `start` has returned, merged. The latest wins."""
        started = [wanted for id_ in ids if (wanted := self._running.get(id_))]
        return {key: value for wanted in started for key, value in wanted.parameters.items()}

    def finish(
        self,
        ids: list[str],
        *,
        path: str | None = None,
        error: str | None = None,
        scores: Mapping[str, float] = {},
        profile: Profile | None = None,
    ) -> None:
        outcome: dict[str, Any] = {
            "state": "failed" if error else "done",
            "path": path,
            "error": error,
            "scores": json_numbers(scores) or None,
            "profile": profile,
        }
        with self._lock:
            for id_ in ids:
                self._pending.pop(id_, None)
                self._running.pop(id_, None)
                if request := self._open.pop(id_, None):
                    self._finished[id_] = replace(request, **outcome)
            while len(self._finished) > MAX_REMEMBERED:
                del self._finished[next(iter(self._finished))]

    def close(self, error: str) -> None:
        """Fails what is still open, and refuses what comes later."""
        with self._lock:
            self._closed = True
            self.finish(list(self._open), error=error)

    def _add(self, wanted: _Wanted) -> Request:
        request = Request(secrets.token_hex(8), wanted.command)
        self._open[request.id], self._pending[request.id] = request, wanted
        return request


def _read(command: str, given: Mapping[str, Any]) -> _Wanted:
    if command not in COMMANDS:
        raise ValueError(f"there is no command {command!r}")
    parameters = COMMANDS[command].parameters.read(given)
    return _Wanted(command, parameters, COMMANDS[command].handler(parameters))
