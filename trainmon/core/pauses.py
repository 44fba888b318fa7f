"""What one kind of pause costs, and how often it will come again."""

import math
from collections import deque
from collections.abc import Iterable
from itertools import combinations, pairwise
from statistics import fmean, median_high
from typing import NamedTuple

from trainmon.core.pace import Estimate

REMEMBERED = 16
# The spread of a cost that was measured once, as a share of it.
FIRST_SPREAD = 0.1
# Gaps that differ by less than this share belong to one rhythm.
GAP_TOLERANCE = 0.2
# Overlaps take 2^n terms to count, and the longest of many periods add little.
MAX_PERIODS = 6


class Timer(NamedTuple):
    """A time interval in steps: it fires in `due`, and then once each `period`."""

    due: int
    period: int

    def firings(self, steps: int) -> int:
        return max(0, (steps - self.due) // self.period + 1)


class Pauses:
    """The latest pauses of one kind. Several at one step count as one."""

    def __init__(self, steps: Iterable[int] = (), cost_before_resume: float | None = None) -> None:
        self.steps = deque(steps, REMEMBERED)
        self._costs = deque[float](maxlen=REMEMBERED)
        self._cost_before_resume = cost_before_resume

    def add(self, seconds: float, step: int) -> None:
        if self._costs and step == self.steps[-1]:
            self._costs[-1] += seconds
        else:
            self._costs.append(seconds)
            self.steps.append(step)

    def cost(self) -> Estimate | None:
        """How long the next one will take, or None if none was measured."""
        costs = list(self._costs)
        if len(costs) < 2 and self._cost_before_resume is not None:
            costs.append(self._cost_before_resume)
        if len(costs) < 2:
            return Estimate(costs[0], FIRST_SPREAD * costs[0]) if costs else None
        # One is often far slower than the rest: the first compiles, or fills a cache.
        costs.remove(max(costs))
        return Estimate.around(fmean(costs), costs)

    def count_by_rhythm(self, step: int, total_steps: int) -> int | None:
        """How many are to come, or None unless two gaps agree and the rhythm still holds."""
        edges = sorted({0, *self.steps})
        if len(edges) < 3:
            return None
        gaps = {end: end - start for start, end in pairwise(edges)}
        usual = median_high(gaps.values())
        regular = {end: gap for end, gap in gaps.items() if abs(gap / usual - 1) < GAP_TOLERANCE}
        if len(regular) < max(2, len(gaps) / 2) or step - edges[-1] > 2 * usual:
            return None
        anchor = max(regular)
        return count_multiples([fmean(regular.values())], step - anchor, total_steps - anchor)


def count_multiples(periods: Iterable[float], after: int, until: int) -> int:
    """The steps in (after, until] that are a multiple of any of the periods."""
    shortest = sorted(set(periods))[:MAX_PERIODS]
    count = sum(_multiples(period, after, until) for period in shortest)
    whole = [int(period) for period in shortest if period % 1 == 0]
    for size in range(2, len(whole) + 1):
        for group in combinations(whole, size):
            count += (1 if size % 2 else -1) * _multiples(math.lcm(*group), after, until)
    return min(count, until - after)


def count_by_timer(periods: list[float], timer: Timer, step: int, total_steps: int) -> int:
    """How often a timer fires between the multiples of the periods, each of which restarts it."""
    restarts = count_multiples(periods, step, total_steps)
    if not restarts:
        return timer.firings(total_steps - step)
    first = min(math.ceil((step // period + 1) * period) for period in periods)
    last = max(math.ceil(total_steps // period * period) for period in periods)
    gap = round((last - first) / max(1, restarts - 1))
    restarted = Timer(timer.period, timer.period)
    return (
        timer.firings(first - step - 1)
        + restarted.firings(gap - 1) * (restarts - 1)
        + restarted.firings(total_steps - last)
    )


def _multiples(period: float, after: int, until: int) -> int:
    # The margin keeps the last epoch where its length is a fraction that floats round up.
    return math.floor(until / period + 1e-9) - math.floor(after / period + 1e-9)
