"""When each of save, evaluate and log is due, and by when the run has to be over."""

import math

from trainmon.core.deadline import Deadline
from trainmon.core.intents import Intents
from trainmon.core.intervals import Every

AUTO_FIRST_SECONDS = 300.0
AUTO_BOUNDS_SECONDS = (60.0, 7200.0)


class Cadence:
    """One action's intervals and its timer."""

    def __init__(self, every: Every) -> None:
        self.every = every
        self.of_framework = Every()  # its own steps and epochs: foreseen, but never fired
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

    def resolved(self) -> Every:
        """All that is to be expected, with "auto" turned into seconds."""
        return Every(
            self.seconds if self.seconds < math.inf else None,
            self.every.steps + self.of_framework.steps,
            self.every.epochs + self.of_framework.epochs,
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
    def __init__(self, save: Every, evaluate: Every, log: Every, mtbf_seconds: float) -> None:
        self.save, self.evaluate, self.log = cadences = [*map(Cadence, (save, evaluate, log))]
        self.by_kind = dict(zip(("save", "evaluate", "log"), cadences, strict=True))
        self.by_setting = dict(
            zip(("save_every", "eval_every", "log_every"), cadences, strict=True)
        )
        self.deadline: Deadline | None = None
        self._mtbf_seconds = mtbf_seconds

    def at_step(self, step: int) -> Intents:
        due = (
            kind for kind, c in self.by_kind.items() if any(step % n == 0 for n in c.every.steps)
        )
        return {f"{kind}:steps" for kind in due}

    def after_epochs(self, epochs: int) -> Intents:
        due = (k for k, c in self.by_kind.items() if any(epochs % n == 0 for n in c.every.epochs))
        return {f"{kind}:epoch" for kind in due}

    def next_step(self, step: int) -> float:
        counts = (count for cadence in self.by_kind.values() for count in cadence.every.steps)
        return min(((step // count + 1) * count for count in counts), default=math.inf)

    def restart(self, now: float) -> None:
        for cadence in self.by_kind.values():
            cadence.restarted = now

    def tune_saves(self, save_seconds: float) -> None:
        """Young and Daly's interval, which balances time spent saving against work done twice."""
        shortest, longest = AUTO_BOUNDS_SECONDS
        best = math.sqrt(2 * save_seconds * self._mtbf_seconds)
        self.save.auto_seconds = min(longest, max(shortest, best))
