"""How long the steps to come will take, judged from the steps so far."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from statistics import fmean
from typing import NamedTuple

# Warm-up is over at the first of these (seconds, steps) to be reached.
WARM_UP = ((30, 1), (10, 10), (1, 100))
BLOCKS = 16
# A shift or a drift is believed once it explains this share of the variance between blocks.
CONVINCING = 0.7
# A new pace that has held for fewer blocks may still pass.
LASTING_BLOCKS = 3
# After a resume, a pace further than this from the old one means other hardware.
SAME_HARDWARE = 0.03
MAX_MARKS = 16 * BLOCKS


class Estimate(NamedTuple):
    seconds: float
    spread: float

    @classmethod
    def around(cls, seconds: float, seen: Sequence[float]) -> "Estimate":
        """The spread is the mean distance to what was seen, at most the duration itself."""
        return cls(seconds, min(seconds, fmean([abs(value - seconds) for value in seen])))


class EarlierPace(NamedTuple):
    """What the processes before a resume learned."""

    steps: int = 0
    seconds: float = 0.0
    spread: float = 0.0


class Pace:
    """The step times since warm-up, kept as the time elapsed at evenly spaced steps.

    These marks are thinned as the run grows, so memory is constant. They do not depend on how the
    steps were grouped into calls.
    """

    def __init__(self, earlier: EarlierPace) -> None:
        self._earlier = earlier
        self._warm = False
        self._warm_up_steps = 0
        self._warm_up_seconds = 0.0
        self._steps = 0
        self._seconds = 0.0
        self._marks = [0.0]
        self._stride = 1

    def add_steps(self, durations: list[float]) -> None:
        start = 0 if self._warm else self._warm_up(durations)
        while stretch := durations[start : start + self._stride - self._steps % self._stride]:
            start += len(stretch)
            self._steps += len(stretch)
            self._seconds += sum(stretch)
            if self._steps % self._stride == 0:
                self._mark()

    def add_overhead(self, seconds: float) -> None:
        """Counts time between two steps as part of the steps."""
        if self._steps:
            self._seconds += seconds

    def predict(self, steps_left: int) -> Estimate | None:
        """The mean time of the next steps, or None until a step has been timed after warm-up."""
        if not self._steps:
            return None
        blocks = self._blocks()
        ahead = min(1, steps_left / self._steps)
        return self._with_earlier(Estimate.around(_extrapolate(blocks, ahead), blocks))

    def learned(self) -> EarlierPace:
        estimate = self.predict(0)
        return (
            EarlierPace(self._earlier.steps + self._steps, *estimate) if estimate else self._earlier
        )

    def _warm_up(self, durations: list[float]) -> int:
        """Returns how many of the steps belong to warm-up."""
        if (elapsed := self._warm_up_seconds + sum(durations)) < min(WARM_UP)[0]:
            self._warm_up_steps += len(durations)
            self._warm_up_seconds = elapsed
            return len(durations)
        for count, duration in enumerate(durations, 1):
            self._warm_up_steps += 1
            self._warm_up_seconds += duration
            for seconds, steps in WARM_UP:
                if self._warm_up_seconds >= seconds and self._warm_up_steps >= steps:
                    self._warm = True
                    return count
        return len(durations)

    def _mark(self) -> None:
        self._marks.append(self._seconds)
        if len(self._marks) > MAX_MARKS:
            self._marks = self._marks[::2]
            self._stride *= 2

    def _blocks(self) -> list[float]:
        """The mean step time in each of some equal parts of the run, oldest first."""
        count = min(BLOCKS, self._steps)
        size = self._steps / count
        edges = [self._elapsed_at(size * index) for index in range(count)]
        return [(end - start) / size for start, end in pairwise([*edges, self._seconds])]

    def _elapsed_at(self, step: float) -> float:
        index, share = divmod(step / self._stride, 1)
        before, after = self._marks[int(index) : int(index) + 2]
        return before + share * (after - before)

    def _with_earlier(self, estimate: Estimate) -> Estimate:
        """The old scatter always counts. The old pace counts only if the new one agrees."""
        earlier = self._earlier
        if not earlier.seconds:
            return estimate
        weight = earlier.steps / (earlier.steps + self._steps)
        seconds, spread = estimate
        if abs(earlier.seconds - seconds) <= min(spread, SAME_HARDWARE * seconds):
            seconds += weight * (earlier.seconds - seconds)
        spread += weight * (min(1, earlier.spread / earlier.seconds) * seconds - spread)
        return Estimate(seconds, spread)


def _extrapolate(blocks: list[float], ahead: float) -> float:
    """The mean pace over a future that is `ahead` times as long as the blocks together."""
    if len(blocks) < BLOCKS:
        return _level(blocks)
    mean = fmean(blocks)
    deviations = [block - mean for block in blocks]
    by_shift, shift_at = _fit_shift(deviations)
    by_drift, slope = _fit_drift(deviations)
    if max(by_shift, by_drift) <= CONVINCING * sum(value * value for value in deviations):
        return _level(blocks)
    if by_shift >= by_drift:
        return _level(blocks[shift_at:])
    # Speed-ups level off, so promise no pace that has not been seen.
    return max(min(blocks), mean + slope * BLOCKS * (1 + ahead) / 2)


def _level(blocks: list[float]) -> float:
    """The mean, with the fastest and the slowest block replaced by their runners-up.

    One stall does not count, while a spike that comes again does.
    """
    inner = sorted(blocks)[1:-1] or [min(blocks)]
    return fmean([inner[0], *inner, inner[-1]])


def _fit_shift(deviations: list[float]) -> tuple[float, int]:
    """The sum of squares that the best jump between two levels explains, and where it is."""
    count = len(deviations)
    return max(
        (total * total * count / (at * (count - at)), at)
        for at, total in enumerate(accumulate(deviations[:-LASTING_BLOCKS]), 1)
    )


def _fit_drift(deviations: list[float]) -> tuple[float, float]:
    """The sum of squares that the best straight line explains, and its slope."""
    count = len(deviations)
    covariation = sum(index * value for index, value in enumerate(deviations))
    slope = covariation * 12 / (count**3 - count)
    return slope * covariation, slope
