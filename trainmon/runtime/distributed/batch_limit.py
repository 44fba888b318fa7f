"""Ends an evaluation early on every rank at the same batch, with no rank waiting for another.

An evaluation may hold collectives, may be uneven, or may run on rank 0 alone, so the ranks can
neither stop where they like nor meet at each batch. Instead one key in the store says how many
batches are allowed. A rank that needs more raises it, and one in a hurry closes it where it stands.
"""

import time
from typing import Any

from trainmon.runtime.distributed.peers import BatchLimit

_LEASE_SECONDS = 0.5
_CLOSED = "!"


class SharedBatchLimit(BatchLimit):
    def __init__(self, store: Any, key: str) -> None:
        super().__init__()
        self._store, self._key = store, key
        self._allowed = 0
        self._began = time.monotonic()

    def allows(self, batches_done: int, *, hurry: bool) -> bool:
        while not self._cut and (hurry or batches_done >= self._allowed):
            if hurry and self._allowed:
                self._swap(f"{self._allowed}{_CLOSED}")
            else:
                per_second = batches_done / max(time.monotonic() - self._began, 1e-3)
                self._swap(str(batches_done + max(1, int(per_second * _LEASE_SECONDS))))
        return batches_done < self._allowed

    def was_cut(self) -> bool:
        """Here or on another rank, whose part of the score is then missing."""
        if self._allowed and not self._cut:
            self._swap(str(self._allowed))
        return self._cut

    def _swap(self, desired: str) -> None:
        """Takes effect only if no other rank got in first. Either way, learns what holds now."""
        expected = str(self._allowed or "")
        value = self._store.compare_set(self._key, expected, desired).decode()
        self._allowed, self._cut = int(value.removesuffix(_CLOSED)), value.endswith(_CLOSED)
