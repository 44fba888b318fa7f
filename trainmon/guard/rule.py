"""Tells whether a scalar has diverged, and since when. docs/divergence.md gives the rule in words.

It compares the scalar only with its own past, so neither a scale nor an offset changes the verdict.
Nor does the way in which the values are cut into batches.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from statistics import median_high

from trainmon.guard.baseline import SAMPLE, Baseline, stretch_length

OVERFLOWS = 5  # values in a row that are not finite
PATIENCE = 16
WARM_UP = 120
TIMES_AS_LONG = 1.5
LONGEST_PRELUDE = 100  # of high values that count as the start of a blow-up


@dataclass
class Excursion:
    """It lasts from a high value until as many usual ones have followed as high ones."""

    since_step: int
    length: int = 0
    lead: int = 0
    height: float = -math.inf  # the highest median of PATIENCE values
    is_blow_up: bool = False


@dataclass
class Rule:
    baseline: Baseline = field(default_factory=Baseline)
    age: int = 0  # in finite values
    recent: list[float] = field(default_factory=list)  # the last of them
    stretch_began: int = 0
    excursion: Excursion | None = None
    overflows: int = 0
    overflowed_at: int = 0  # the step of the first

    @property
    def has_blown_up(self) -> bool:
        return self.excursion is not None and self.excursion.is_blow_up

    @property
    def has_diverged(self) -> bool:
        return self.overflows >= OVERFLOWS or self.has_blown_up

    @property
    def since_step(self) -> int | None:
        """The onset of a divergence, or of what may yet prove to be one."""
        excursion = self.excursion
        if excursion and self.overflows:
            has_led_here = excursion.is_blow_up or self.recent[-1] > self.baseline.limit
            return excursion.since_step if has_led_here else self.overflowed_at
        return excursion.since_step if excursion else self.overflowed_at if self.overflows else None

    def follow(self, steps: Sequence[int], values: list[float]) -> Iterator[None]:
        """Takes in the values, and pauses wherever `has_diverged` changes."""
        start = 0
        while start < len(values):
            length = stretch_length(self.stretch_began)
            part = values[start : start + self.stretch_began + length - self.age]
            is_usual = math.isfinite(sum(part)) and max(part) <= self.baseline.usual
            if is_usual and self.since_step is None:
                self._note(part)
            else:
                yield from self._follow_closely(steps[start : start + len(part)], part)
            start += len(part)
            if self.age == self.stretch_began + length:
                self.stretch_began = self.age
                if not self.has_blown_up:
                    self.baseline.learn(length, self.recent)

    def _follow_closely(self, steps: Sequence[int], values: list[float]) -> Iterator[None]:
        usual, noted = self.baseline.usual, 0
        for index, value in enumerate(values):
            if self.excursion or self.overflows or not -math.inf < value < usual:
                self._note(values[noted:index])
                had_diverged, noted = self.has_diverged, index + 1
                self._add_one(steps[index], value)
                if self.has_diverged != had_diverged:
                    yield
        self._note(values[noted:])

    def _note(self, finite: list[float]) -> None:
        self.age += len(finite)
        self.recent = (self.recent + finite[-SAMPLE:])[-SAMPLE:]

    def _add_one(self, step: int, value: float) -> None:
        if math.isfinite(value):
            self.overflows = 0
            self._note([value])
            self._track(step, is_high=value > self.baseline.usual)
        elif self.age:
            self.overflowed_at = self.overflowed_at if self.overflows else step
            self.overflows += 1

    def _track(self, step: int, *, is_high: bool) -> None:
        if not (is_high or self.excursion):
            return
        self.excursion = excursion = self.excursion or Excursion(step)
        excursion.length += 1
        excursion.lead = min(excursion.lead + (1 if is_high else -1), PATIENCE // 2)
        baseline, height = self.baseline, median_high(self.recent[-PATIENCE:])
        excursion.height = max(excursion.height, height)
        is_mild = height <= baseline.limit and not excursion.is_blow_up
        if not excursion.lead or (is_mild and excursion.length >= LONGEST_PRELUDE):
            if excursion.height > baseline.limit:
                baseline.learn_stay(excursion.length, excursion.height)
            self.excursion = None
        elif is_high and height > baseline.limit and not excursion.is_blow_up:
            patience = max(PATIENCE, TIMES_AS_LONG * baseline.longest_stay_near(height))
            excursion.is_blow_up = excursion.length >= patience and self.age >= WARM_UP
