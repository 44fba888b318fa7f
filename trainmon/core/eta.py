"""The time that a run has left: the steps to come, plus the pauses to come."""

import statistics
from dataclasses import dataclass
from typing import Any, Literal

from trainmon.core.intervals import Every
from trainmon.core.pace import Pace

Kind = Literal["evaluate", "save", "other"]


@dataclass(frozen=True)
class Eta:
    """The time left, with an 80% interval around it."""

    seconds: float
    low_seconds: float
    high_seconds: float


class Forecast:
    def __init__(self) -> None:
        self._pace = Pace()
        self._pauses: dict[str, list[float]] = {"evaluate": [], "save": [], "other": []}

    def add_steps(self, durations: list[float]) -> None:
        """Takes consecutive step times, with the pauses left out."""
        self._pace.add(durations)

    def add_pause(self, kind: Kind, seconds: float, step: int) -> None:
        """Takes the time for which the loop was blocked at `step`, whatever the cause."""
        self._pauses[kind] = [*self._pauses[kind][-15:], seconds]

    def estimate(
        self,
        *,
        step: int,
        total_steps: int,
        steps_per_epoch: float | None,
        save_every: Every,
        eval_every: Every,
        save_due_in: float | None,
        eval_due_in: float | None,
    ) -> Eta | None:
        """The time left, or None until a step has been timed after warm-up."""
        if not self._pace.steps:
            return None
        paused = 0.0
        for kind, every in (("evaluate", eval_every), ("save", save_every)):
            if costs := self._pauses[kind]:
                count = sum(total_steps // n - step // n for n in every.steps)
                paused += count * statistics.mean(costs[1:] or costs)
        low, likeliest, high = (
            pace * max(0, total_steps - step) + paused for pace in self._pace.predict()
        )
        return Eta(likeliest, low, high)

    def state_dict(self) -> dict[str, Any]:
        return {kind: list(costs) for kind, costs in self._pauses.items()}

    def load_state_dict(self, state: object) -> None:
        if not isinstance(state, dict):
            raise ValueError("the forecast's state must be a dict")
        self._pauses = {kind: list(state.get(kind, [])) for kind in self._pauses}
