"""The server shares the GIL with training, so it lives on a budget of CPU time.

Whatever its thread does is charged. Once the savings are spent, readers queue. What does not
queue (commands, Prometheus's scrapes, new connections, malformed requests) may overdraw a little.
Past that, the whole event loop sleeps.
"""

import asyncio
import selectors
import time
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

# Of one core, for the server's thread and again for its reader of the history. The loop loses more
# than their CPU time: at each hand-over of the GIL it sleeps, and then wakes to cold caches.
SHARE = 0.015
SAVINGS_SECONDS = 0.1  # of CPU time, like the overdraft
OVERDRAFT_SECONDS = 0.025
# A longer stretch is an import or a full garbage collection, which the next reader didn't cause.
MAX_CHARGE_SECONDS = 0.015
# So that the queue moves while others keep the budget overdrawn. It must be long enough to pay for
# a request, or a flood of readers would use up the overdraft, and commands would wait.
MAX_TURN_SECONDS = 0.5

T = TypeVar("T")


class Budget:
    """A token bucket of CPU time, for the one thread that uses it."""

    def __init__(
        self,
        clock: Callable[[], float] = time.monotonic,
        cpu_clock: Callable[[], float] = time.thread_time,
        *,
        savings: float = SAVINGS_SECONDS,
        max_charge: float = MAX_CHARGE_SECONDS,
    ) -> None:
        self._savings, self._max_charge = savings, max_charge
        self._clock, self._cpu_clock = clock, cpu_clock
        self._checked_at, self._spent = clock(), 0.0
        self._balance = savings
        self._queue = asyncio.Lock()
        self.applies = False  # not while the server starts or stops

    def pause_seconds(self, overdraft: float = 0.0) -> float:
        """How long the thread has to rest before its debt is down to `overdraft`."""
        now, spent = self._clock(), self._cpu_clock()
        earned = (now - self._checked_at) * SHARE
        charge = min(spent - self._spent, self._max_charge)
        self._balance = min(self._balance + earned, self._savings) - charge
        self._checked_at, self._spent = now, spent
        if not self.applies:
            self._balance = self._savings
        return max(0.0, -(self._balance + overdraft) / SHARE)

    async def turn(self) -> None:
        """Lets readers through in the order of their arrival, as the budget allows."""
        async with self._queue:
            if pause := self.pause_seconds():
                await asyncio.sleep(min(pause, MAX_TURN_SECONDS))


class PacedSelector(selectors.DefaultSelector):
    """Puts its event loop to sleep while the budget is past its overdraft."""

    def __init__(self, budget: Budget) -> None:
        super().__init__()
        self._budget = budget

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        if pause := self._budget.pause_seconds(OVERDRAFT_SECONDS):
            time.sleep(pause)
            timeout = 0
        return super().select(timeout)


class SharedRender(Generic[T]):
    """One render for all the readers who had asked before it began, so none gets stale data."""

    def __init__(self) -> None:
        self._latest: tuple[Hashable, float, T] | None = None

    def get(self, asked_at: float, render: Callable[[], T], variant: Hashable = None) -> T:
        """`asked_at` is on `time.perf_counter`."""
        if self._latest:
            latest_variant, began_at, result = self._latest
            if latest_variant == variant and began_at > asked_at:
                return result
        self._latest = variant, time.perf_counter(), render()
        return self._latest[2]
