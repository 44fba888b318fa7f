"""What a rank has seen of a divergence, in a form that ranks can add up."""

from collections.abc import Sequence
from typing import NamedTuple

from trainmon.core.saves import Health
from trainmon.guard.rule import OVERFLOWS

_NEVER = 2**62


class Signs(NamedTuple):
    since_step: int | None = None  # the onset, also while it is only suspected
    overflows: int = 0  # values in a row that were not finite, counted up to OVERFLOWS
    has_blown_up: bool = False
    has_bad_weights: bool = False

    @property
    def has_diverged(self) -> bool:
        return self.overflows >= OVERFLOWS or self.has_blown_up or self.has_bad_weights

    @property
    def health(self) -> Health:
        if self.has_bad_weights or self.overflows > 1:
            return "broken"
        return "unsure" if self.overflows else "sound"

    def as_numbers(self) -> list[int]:
        """In each place, the greater number is the worse."""
        return [-(_NEVER if self.since_step is None else self.since_step), *self[1:]]

    @classmethod
    def from_numbers(cls, numbers: Sequence[int]) -> "Signs":
        since, overflows, *flags = numbers
        return cls(None if since == -_NEVER else -since, overflows, *map(bool, flags))

    def with_those_of(self, other: "Signs") -> "Signs":
        return self.from_numbers(list(map(max, self.as_numbers(), other.as_numbers())))
