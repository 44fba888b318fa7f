"""When each of save, evaluate and log is due."""

import math

from trainmon.core.intervals import Every
from trainmon.core.wishes import Wish

AUTO_FIRST_SECONDS = 300.0
AUTO_BOUNDS_SECONDS = (60.0, 7200.0)


class Cadence:
    """One action's intervals and its timer."""

    def __init__(self, every: Every) -> None:
        self.every = every
        self.of_host = Every()  # a framework's own steps and epochs: foreseen, but never fired
        self.auto_seconds = AUTO_FIRST_SECONDS
        self.restarted = 0.0  # whenever the action ends, whatever caused it

    @property
    def seconds(self) -> float:
        """The timer's interval: infinite where there is none."""
        return min(
            self.every.seconds or math.inf, self.auto_seconds if self.every.auto else math.inf
        )

    @property
    def due_at(self) -> float:
        return self.restarted + self.seconds

    def due_at_step(self, step: int) -> bool:
        return any(step % count == 0 for count in self.every.steps)

    def due_after_epochs(self, epochs: int) -> bool:
        return any(epochs % count == 0 for count in self.every.epochs)

    def next_step(self, step: int) -> float:
        return min(((step // count + 1) * count for count in self.every.steps), default=math.inf)

    def resolved(self) -> Every:
        """All that is to be expected, with "auto" turned into seconds."""
        return Every(
            self.seconds if self.seconds < math.inf else None,
            self.every.steps + self.of_host.steps,
            self.every.epochs + self.of_host.epochs,
        )

    def due_in(self, now: float) -> float | None:
        return max(0.0, self.due_at - now) if self.seconds < math.inf else None

    def expected_seconds(
        self, step_seconds: float | None, epoch_steps: float | None
    ) -> float | None:
        """The time from one action to the next, at this pace."""
        seconds, every = self.seconds, self.resolved()
        if step_seconds:
            steps = [*every.steps, *(n * epoch_steps for n in every.epochs if epoch_steps)]
            # An action waits for the end of a step, however short its interval.
            seconds = max(step_seconds, min([seconds, *(n * step_seconds for n in steps)]))
        return seconds if seconds < math.inf else None


class Schedule:
    def __init__(self, save_every: Every, eval_every: Every, log_every: Every) -> None:
        self.save, self.evaluate, self.log = map(Cadence, (save_every, eval_every, log_every))
        self.by_setting = {
            "save_every": self.save,
            "eval_every": self.evaluate,
            "log_every": self.log,
        }

    def by_wish(self, save: Wish) -> dict[Wish, Cadence]:
        return {"log": self.log, "evaluate": self.evaluate, save: self.save}

    def restart(self, now: float) -> None:
        for cadence in self.by_setting.values():
            cadence.restarted = now


def least_loss_interval(save_seconds: float, seconds_between_failures: float) -> float:
    """Young and Daly's interval, which balances time spent saving against work done twice."""
    shortest, longest = AUTO_BOUNDS_SECONDS
    return min(longest, max(shortest, math.sqrt(2 * save_seconds * seconds_between_failures)))
