"""A chore that repeats on a thread of its own, where no fault of it can reach training."""

import logging
import threading
from collections.abc import Callable

logger = logging.getLogger("trainmon")

_JOIN_SECONDS = 2.0  # a chore stuck on a dead file system must not hold up the exit


class Ticker:
    """Calls `chore` every `seconds` of real time while entered. Its first fault is logged."""

    def __init__(self, name: str, seconds: float, chore: Callable[[], object]) -> None:
        self._name, self._seconds, self._chore = name, seconds, chore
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
        warned = False
        while not self._stopped.wait(self._seconds):
            try:
                self._chore()
            except Exception as error:
                if not warned:
                    logger.warning("the %s failed, and training goes on: %r", self._name, error)
                warned = True
