"""What waits to be sent, and when it may be tried again. It does no I/O and reads no clock."""

import math
from collections import deque

MAX_BYTES = 4 * 2**20  # before compression
FIRST_BACKOFF_SECONDS, MAX_BACKOFF_SECONDS = 0.25, 30.0


class Backlog:
    """Hands out all that waits as one batch, and then only that batch until it is settled.

    A retry adds nothing to its batch. If the receiver stored the batch and only its answer was
    lost, it may refuse the repeat as out of order, and would refuse newer samples along with it.
    """

    def __init__(self) -> None:
        self._waiting: deque[bytes] = deque()
        self._batch = b""
        self.due_at, self._backoff_seconds = -math.inf, FIRST_BACKOFF_SECONDS

    def __bool__(self) -> bool:
        return bool(self._batch or self._waiting)

    def add(self, request: bytes) -> int:
        """Drops the oldest that wait to make room, and returns their number."""
        dropped, size = 0, sum(map(len, self._waiting)) + len(request)
        while self._waiting and size > MAX_BYTES:
            size -= len(self._waiting.popleft())
            dropped += 1
        self._waiting.append(request)
        return dropped

    def batch(self) -> bytes:
        if not self._batch:
            self._batch = b"".join(self._waiting)
            self._waiting.clear()
        return self._batch

    def settle(self) -> None:
        """The batch was stored, or never will be."""
        self._batch = b""
        self.reset_backoff()

    def back_off(self, tried_at: float) -> None:
        self.due_at = tried_at + self._backoff_seconds
        self._backoff_seconds = min(2 * self._backoff_seconds, MAX_BACKOFF_SECONDS)

    def reset_backoff(self) -> None:
        self.due_at, self._backoff_seconds = -math.inf, FIRST_BACKOFF_SECONDS
