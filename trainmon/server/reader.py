"""Reads from a disk that may hang, beside the event loop and on a budget of CPU time."""

import asyncio
import contextlib
import math
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from queue import SimpleQueue
from typing import Any, TypeVar

from trainmon.server.pacing import Budget

HUNG_SECONDS = 10.0
SAVINGS_SECONDS = 1.0  # of CPU time: enough to open a page and zoom around in it without a pause
LAST_WAIT_SECONDS = 0.5

T = TypeVar("T")


class Reader:
    """One read at a time, on a daemon thread. A read that hangs is the only one that ever does.

    The thread lasts until `close`. With one for each read, glibc would keep a read's worth of freed
    memory in every arena that such a thread had come by.
    """

    def __init__(self) -> None:
        self._cpu_seconds = 0.0
        self._budget = Budget(
            cpu_clock=lambda: self._cpu_seconds, savings=SAVINGS_SECONDS, max_charge=math.inf
        )
        self._budget.applies = True
        self._queue, self._is_idle = asyncio.Lock(), asyncio.Event()
        self._is_idle.set()
        self._hangs_at = math.inf
        self._reads: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._thread = threading.Thread(None, self._serve, "trainmon-reader", daemon=True)

    async def read(self, work: Callable[[], T]) -> T:
        """Waits its turn. Raises TimeoutError while a read hangs."""
        async with self._queue:
            await self._wait_until_idle()  # for a read whose caller has left, so that it is charged
            await asyncio.sleep(self._budget.pause_seconds())
            return await self.read_now(work)

    async def read_now(self, work: Callable[[], T]) -> T:
        """Passes the queue, whatever the budget says."""
        await self._wait_until_idle()
        outcome: Future[T] = Future()
        if self._thread.ident is None:
            self._thread.start()
        self._reads.put(partial(self._work, work, outcome, asyncio.get_running_loop()))
        self._is_idle.clear()
        self._hangs_at = time.monotonic() + HUNG_SECONDS
        await self._wait_until(self._hangs_at)
        return outcome.result(0)

    def dismiss(self) -> None:
        """The thread ends once it is idle."""
        self._reads.put(None)

    async def close(self) -> None:
        """Lets a read end, since native code can crash a Python that shuts down beneath it."""
        self.dismiss()
        with contextlib.suppress(TimeoutError):
            await self._wait_until(min(self._hangs_at, time.monotonic() + LAST_WAIT_SECONDS))
            if self._thread.is_alive():
                self._thread.join(LAST_WAIT_SECONDS)

    async def _wait_until_idle(self) -> None:
        while not self._is_idle.is_set():  # another waiter may have been quicker
            await self._wait_until(self._hangs_at)

    async def _wait_until(self, deadline: float) -> None:
        if self._is_idle.is_set():
            return
        try:
            await asyncio.wait_for(self._is_idle.wait(), deadline - time.monotonic())
        except asyncio.TimeoutError:  # not the built-in one before Python 3.11
            raise TimeoutError("a read of the history hangs") from None

    def _serve(self) -> None:
        while read := self._reads.get():
            read()
            del read  # or its answer would be kept until the next

    def _work(
        self, work: Callable[[], Any], outcome: Future[Any], loop: asyncio.AbstractEventLoop
    ) -> None:
        try:
            outcome.set_result(work())
        except Exception as error:
            outcome.set_exception(error)
        self._cpu_seconds = time.thread_time()
        with contextlib.suppress(RuntimeError):  # the server has gone meanwhile
            loop.call_soon_threadsafe(self._is_idle.set)
