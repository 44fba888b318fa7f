"""Stops the time of this process's servers between loaded turns, so that they see one long flood.

With a running clock, a paced server would save up in a quiet turn and spend in the next loaded one,
or sleep off a loaded turn's debt in a quiet one. Its clients need no telling: they wait for it.
"""

import asyncio
import contextlib
import threading
import time
from collections.abc import Iterator
from functools import partial
from unittest.mock import patch

from turns import STEPS_IN_A_TURN, Step, undisturbed

from trainmon.server.pacing import Budget


class ServerTime:
    def __init__(self) -> None:
        self._may_work = threading.Event()
        self._may_work.set()
        self._skipped, self._stopped_at = 0.0, time.monotonic()

    def now(self) -> float:
        """An event loop reads its clock around every wait, so this is also where it is held."""
        self._may_work.wait()
        return time.monotonic() - self._skipped

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        with (
            patch.object(asyncio.BaseEventLoop, "time", self.now),
            patch("trainmon.server.thread.Budget", partial(Budget, self.now)),
            patch("trainmon.server.reader.Budget", partial(Budget, self.now)),
            # A sustained flood has spent them, but that would take longer than the warm-up.
            patch("trainmon.server.reader.SAVINGS_SECONDS", 0.02),
        ):
            yield

    @contextlib.contextmanager
    def stopped(self) -> Iterator[None]:
        """While entered, time passes only in `turn`."""
        self._may_work.clear()
        self._stopped_at = time.monotonic()
        try:
            yield
        finally:
            self._resume()

    def turn(self, step: Step) -> int:
        """It lasts until the work in hand is done, so that none of that slows a quiet turn."""
        self._resume()
        steps = undisturbed(step, STEPS_IN_A_TURN - 2)
        self._may_work.clear()
        while any(thread.name == "trainmon-reader" for thread in threading.enumerate()):
            steps += undisturbed(step, 1)
        steps += undisturbed(step, 2)  # one for a request to end, and one to warm the caches again
        self._stopped_at = time.monotonic()
        return steps

    def _resume(self) -> None:
        self._skipped += time.monotonic() - self._stopped_at
        self._may_work.set()
