"""The time that a run has left: the steps to come, plus the pauses to come.

docs/architecture.md explains the method. Judge any change to it with benchmarks/eta.py.
"""

import math
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, ValidationError

from trainmon.core.commands import first_problem
from trainmon.core.intervals import MAX_COUNT, MAX_SECONDS, Every
from trainmon.core.pace import EarlierPace, Pace
from trainmon.core.pauses import REMEMBERED, Pauses, Timer, count_by_timer, count_multiples

Kind = Literal["evaluate", "save", "other"]
KINDS: tuple[Kind, ...] = ("evaluate", "save", "other")

# Shorter "other" pauses, mostly logging, count as step time. They would hide the epoch's rhythm.
BRIEF_SECONDS = 1.0
# The interval leans late, by this many spreads to one: runs are held up more often than sped up.
LATE_SPREADS = 2
# The spread of a perfectly steady pace, as a share of it.
LEAST_SPREAD = 0.005
# The pace's spread grows as in a random walk, with the root of plan over progress, up to this.
MAX_WIDENING = 4
# Room at the interval's late end for scheduled pauses not yet measured, as a share of step time.
UNMEASURED: dict[Kind, float] = {"evaluate": 0.15, "save": 0.02, "other": 0.0}


_Steps = Annotated[int, Field(strict=True, ge=0, le=MAX_COUNT)]
_Seconds = Annotated[float, Field(strict=True, ge=0, le=MAX_SECONDS)]


class _StoredPace(BaseModel):
    steps: _Steps
    seconds: _Seconds
    spread: _Seconds


class _StoredPauses(BaseModel):
    seconds: _Seconds | None
    steps: list[_Steps] = Field(max_length=REMEMBERED)


class _StoredForecast(BaseModel, extra="forbid"):
    pace: _StoredPace = _StoredPace(steps=0, seconds=0, spread=0)
    evaluate: _StoredPauses = _StoredPauses(seconds=None, steps=[])
    save: _StoredPauses = evaluate
    other: _StoredPauses = evaluate


@dataclass(frozen=True)
class Eta:
    """The time left, with an 80% interval around it."""

    seconds: float
    low_seconds: float
    high_seconds: float


class Forecast:
    """Learns what steps and pauses cost, in constant memory, and adds up those to come."""

    def __init__(self) -> None:
        self._pace = Pace(EarlierPace())
        self._pauses = {kind: Pauses() for kind in KINDS}

    def add_steps(self, durations: list[float]) -> None:
        """Takes consecutive step times, with the pauses left out."""
        self._pace.add_steps(durations)

    def add_pause(self, kind: Kind, seconds: float, step: int) -> None:
        """Takes the time for which the loop was blocked at `step`, whatever the cause."""
        if kind == "other" and seconds < BRIEF_SECONDS:
            self._pace.add_overhead(seconds)
        else:
            self._pauses[kind].add(seconds, step)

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
        """The time left after the pauses at `step`, or None during warm-up."""
        rest = _Remainder(step, max(step, total_steps), steps_per_epoch)
        pace = self._pace.predict(rest.steps)
        if pace is None:
            return None
        if not rest.steps:
            return Eta(0.0, 0.0, 0.0)
        stepping = seconds = pace.seconds * rest.steps
        widening = min(math.sqrt(total_steps / max(1, step)), MAX_WIDENING)
        spread = (pace.spread * rest.steps + LEAST_SPREAD * stepping) * widening
        unmeasured = 0.0
        schedules: dict[Kind, tuple[Every, float | None]] = {
            "other": (Every(), None),
            "evaluate": (eval_every, eval_due_in),
            "save": (save_every, save_due_in),
        }
        for kind, (every, due_in) in schedules.items():
            # A timer also runs during the pauses counted so far.
            timer = _timer(every, due_in, seconds / rest.steps)
            count = self._count(kind, every, timer, rest)
            if cost := self._pauses[kind].cost():
                seconds += count * cost.seconds
                spread += count * cost.spread
            elif every and count:
                unmeasured += UNMEASURED[kind] * stepping
        # A loop that saves by itself may skip the last save.
        last_save = self._pauses["save"].cost()
        low = seconds - spread - (last_save.seconds if last_save else 0)
        return Eta(seconds, max(low, stepping / 2), seconds + LATE_SPREADS * spread + unmeasured)

    def state_dict(self) -> dict[str, Any]:
        state: dict[str, Any] = {"pace": self._pace.learned()._asdict()}
        for kind, pauses in self._pauses.items():
            cost = pauses.cost()
            state[kind] = {"seconds": cost.seconds if cost else None, "steps": list(pauses.steps)}
        return state

    def load_state_dict(self, state: object) -> None:
        """Starts a new warm-up. Raises ValueError, and changes nothing, if the state is damaged."""
        try:
            stored = _StoredForecast.model_validate(state)
        except ValidationError as error:
            raise ValueError(
                f"the ETA's state is damaged: {first_problem(error.errors())}"
            ) from None
        self._pace = Pace(EarlierPace(**dict(stored.pace)))
        for kind in KINDS:
            self._pauses[kind] = Pauses(getattr(stored, kind).steps, getattr(stored, kind).seconds)

    def _count(self, kind: Kind, every: Every, timer: Timer | None, rest: "_Remainder") -> int:
        """How many pauses of this kind are still to come."""
        # Every run ends with a save, so count the saves before the last step and add that one.
        final = kind == "save"
        until = rest.total_steps - final
        if every:
            periods = rest.periods(every)
            by_timer = count_by_timer(periods, timer, rest.step, until) if timer else 0
            return count_multiples(periods, rest.step, until) + by_timer + final
        pauses = self._pauses[kind]
        count = pauses.count_by_rhythm(rest.step, until)
        if count is None and kind != "save" and rest.ends_only_epoch(list(pauses.steps)):
            count = count_multiples(rest.periods(Every(epochs=(1,))), rest.step, until)
        return (count or 0) + final


@dataclass(frozen=True)
class _Remainder:
    """The part of the plan that lies ahead."""

    step: int
    total_steps: int
    steps_per_epoch: float | None

    @property
    def steps(self) -> int:
        return self.total_steps - self.step

    def periods(self, every: Every) -> list[float]:
        """The step and epoch intervals, in steps. Epochs of unknown length are left out."""
        epoch = self.steps_per_epoch
        return [*every.steps, *(count * epoch for count in every.epochs if epoch)]

    def ends_only_epoch(self, steps: list[int]) -> bool:
        """Whether these are one step, the last of the only epoch that has ended."""
        epoch = self.steps_per_epoch or 0
        return len(steps) == 1 and abs(steps[0] - epoch) < 1 and self.step <= 2 * epoch


def _timer(every: Every, due_in: float | None, seconds_per_step: float) -> Timer | None:
    """A timer fires at the first step that ends after its time is up."""
    if not every.seconds or not seconds_per_step:
        return None
    waits = every.seconds if due_in is None else due_in, every.seconds
    return Timer(*(max(1, math.ceil(wait / seconds_per_step - 1e-9)) for wait in waits))
