"""What is usual for a scalar, learned from the run itself in stretches that grow with its age."""

import itertools
import math
from dataclasses import dataclass, field
from statistics import median
from typing import NamedTuple

SPREADS = 5.0
SHARE_OF_GAIN = 0.4
SAMPLE = 50  # the values at a stretch's end that stand for it

_SHORTEST, _PARTS_OF_AGE, _RECENT, _STAYS_KEPT = 10, 20, 10, 20


class Stretch(NamedTuple):
    length: int
    level: float
    spread: float = 0.0  # from its 10th to its 90th percentile, or from the level before


@dataclass
class Baseline:
    """A value is high above `usual`, and far too high above `limit`."""

    stretches: list[Stretch] = field(default_factory=list)
    stays: list[Stretch] = field(default_factory=list)  # above the limit, and over by now
    level: float = 0.0
    margin: float = math.inf

    @property
    def usual(self) -> float:
        return self.level + self.margin / 4

    @property
    def limit(self) -> float:
        return self.level + self.margin

    def learn(self, length: int, values: list[float]) -> None:
        """Takes a stretch by the last of its values, unless that has blown up."""
        ordered = sorted(values[-length:])
        middle, tenth = ordered[len(ordered) // 2], len(ordered) // 10
        new = Stretch(length, middle, ordered[-1 - tenth] - ordered[tenth])
        # Where there was no noise at all, the first sign of some is no blow-up.
        if middle > self.level + (self.margin or SPREADS * new.spread):
            return
        drift = abs(middle - self.stretches[-1].level) if self.stretches else 0.0
        self.stretches.append(new._replace(spread=max(new.spread, drift)))
        recent = self.stretches[-_RECENT:]
        lowest, spread = min(s.level for s in recent), median(s.spread for s in recent)
        gain = self.stretches[0].level - lowest
        # A scalar that has never fallen may rise by design, so it is judged from where it stands.
        self.level = lowest if gain > 2 * spread else middle
        self.margin = max(SPREADS * (spread or new.spread), SHARE_OF_GAIN * gain)

    def learn_stay(self, length: int, height: float) -> None:
        self.stays = [*self.stays[1 - _STAYS_KEPT :], Stretch(length, height)]

    def longest_stay_near(self, height: float) -> int:
        """How long the scalar has ever stayed more than halfway up to there."""
        halfway = self.level / 2 + height / 2
        groups = itertools.groupby(self.stretches, lambda stretch: stretch.level > halfway)
        lengths = [sum(stretch.length for stretch in group) for above, group in groups if above]
        return max(lengths + [s.length for s in self.stays if s.level > halfway], default=0)


def stretch_length(age: int) -> int:
    return max(_SHORTEST, age // _PARTS_OF_AGE)
