"""Ends an evaluation early on every rank at the same batch, with no rank waiting for another.

An evaluation may hold collectives, may be uneven, or may run on rank 0 alone, so the ranks can
neither stop where they like nor meet at each batch. Instead one key in the store says how many
batches are allowed. A rank that needs more raises it, and one in a hurry closes it where it stands.
A rank that has finished lifts it for good, since its code has gone on and can't be unwound.
"""

import time
from typing import Any

from trainmon.runtime.distributed.peers import BatchLimit

_LEASE_SECONDS = 0.5
_CLOSED = "!"
_LIFTED = 10**18


class SharedBatchLimit(BatchLimit):
    def __init__(self, store: Any, key: str, quorum: int) -> None:
        """No rank cuts the pass before `quorum` of them are in it."""
        self._store, self._key, self._quorum = store, key, quorum
        self._allowed, self._cut = 0, False
        self._began = time.monotonic()
        store.add(f"{key}/ranks", 1)

    def allows(self, batches_done: int, *, hurry: bool) -> bool:
        hurry = hurry and self._store.add(f"{self._key}/ranks", 0) >= self._quorum
        while self._is_open and (hurry or batches_done >= self._allowed):
            if hurry and self._allowed:
                self._swap(f"{self._allowed}{_CLOSED}")
            else:
                per_second = batches_done / max(time.monotonic() - self._began, 1e-3)
                self._swap(str(batches_done + max(1, int(per_second * _LEASE_SECONDS))))
        return batches_done < self._allowed

    def finish(self) -> bool:
        while self._is_open:
            self._swap(str(_LIFTED))
        return not self._cut

    @property
    def _is_open(self) -> bool:
        return not self._cut and self._allowed != _LIFTED

    def _swap(self, desired: str) -> None:
        """Takes effect only if no other rank got in first. Either way, learns what holds now."""
        expected = str(self._allowed or "")
        value = self._store.compare_set(self._key, expected, desired).decode()
        self._allowed, self._cut = int(value.removesuffix(_CLOSED)), value.endswith(_CLOSED)
