"""Sends messages through a process of its own, which runs worker.py.

On a thread, Apprise would break two promises. Its e-mail and IRC plugins draw from the global
`random`, and it and the libraries under it log the URLs. The process starts ahead of need, because
after a crash there may be no time left to import Apprise from a cluster's file system.
"""

import json
import logging
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple

from trainmon.notifying.message import Message

logger = logging.getLogger("trainmon")

EXIT_SECONDS = 4.0  # under the 5 s after which an output counts as hung
GIVE_UP_SECONDS = 30.0  # on one message to one receiver
_REAP_SECONDS = 0.5

_WORKER = "import sys; sys.path[:] = sys.argv[1:]; import trainmon.notifying.worker as w; w.main()"


class Outcome(NamedTuple):
    receiver: str  # such as "Slack (URL 2)"
    failure: str | None


def log_failure(outcome: Outcome) -> None:
    if outcome.failure:
        logger.warning("could not notify %s: %s", *outcome)


class Sender:
    """Nothing but `close` waits for a receiver. `report` is called on another thread."""

    def __init__(
        self, urls: Sequence[str], report: Callable[[Outcome], object] = log_failure
    ) -> None:
        self._urls, self._report = urls, report
        self._worker: _Worker | None = None
        self._sent_at: float | None = None

    def start(self) -> None:
        """Optional, and only the first call does anything."""
        self._worker = self._worker or _Worker(self._urls, self._report)

    def send(self, message: Message) -> None:
        if not (self._worker and self._worker.is_alive()):
            self._worker = _Worker(self._urls, self._report)
        self._worker.tell(message.made_safe(self._urls))
        self._sent_at = time.monotonic()

    def close(self, seconds: float | None = None) -> None:
        """Waits until the last message is so many seconds old. The process then goes on alone."""
        worker, self._worker = self._worker, None
        if worker is None:
            return
        if self._sent_at is None:
            worker.kill()
        elif not worker.finish(self._sent_at + (seconds or EXIT_SECONDS) - time.monotonic()):
            logger.warning("a notification is still on its way, and may be lost")


class _Worker:
    """The process, and a thread that reads its outcomes and then reaps it."""

    def __init__(self, urls: Sequence[str], report: Callable[[Outcome], object]) -> None:
        self._is_killed = False
        self._process = subprocess.Popen(
            [sys.executable, "-Wignore", "-c", _WORKER, *map(str, sys.path)],
            bufsize=0,  # a loader's forked workers inherit the pipes, but no locked buffer
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,  # out of reach of Ctrl-C, and of a signal to the run's group
        )
        self._reader = threading.Thread(None, self._read, "trainmon-notify", [report], daemon=True)
        self._reader.start()
        self.tell(urls)  # not as arguments, which other users can see

    def is_alive(self) -> bool:
        return self._reader.is_alive()

    def tell(self, data: object) -> None:
        assert self._process.stdin
        with suppress(OSError, ValueError):  # it has died, which the reader reports
            self._process.stdin.write(json.dumps(data).encode() + b"\n")

    def finish(self, seconds: float) -> bool:
        self.tell(None)  # closing the pipe would not do, while a forked worker has it open
        self._reader.join(max(seconds, _REAP_SECONDS))
        return not self.is_alive()

    def kill(self) -> None:
        self._is_killed = True
        self._process.kill()
        self._reader.join(_REAP_SECONDS)

    def _read(self, report: Callable[[Outcome], object]) -> None:
        with self._process as process:
            for line in process.stdout or ():
                report(Outcome(*json.loads(line)))
        if process.returncode and not self._is_killed:
            report(Outcome("anyone", f"the sending process exited with {process.returncode}"))
