"""What a run asks of its ranks. `Peers` is the answer for one process; `Group` extends it."""

import sys
from collections.abc import Callable, Sequence, Set
from typing import NamedTuple, TypeVar

from trainmon.core import status
from trainmon.core.intents import Intents

T = TypeVar("T")


class RanksLostError(RuntimeError):
    pass


class Share(NamedTuple):
    """Some ranks' part in the job's counts."""

    samples: int | None = None
    tokens: int | None = None
    samples_per_second: float | None = None
    tokens_per_second: float | None = None


class Peers:
    """A job of one process, which always agrees with itself."""

    rank = 0
    size = 1

    def __init__(self, intents: Callable[[], Intents]) -> None:
        self._intents = intents
        self.others = Share()
        self.summary: status.Ranks | None = None

    def agreed(self, now: float) -> Intents:
        """What every rank does at the step that has just ended."""
        return self._intents()

    def carried_out(self, now: float) -> bool:
        """Ends that step. True if the next one must call `agreed` too."""
        return False

    def upcoming(self) -> Intents:
        """What has been agreed for a step that is yet to end."""
        return frozenset()

    def relay(self, tell: Callable[[], T], hear: Callable[[T], object]) -> None:
        """From now on, a thread keeps passing rank 0's `tell()` to the other ranks' `hear`."""

    # Every rank calls these at the same point of its loop, and waits there for the others.
    # They raise RanksLostError where that fails.

    def maximum(self, purpose: str, values: Sequence[int], *, patient: bool = False) -> list[int]:
        """A `patient` rank does not suspect the others of being stuck."""
        return list(values)

    def union(self, purpose: str, names: Set[str]) -> frozenset[str]:
        return frozenset(names)

    def share(self, data: T) -> T:
        """Rank 0's JSON-able data."""
        return data

    def add_up(self, step: int, *, last: bool = False) -> None:
        """Makes `others` exact. After the `last` time, ranks may leave without notice."""

    def batch_limit(self, key: str, quorum: int) -> "BatchLimit":
        return BatchLimit()


class BatchLimit:
    """Decides where a pass inside an evaluation is cut short."""

    def allows(self, batches_done: int, *, hurry: bool) -> bool:
        """Whether to take another batch."""
        return not hurry

    def finish(self) -> bool:
        """This rank has taken its last batch. False if the pass was cut short on another."""
        return True


def world_size() -> int:
    """Of the user's process group: 1 where there is none."""
    dist = sys.modules.get("torch.distributed")
    return dist.get_world_size() if dist and dist.is_available() and dist.is_initialized() else 1
