"""What a run asks of its ranks. `Peers` is the answer for one process; `Group` extends it."""

import sys
from collections.abc import Callable, Sequence, Set
from typing import NamedTuple, TypeVar

from trainmon.core import status
from trainmon.core.intents import Intents

T = TypeVar("T")
Number = TypeVar("Number", int, float)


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
        """The agreed actions are done. True if the next step must call `agreed` too."""
        return False

    def upcoming(self) -> Intents:
        """What has been agreed for a step that is yet to end."""
        return frozenset()

    def are_lost(self) -> bool:
        """Whether a rank has died or left. Safe on any thread."""
        return False

    def loosen(self) -> None:
        """For a script that knows of no meetings. Its ranks may leave unasked, or stay away."""

    def close(self) -> None:
        """The other ranks find this one lost. It starts no collective, as after an error."""

    def wait_for_reports(self) -> None:
        """For ranks that end without a meeting: gives their last counts time to reach rank 0."""

    def relay(self, tell: Callable[[], T], hear: Callable[[T], object]) -> None:
        """From now on, a thread keeps passing rank 0's `tell()` to the other ranks' `hear`."""

    # Every rank calls these at the same point of its loop, and waits there for the others.
    # They raise RanksLostError where that fails.

    def maximum(self, purpose: str, values: Sequence[int], *, patient: bool = False) -> list[int]:
        """A `patient` rank never takes its wait for a deadlock with the user's collectives."""
        own = [int(value) for value in values]
        return self._all_reduce(purpose, own, lambda a, b: list(map(max, a, b)), patient=patient)

    def on_any_rank(self, purpose: str, is_so: bool) -> bool:
        return bool(self.maximum(purpose, [is_so])[0])

    def union(self, purpose: str, names: Set[str]) -> frozenset[str]:
        return frozenset(self._all_reduce(purpose, list(names), lambda a, b: list({*a, *b})))

    def share(self, data: T) -> T:
        """Rank 0's JSON-able data."""
        return self._all_reduce("share a setting", data, lambda of_parent, _: of_parent)

    def add_up(self, step: int, *, last: bool = False) -> None:
        """Makes `others` exact. After the `last` time, ranks may leave without notice."""

    def batch_limit(self, key: str, quorum: int) -> "BatchLimit":
        return BatchLimit()

    def _all_reduce(
        self, purpose: str, value: T, combine: Callable[[T, T], T], *, patient: bool = False
    ) -> T:
        return value


class BatchLimit:
    """Decides where a pass inside an evaluation is cut short."""

    def allows(self, batches_done: int, *, hurry: bool) -> bool:
        """Whether to take another batch. With `hurry`, this rank wants the pass cut short."""
        return not hurry

    def finish(self) -> bool:
        """This rank has taken its last batch. False if the pass was cut short on another."""
        return True


def add_known(*numbers: Number | None) -> Number | None:
    """The sum of those that are known, or None where none is."""
    known = [number for number in numbers if number is not None]
    return sum(known) if known else None


def world_size() -> int:
    """Of the user's process group: 1 where there is none."""
    dist = sys.modules.get("torch.distributed")
    return dist.get_world_size() if dist and dist.is_available() and dist.is_initialized() else 1
