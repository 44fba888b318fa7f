"""How ranks that each have their own clock, requests and signals come to act at one step.

Steps involve no communication. A thread on each rank listens for a bell, which rings when any rank
has a wish. Then each rank
  1. raises a fence at its next step, which its loop may not pass, and proposes that step;
  2. learns the latest of all the proposed steps, and all the wishes, from one reduction;
  3. lowers the fence, and acts on reaching that step.
No rank can be past the decided step, because each was held at a fence no later than it. The round
needs only the listening threads, so a loop held at a fence never waits for another rank's loop.
"""

from collections.abc import Sequence

from trainmon.core.wishes import WISHES, Wish, Wishes

# For a step's end, this is how stale a wish may grow before its rank waits for the bell.
MAX_LAG_SECONDS = 1.0
# A wish that arises at a step's end is carried out at most this many steps later, once heard.
MAX_LAG_STEPS = 2


def encode(wishes: Wishes) -> list[int]:
    """As numbers whose maximum over the ranks is the union."""
    return [int(wish in wishes) for wish in WISHES]


def decode(flags: Sequence[int]) -> set[Wish]:
    return {wish for wish, flag in zip(WISHES, flags, strict=True) if flag}


class Agreement:
    """One rank's side. Its caller makes the two threads take turns."""

    def __init__(self) -> None:
        self._fence: int | None = None
        self._decided: dict[int, set[Wish]] = {}
        self._unheard_since: float | None = None

    def unheard(self, wishes: Wishes) -> Wishes:
        """A wish lasts until it is carried out, and must not be decided twice meanwhile."""
        return wishes - self.upcoming()

    def propose(self, finished_steps: int, wishes: Wishes) -> list[int]:
        self._fence = finished_steps + 1
        return [self._fence, *encode(self.unheard(wishes))]

    def decide(self, maximum: Sequence[int]) -> None:
        step, *flags = maximum
        self._decided.setdefault(step, set()).update(decode(flags))
        self._fence = self._unheard_since = None

    def must_wait(self, step: int, wishes: Wishes, now: float) -> bool:
        if self._fence is not None and step >= self._fence:
            return True
        is_stale = self._unheard_since is not None and now - self._unheard_since >= MAX_LAG_SECONDS
        return is_stale and bool(self.unheard(wishes))  # for one that has lapsed, no bell rings

    def upcoming(self) -> Wishes:
        return set[Wish]().union(*self._decided.values())

    def due(self, step: int) -> Wishes:
        return frozenset(self._decided.get(step, ()))

    def done(self, step: int, wishes: Wishes, now: float) -> bool:
        """Ends a step, with what this rank still wishes. True if the next one must look here."""
        self._decided.pop(step, None)
        if not self.unheard(wishes):
            self._unheard_since = None
        elif self._unheard_since is None:
            self._unheard_since = now
        return bool(self._decided) or self._fence is not None or self._unheard_since is not None
