"""What has been saved, what a save costs, and when to try a failed one again."""

import math
import statistics
from collections import deque

from trainmon.core.status import TRIGGERS, Checkpoint, Trigger

FIRST_RETRY_SECONDS = 10.0
LAST_RETRY_SECONDS = 300.0
_REMEMBERED = 5


class Saves:
    def __init__(self) -> None:
        self.last: Checkpoint | None = None
        self.saved_step_seconds = 0.0  # how much of this process's step time `last` holds
        self.counts = dict.fromkeys(TRIGGERS, 0)
        self.failures = 0
        self.retry_at = math.inf
        self.in_flight_since: float | None = None
        self.longest_seconds: float | None = None  # among the last few saves
        self.blocked_seconds: float | None = None  # what training typically waits for one
        self._retry_seconds = FIRST_RETRY_SECONDS
        self._costs: deque[tuple[float, float]] = deque(maxlen=_REMEMBERED)

    @property
    def step(self) -> int:
        return self.last.step if self.last else 0

    def measure(self, seconds: float, blocked_seconds: float) -> None:
        self._costs.append((seconds, blocked_seconds))
        self.longest_seconds = max(seconds for seconds, _ in self._costs)
        self.blocked_seconds = statistics.median(blocked for _, blocked in self._costs)

    def succeed(self, checkpoint: Checkpoint, trigger: Trigger, step_seconds: float) -> None:
        self.last, self.saved_step_seconds = checkpoint, step_seconds
        self.counts[trigger] += 1
        self.retry_at, self._retry_seconds = math.inf, FIRST_RETRY_SECONDS

    def fail(self, now: float) -> None:
        self.failures += 1
        self.retry_at = now + self._retry_seconds
        self._retry_seconds = min(2 * self._retry_seconds, LAST_RETRY_SECONDS)
