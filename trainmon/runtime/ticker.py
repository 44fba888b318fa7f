"""A task that repeats on a thread of its own, where no fault of it can reach training."""

import threading
from collections.abc import Callable

from trainmon.runtime.once import Once

_JOIN_SECONDS = 2.0  # a task stuck on a dead file system must not hold up the exit


class Ticker:
    """Calls `task` every `seconds` of real time while entered. Its first fault is logged."""

    def __init__(self, name: str, seconds: float, task: Callable[[], object]) -> None:
        self._name, self._seconds, self._task = name, seconds, task
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._repeat, name=f"trainmon-{name}", daemon=True)

    def __enter__(self) -> "Ticker":
        self._thread.start()
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._stopped.set()
        if self._thread is not threading.current_thread():
            self._thread.join(_JOIN_SECONDS)

    def _repeat(self) -> None:
        warn = Once()
        while not self._stopped.wait(self._seconds):
            try:
                self._task()
            except Exception as error:
                warn(f"the {self._name} failed, and training goes on: {error!r}")
