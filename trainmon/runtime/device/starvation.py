"""How long the GPU has nothing to do while the host waits for data.

An event that is recorded as a fetch begins and one that is recorded as it ends are apart, on the
device, by just that time. Reading them costs more than a quick step can spare, so a fetch is kept
with a chance that grows with the time since the fetch before, and is weighted by its inverse. That
is fair to a stall of any rhythm, and misses no long one.
"""

import math
import random
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

from trainmon.core.device import DeviceTime
from trainmon.core.status import Phase
from trainmon.runtime import cuda

CERTAIN_SECONDS = 0.02  # a batch that takes this long, with its fetch, is always kept
MAX_PENDING = 64
_REMEMBERED_SECONDS = 30.0


class _Mark(NamedTuple):
    step: int
    event: Any
    fetch_began: Any  # an event, if this mark ends a fetch
    weight: float
    follows_pause: bool


class Starvation:
    """For the training thread only. It polls events, and waits for none."""

    def __init__(self, device: int, clock: Callable[[], float]) -> None:
        self._device, self._clock = device, clock
        self._random = random.Random(0)
        self._phase: Phase | None = None  # None from a pause until the next fetch
        self._batch_came = 0.0
        self._fetch_began: Any = None
        self._pending: deque[_Mark] = deque()
        self._reached: _Mark | None = None
        self._excess = self._recent = self._recent_starved = 0.0
        self.time = DeviceTime()

    def hear(self, phase: Phase, step: int) -> None:
        if phase == self._phase or (self._phase is None and phase != "data"):
            return
        was, self._phase = self._phase, phase if phase in ("data", "compute") else None
        if cuda.is_capturing():
            self._phase = None
        elif phase == "data":
            if was is None:
                self._batch_came = self._clock()
                if not self._mark(step, follows_pause=True):
                    self._phase = None
            self._fetch_began = cuda.record(self._device, self._fetch_began)
        elif phase == "compute":
            now = self._clock()
            chance = min(1.0, (now - self._batch_came) / CERTAIN_SECONDS)
            self._batch_came = now
            if self._random.random() < chance:
                self._mark(step, weight=1 / chance)
        else:
            self._mark(step, weight=float(was == "data"))

    def poll(self) -> None:
        while self._pending:
            mark = self._pending[0]
            if not all(event.query() for event in (mark.event, mark.fetch_began) if event):
                return
            if self._reached and not mark.follows_pause:
                self._add(self._reached, mark)
            self._reached = self._pending.popleft()

    def _mark(self, step: int, *, weight: float = 0.0, follows_pause: bool = False) -> bool:
        self.poll()
        if len(self._pending) >= MAX_PENDING:
            return False  # a GPU that is so far behind is not starving
        began = None
        if weight:
            began, self._fetch_began = self._fetch_began, None
        self._pending.append(_Mark(step, cuda.record(self._device), began, weight, follows_pause))
        return True

    def _add(self, last: _Mark, mark: _Mark) -> None:
        seconds = cuda.seconds_between(last.event, mark.event)
        if mark.fetch_began:
            self._excess += mark.weight * cuda.seconds_between(mark.fetch_began, mark.event)
        # A weight can claim more time than has passed. The rest waits, so no share exceeds 1.
        starved = min(self._excess, seconds)
        self._excess -= starved
        kept = math.exp(-seconds / _REMEMBERED_SECONDS)
        self._recent = kept * self._recent + seconds
        self._recent_starved = kept * self._recent_starved + starved
        self.time = DeviceTime(
            self.time.steps + max(0, mark.step - last.step),
            self.time.seconds + seconds,
            self.time.starved_seconds + starved,
            self._recent_starved / self._recent if self._recent else None,
        )
