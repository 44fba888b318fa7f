"""A predicted duration with its uncertainty."""

from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple


class Guess(NamedTuple):
    seconds: float
    spread: float

    @classmethod
    def around(cls, seconds: float, seen: Sequence[float]) -> "Guess":
        """The spread is the mean distance to what was seen, at most the duration itself."""
        return cls(seconds, min(seconds, fmean([abs(value - seconds) for value in seen])))
