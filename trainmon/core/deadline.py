"""When to stop, so that the last save ends before the time does."""

from dataclasses import dataclass

from trainmon.core.agreement import MAX_LAG_SECONDS, MAX_LAG_STEPS
from trainmon.core.saves import Saves
from trainmon.core.steps import Steps

SLACK_SHARE = 0.01
UNMEASURED_SAVE_SHARE = 0.1
UNMEASURED_SAVE_MAX_SECONDS = 600.0


@dataclass(frozen=True)
class Deadline:
    at: float
    limit_seconds: float
    margin_seconds: float | None = None  # the user's own

    def last_save_at(self, saves: Saves) -> float:
        """The latest moment at which the last save may begin."""
        save, margin_seconds = saves.longest_seconds, self.margin_seconds
        if margin_seconds is None:
            margin_seconds = SLACK_SHARE * self.limit_seconds + (
                min(UNMEASURED_SAVE_SHARE * self.limit_seconds, UNMEASURED_SAVE_MAX_SECONDS)
                if save is None
                else save  # so it may take twice as long as the longest of late
            )
        queued = 1 if saves.in_flight_since is None else 2
        return self.at - margin_seconds - queued * (save or 0.0)

    def last_step_at(self, saves: Saves, steps: Steps, ranks: int) -> float:
        """From this moment, another step would leave no room for the last save."""
        seconds = steps.recent_longest_seconds
        if seconds is None:
            seconds = steps.seconds  # of the first step
        if ranks > 1:
            seconds += MAX_LAG_STEPS * seconds + MAX_LAG_SECONDS
        return self.last_save_at(saves) - seconds
