"""One rank's timers. Each rank has its own clock, so they count only once the ranks agree."""

import math

from trainmon.core.intents import Intent, Intents, Kind, of_kind
from trainmon.core.saves import Saves
from trainmon.core.schedule import Schedule
from trainmon.core.steps import Steps


class Timers:
    def __init__(self, schedule: Schedule, steps: Steps, saves: Saves) -> None:
        self._schedule, self._steps, self._saves = schedule, steps, saves
        self.world_size = 1
        self.heeds_deadline = True
        self.fired: Intents = frozenset()  # replaced whole, since other threads read it

    def expired(self, now: float) -> Intents:
        return frozenset(intent for intent, at in self.moments().items() if now >= at)

    def moments(self) -> dict[Intent, float]:
        saves = self._saves
        moments = {f"{kind}:time": c.due_at for kind, c in self._schedule.by_kind.items()}
        moments["save:retry"] = saves.retry_at
        if saves.under_way:  # both start afresh when it ends
            moments["save:time"] = moments["save:retry"] = math.inf
        return moments | {"settle": saves.settle_at, "stop:time_limit": self.last_step_at()}

    def last_step_at(self) -> float:
        if (deadline := self._schedule.deadline) is None or not self.heeds_deadline:
            return math.inf
        return deadline.last_step_at(self._saves, self._steps, self.world_size)

    def restart(self, kind: Kind, now: float) -> None:
        self._schedule.by_kind[kind].restarted = now
        self.fired = self.fired - of_kind(self.fired, kind)
