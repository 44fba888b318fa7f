"""Collectives on a gloo group of our own, which never touch the user's group or device."""

import ctypes
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray

from trainmon.runtime.distributed.ranks import RanksLostError

# How long one rank may wait for another, such as for a slow save. It is gloo's own default.
TIMEOUT = timedelta(minutes=30)
_SLICE = timedelta(seconds=0.2)


class Channel:
    """For one thread. After a failure, every further call raises RanksLostError at once."""

    def __init__(self, store: Any, rank: int, size: int, give_up: Callable[[], str | None]) -> None:
        """`give_up` is asked during each long wait, and may return a reason to end it."""
        self._rank, self._size, self._give_up = rank, size, give_up
        # Not new_group(): that would rename the user's later groups, and die with theirs.
        self._group: Any = dist.ProcessGroupGloo(store, rank, size, TIMEOUT)
        self._lost: str | None = None

    def maximum(self, values: Sequence[int]) -> list[int]:
        return self._reduce(values, np.max)

    def total(self, values: Sequence[int]) -> list[int]:
        return self._reduce(values, np.sum)

    def broadcast(self, values: Sequence[int]) -> list[int]:
        """Rank 0's values. The others give as many, of any value."""
        tensor = _tensor(values, torch.int64)
        self._wait(lambda: self._group.broadcast(tensor, 0))
        return tensor.tolist()

    def gather(self, values: Sequence[float]) -> NDArray[np.float64]:
        """A row for each rank on rank 0, and no rows elsewhere."""
        rows = np.empty((self._size if self._rank == 0 else 0, len(values)))
        outputs = list(torch.from_numpy(rows))
        self._wait(lambda: self._group.gather(outputs, _tensor(values, torch.float64), 0))
        return rows

    def close(self, reason: str = "the run has ended") -> None:
        """Drops the connections, so that a rank waiting for this one fails instead of hanging."""
        self._lost = self._lost or reason
        self._group = None

    def _reduce(self, values: Sequence[int], combine: Callable[..., Any]) -> list[int]:
        """Through rank 0: gloo's own all-reduce goes twice round a ring of all the ranks."""
        rows = self.gather(values)  # float64 holds whole numbers up to 9e15
        return self.broadcast([int(n) for n in combine(rows, axis=0)] if len(rows) else values)

    def _wait(self, begin: Callable[[], Any]) -> None:
        if self._lost:
            raise RanksLostError(self._lost)
        work = None
        try:
            work = begin()
            # In slices, so that Ctrl-C and signal handlers get their turn.
            while not _finished(work):
                if reason := self._give_up():
                    raise RuntimeError(reason)
        except BaseException as error:
            if work is not None and not work.is_completed():
                # gloo can't cancel work, and freeing the group would wait for it. Never free it.
                ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._group))
            self.close(f"lost touch with the other ranks: {error}")
            if isinstance(error, RuntimeError):
                raise RanksLostError(self._lost) from None
            raise


def _finished(work: Any) -> bool:
    try:
        work.wait(_SLICE)
    except RuntimeError:
        if not work.is_completed():
            return False
        work.wait()  # raises, if it failed rather than finished just now
    return True


def _tensor(values: Sequence[float], dtype: torch.dtype) -> torch.Tensor:
    return torch.tensor(values, dtype=dtype, device="cpu")  # whatever the user's default device
