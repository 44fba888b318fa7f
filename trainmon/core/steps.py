"""Figures over the steps of this process: a moving window, totals and a histogram."""

import math
from bisect import bisect_left, bisect_right
from collections import deque
from itertools import accumulate, pairwise
from typing import Any

from trainmon.core.status import STEP_BUCKETS_SECONDS

_BOUNDS = (*STEP_BUCKETS_SECONDS, math.inf)
_RECENT_STEPS = 20


class Tally:
    """A count that steps may bring, such as samples. Its total is None until one does."""

    def __init__(self, window: int) -> None:
        self.total: int | None = None
        self.steps = 0  # that have brought one
        self.window: deque[int | None] = deque(maxlen=window)
        self._size = window

    def extend(self, counts: list[int | None], *, are_usual: bool = True) -> None:
        if are_usual:
            self.window.extend(counts[-self._size :])
        # Most loops give one count at every step, or none, and that is the quickest to check.
        if counts.count(last := counts[-1]) == len(counts):
            count = (last or 0) * len(counts)
            self.steps += 0 if last is None else len(counts)
        else:
            self.steps += len(counts) - counts.count(None)
            count = sum(filter(None, counts))
        if count or last == 0:
            self.add(count)

    def add(self, count: int) -> None:
        self.total = (self.total or 0) + count


class GivenCounts:
    """The samples and tokens that steps gave. Most loops repeat them, so only changes are noted."""

    def __init__(self) -> None:
        self.samples: int | None = None
        self.tokens: int | None = None
        # Rows of (step, samples, tokens), laid end to end: tuples would wake the collector.
        self.changes: list[Any] = []
        self._taken: list[int | None] = [None, None]

    def take(self, first_step: int, steps: int) -> list[list[int | None]]:
        """The samples of each of these steps, and the tokens. Later changes stay."""
        at = self.changes[::3]
        del at[bisect_left(at, first_step + steps) :]
        end = 3 * len(at)
        columns = [self.changes[1:end:3], self.changes[2:end:3]]
        del self.changes[:end]
        if len(at) != steps:
            lengths = [b - a for a, b in pairwise([first_step, *at, first_step + steps])]
            columns = [
                _repeated([earlier, *column], lengths)
                for earlier, column in zip(self._taken, columns, strict=True)
            ]
        self._taken = [column[-1] for column in columns]
        return columns


def _repeated(counts: list[int | None], lengths: list[int]) -> list[int | None]:
    each = [counts[0]] * lengths[0]
    for count, length in zip(counts[1:], lengths[1:], strict=True):
        each += [count] * length
    return each


class Steps:
    """`step()` only adds its time to `unfolded`. `fold` digests many at once, which is cheap."""

    def __init__(self, window: int) -> None:
        self.unfolded: list[float] = []
        self.given = GivenCounts()
        self.count = 0
        self.seconds = self.last_seconds = 0.0
        self.samples, self.tokens = Tally(window), Tally(window)
        # These two leave out the first step, which pays for compiling and is no guide.
        self.longest_seconds: float | None = None
        self.recent_longest_seconds: float | None = None
        self._recent: deque[float] = deque(maxlen=_RECENT_STEPS)
        self._window: deque[float] = deque(maxlen=window)
        self._size = window
        self._buckets = [0] * len(_BOUNDS)

    def fold(self, first_step: int, *, are_usual: bool = True) -> list[float]:
        """Returns the new step times. The training thread may add more meanwhile.

        Steps that are no guide to the next ones count only in the totals and the histogram.
        """
        if not (durations := self.unfolded.copy()):
            return []
        del self.unfolded[: len(durations)]
        samples, tokens = self.given.take(first_step, len(durations))
        self.samples.extend(samples, are_usual=are_usual)
        self.tokens.extend(tokens, are_usual=are_usual)
        if are_usual:
            self._window.extend(durations[-self._size :])
        slowest = max(durations)
        if slowest <= _BOUNDS[0]:  # only steps this quick would feel the cost of sorting
            self._buckets[0] += len(durations)
        else:
            self._fill_buckets(sorted(durations))
        if are_usual and (usual := durations if self.count else durations[1:]):
            self._recent.extend(usual[-_RECENT_STEPS:])
            self.recent_longest_seconds = max(self._recent)
            longest = slowest if self.count else max(usual)
            self.longest_seconds = max(self.longest_seconds or 0.0, longest)
        self.count += len(durations)
        self.seconds += sum(durations)
        self.last_seconds = durations[-1]
        return durations

    def mean_seconds(self) -> float | None:
        return sum(self._window) / len(self._window) if self._window else None

    def percentile_seconds(self, *shares: float) -> list[float | None]:
        """By nearest rank, so each is the time of a real step."""
        ordered = sorted(self._window)
        return [
            ordered[math.ceil(share * len(ordered)) - 1] if ordered else None for share in shares
        ]

    def per_second(self, tally: Tally) -> float | None:
        seconds = sum(self._window)
        if tally.total is None or seconds <= 0:
            return None
        return sum(filter(None, tally.window)) / seconds

    def cumulative_buckets(self) -> tuple[int, ...]:
        return tuple(accumulate(self._buckets[:-1]))

    def _fill_buckets(self, ordered: list[float]) -> None:
        start = 0
        while start < len(ordered):
            bucket = bisect_left(_BOUNDS, ordered[start])
            end = bisect_right(ordered, _BOUNDS[bucket], start + 1)
            self._buckets[bucket] += end - start
            start = end
