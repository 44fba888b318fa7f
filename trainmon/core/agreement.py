"""How ranks that each have their own clock, requests and signals come to act at one step.

Steps involve no communication. A thread on each rank listens for the news that some rank has an
intent. Then each rank
  1. raises a fence at its next step, which its loop may not pass, and proposes that step;
  2. learns the latest of all the proposed steps, and all the intents, from one reduction;
  3. lowers the fence, and acts on reaching that step.
No rank can be past the decided step, because each was held at a fence no later than it. The round
needs only the listening threads, so a loop held at a fence never waits for another rank's loop.
"""

from trainmon.core.intents import Intent, Intents

# For a step's end, this is how stale an intent may grow before its rank waits for a decision.
MAX_LAG_SECONDS = 1.0
# An intent that arises at a step's end is carried out at most this many steps later, once heard.
MAX_LAG_STEPS = 2

# A step and the names of intents, in a form that JSON can carry.
Proposal = tuple[int, list[Intent]]


def combine(first: Proposal, second: Proposal) -> Proposal:
    return max(first[0], second[0]), sorted({*first[1], *second[1]})


class Agreement:
    """One rank's side. Its caller makes the two threads take turns."""

    def __init__(self) -> None:
        self._fence: int | None = None
        self._decided: dict[int, set[Intent]] = {}
        self._unheard_since: float | None = None

    def unheard(self, intents: Intents) -> Intents:
        """An intent lasts until it is carried out, and must not be decided twice meanwhile."""
        return intents - self.upcoming()

    def propose(self, finished_steps: int, intents: Intents) -> Proposal:
        self._fence = finished_steps + 1
        return self._fence, sorted(self.unheard(intents))

    def decide(self, combined: Proposal) -> None:
        step, intents = combined
        self._decided.setdefault(step, set()).update(intents)
        self._fence = self._unheard_since = None

    def must_wait(self, step: int, intents: Intents, now: float) -> bool:
        if self._fence is not None and step >= self._fence:
            return True
        is_stale = self._unheard_since is not None and now - self._unheard_since >= MAX_LAG_SECONDS
        return is_stale and bool(self.unheard(intents))  # for one that has lapsed, none will come

    def upcoming(self) -> Intents:
        return set[Intent]().union(*self._decided.values())

    def due(self, step: int) -> Intents:
        return frozenset(self._decided.get(step, ()))

    def done(self, step: int, intents: Intents, now: float) -> bool:
        """Ends a step, given the intents left on this rank. True if the next must look here."""
        self._decided.pop(step, None)
        if not self.unheard(intents):
            self._unheard_since = None
        elif self._unheard_since is None:
            self._unheard_since = now
        return bool(self._decided) or self._fence is not None or self._unheard_since is not None
