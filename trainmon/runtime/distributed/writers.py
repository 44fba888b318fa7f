"""The ranks that write one checkpoint together.

They talk through the store, never by a collective, so this is safe on any thread while training
goes on. Each save's keys lie under a random id that rank 0 posts, so that what an earlier attempt
left can't be mistaken for them. Every wait ends, and one rank's failure ends them all.
"""

import os
import secrets
import socket
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from trainmon.runtime.distributed.peers import RanksLostError, world_size
from trainmon.runtime.distributed.store import poll, store_under

ARRIVAL_SECONDS = 60.0


def gather_writers(step: int, has_lost_ranks: Callable[[], bool]) -> "Writers":
    """Waits until every rank has come to save `step`."""
    dist: Any = sys.modules.get("torch.distributed")
    if (size := world_size()) > 1:
        store = store_under("trainmon/checkpoints")
        return ManyWriters(store, dist.get_rank(), size, step, has_lost_ranks)
    if dist and not dist.is_initialized() and os.environ.get("WORLD_SIZE", "1") not in ("", "1"):
        raise RuntimeError(
            "this is one of several ranks, but it has no process group: destroy that only "
            "after the Recorder's `with`. If this rank saves by itself, pass alone=True"
        )
    return Writers()


class Writers:
    """One process that writes alone. `ManyWriters` extends it."""

    first_on_host = True

    def broadcast(self, topic: str, action: Callable[[], str]) -> str:
        return action()

    def barrier(self, topic: str) -> None:
        pass

    def fail(self, error: BaseException) -> None:
        pass

    def leave(self) -> None:
        pass


class ManyWriters(Writers):
    def __init__(
        self, store: Any, rank: int, size: int, step: int, has_lost_ranks: Callable[[], bool] = bool
    ) -> None:
        self._has_lost_ranks = has_lost_ranks  # the store may outlive them, and never tell
        self._store, self._rank, self._size = store, rank, size
        self._patience: float = store.timeout.total_seconds()  # the process group's own
        self._id = ""
        self._is_counted = False
        self._leads = rank == 0

        id_key = f"step/{step}"
        if self._leads:
            self._id = secrets.token_hex(8)
            store.set(id_key, self._id)
        arrived = self._all_have_joined if self._leads else lambda: self._join(id_key)
        seconds = min(ARRIVAL_SECONDS, self._patience)
        if not self._poll(arrived, seconds):
            raise TimeoutError(
                f"not all {size} ranks called Checkpoints.save for step {step} within "
                f"{seconds:g} s. Call it on every rank, or pass alone=True where one rank saves"
            )
        self.first_on_host = self._count(f"host/{socket.gethostname()}", add=1) == 1

    def broadcast(self, topic: str, action: Callable[[], str]) -> str:
        """Calls `action` on rank 0, and returns its result on every rank."""
        key = self._key(topic)
        if self._leads:
            self._store.set(key, action())
        else:
            self._wait(lambda: self._store.check([key]), f"rank 0 to {topic} the checkpoint")
        return self._read(key)

    def barrier(self, topic: str) -> None:
        self._count(topic, add=1)
        self._wait(lambda: self._count(topic) == self._size, f"every rank to {topic} its part")

    def fail(self, error: BaseException) -> None:
        """Tells the others, and waits for none: they may be stuck in a collective without us."""
        first = mine = f"the save failed on rank {self._rank}: {error!r}"
        with suppress(RuntimeError):  # the store may have died with rank 0
            first = self._store.compare_set(self._key("failure"), "", mine).decode()
        if first not in (mine, str(error)) and isinstance(error, Exception):
            raise RuntimeError(first) from error  # ours may be a mere consequence

    def leave(self) -> None:
        """Rank 0 leaves last, because the store may live in its process."""
        with suppress(RuntimeError):
            self._count("left", add=1)
            if self._leads:
                self._poll(lambda: self._count("left") == self._size, ARRIVAL_SECONDS)

    def _all_have_joined(self) -> bool:
        if self._count("joined") < self._size - 1:
            return False
        self._store.set(self._key("complete"), "yes")
        return True

    def _join(self, id_key: str) -> bool:
        # The id may be left from an earlier save or from before an elastic restart. Then either
        # its count is full already or it never becomes complete, and rank 0 will post a new one.
        if not self._store.check([id_key]):
            return False
        if (posted := self._read(id_key)) != self._id and not self._is_member():
            self._id = posted
            self._is_counted = self._count("joined", add=1) < self._size
        return self._is_member()

    def _is_member(self) -> bool:
        return self._is_counted and bool(self._store.check([self._key("complete")]))

    def _wait(self, condition: Callable[[], bool], what: str) -> None:
        failure = self._key("failure")
        if not self._poll(lambda: condition() or self._store.check([failure]), self._patience):
            raise TimeoutError(f"waited {self._patience:g} s for {what}")
        if self._store.check([failure]):
            raise RuntimeError(self._read(failure))

    def _poll(self, condition: Callable[[], object], seconds: float) -> bool:
        is_over = poll(lambda: condition() or self._has_lost_ranks(), seconds)
        if is_over and self._has_lost_ranks() and not condition():
            raise RanksLostError("a rank has left in the middle of the save")
        return is_over

    def _key(self, topic: str) -> str:
        return f"{self._id}/{topic}"

    def _count(self, topic: str, add: int = 0) -> int:
        return int(self._store.add(self._key(topic), add))

    def _read(self, key: str) -> str:
        return str(self._store.get(key), "utf-8")
