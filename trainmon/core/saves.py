"""What is saved or being saved, what a save costs, and when to try a failed one again."""

import math
import statistics
from collections import deque
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from trainmon.core.status import TRIGGERS, Checkpoint, Trigger

FIRST_RETRY_SECONDS = 10.0
LAST_RETRY_SECONDS = 300.0
_REMEMBERED = 5

Health = Literal[
    "sound",
    "unsure",  # the watched scalar is not finite, which may be an overflow that does no harm
    "broken",  # it stays so, or the weights are not finite
]


class Contents(NamedTuple):
    """As much of a checkpoint as tells whether another at its step would be any different."""

    step: int = 0
    epoch: int = 0
    owes_evaluation: bool = False


@dataclass
class SaveAttempt:
    contents: Contents
    trigger: Trigger
    requests: list[str]
    step_seconds: float
    is_last: bool
    is_resumable: bool


class Failure(NamedTuple):
    since_step: int
    cause: str  # of the latest attempt


class Saves:
    def __init__(self) -> None:
        self.last: Checkpoint | None = None
        self.resumable: Checkpoint | None = None  # the last, unless that is of a broken run
        self.contents = Contents()
        self.saved_step_seconds = 0.0  # how much of this process's step time `resumable` holds
        self.counts = dict.fromkeys(TRIGGERS, 0)
        self.failures = 0
        self.failing: Failure | None = None  # until a save succeeds
        self.retry_at = math.inf
        self.last_error: BaseException | None = None  # of the run's last save, until it is raised
        self.under_way: SaveAttempt | None = None
        self.in_flight_since: float | None = None  # only while that goes on in the background
        self.settle_at = math.inf  # when to ask whether it is over on the other ranks too
        self.longest_seconds: float | None = None  # among the last few saves
        self.blocked_seconds: float | None = None  # what training typically waits for one
        self._retry_seconds = FIRST_RETRY_SECONDS
        self._costs: deque[tuple[float, float]] = deque(maxlen=_REMEMBERED)

    @property
    def step(self) -> int:
        return self.resumable.step if self.resumable else 0

    def measure(self, seconds: float, blocked_seconds: float) -> None:
        self._costs.append((seconds, blocked_seconds))
        self.longest_seconds = max(seconds for seconds, _ in self._costs)
        self.blocked_seconds = statistics.median(blocked for _, blocked in self._costs)

    def go_on_from(self, checkpoint: Checkpoint, contents: Contents, step_seconds: float) -> None:
        self.last = self.resumable = checkpoint
        self.contents, self.saved_step_seconds = contents, step_seconds

    def locate(self, step: int, path: str) -> None:
        if self.resumable and self.resumable.step == step:
            self.resumable = replace(self.resumable, path=path)

    def begin(self, save: SaveAttempt) -> None:
        assert self.under_way is None
        self.under_way, self.retry_at = save, math.inf

    def succeed(self, checkpoint: Checkpoint) -> SaveAttempt:
        save = self._end()
        self.last, self.contents = checkpoint, save.contents
        if save.is_resumable:
            self.resumable, self.saved_step_seconds = checkpoint, save.step_seconds
        self.counts[save.trigger] += 1
        self.failing = None
        self._retry_seconds = FIRST_RETRY_SECONDS
        return save

    def fail(self, error: BaseException, cause: str, now: float) -> SaveAttempt:
        save = self._end()
        self.failures += 1
        since_step = self.failing.since_step if self.failing else save.contents.step
        self.failing = Failure(since_step, cause)
        self.last_error = error if save.is_last else None
        self.retry_at = now + self._retry_seconds
        self._retry_seconds = min(2 * self._retry_seconds, LAST_RETRY_SECONDS)
        return save

    def _end(self) -> SaveAttempt:
        assert self.under_way
        save, self.under_way = self.under_way, None
        self.in_flight_since, self.settle_at = None, math.inf
        return save
