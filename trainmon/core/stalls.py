"""How long a phase may go without progress before it counts as a hang."""

from dataclasses import dataclass

from trainmon.core.status import Phase

TIMES_THE_LONGEST = 5
UNFAMILIAR_FACTOR = 6


@dataclass(frozen=True)
class Stall:
    phase: Phase
    since: float


def patience_seconds(phase: Phase, longest_seconds: float | None, floor_seconds: float) -> float:
    # "other" is any code of the user's, so one quick spell says nothing about the next.
    if longest_seconds is None or phase in ("startup", "other"):
        floor_seconds *= UNFAMILIAR_FACTOR
    return max(floor_seconds, TIMES_THE_LONGEST * (longest_seconds or 0.0))
