"""When to stop, so that the last save ends before the time does."""

from dataclasses import dataclass

from trainmon.core.saves import Saves

SLACK_SHARE = 0.01
UNMEASURED_SAVE_SHARE = 0.1
UNMEASURED_SAVE_MAX_SECONDS = 600.0


@dataclass(frozen=True, order=True)
class Deadline:
    at: float
    limit_seconds: float

    def last_save_at(self, saves: Saves, margin_seconds: float | None) -> float:
        """The latest moment at which the last save may begin."""
        save = saves.longest_seconds
        if margin_seconds is None:
            margin_seconds = SLACK_SHARE * self.limit_seconds + (
                min(UNMEASURED_SAVE_SHARE * self.limit_seconds, UNMEASURED_SAVE_MAX_SECONDS)
                if save is None
                else save  # so it may take twice as long as the longest of late
            )
        queued = 1 if saves.in_flight_since is None else 2
        return self.at - margin_seconds - queued * (save or 0.0)
