"""Why a rank would act: its intervals, its requests, a signal or the deadline."""

import math

from trainmon.core import agreement
from trainmon.core.intervals import format_duration
from trainmon.core.wishes import PROMPT, URGENT, WISHES, Wish, Wishes
from trainmon.loop.run import Run
from trainmon.loop.saver import Saver
from trainmon.runtime.grace import grace_in_force

# With nothing due, a step still does the housekeeping this often; sooner where there are tensors
# to read, or a deadline that depends on the pace.
TICK_SECONDS = 30.0
QUICK_TICK_SECONDS = 0.5
TICK_STEPS = 1024


class Triggers:
    """`by_step` and `by_epoch` are the same on every rank. `wishes` have to be agreed."""

    def __init__(self, run: Run, saver: Saver) -> None:
        self._run, self._saver = run, saver
        self.completes_plan = True  # a framework says itself when it is done
        self._timed: Wishes = frozenset()
        self._answered: Wishes = frozenset()

    def by_step(self) -> set[Wish]:
        position, schedule = self._run.position, self._run.schedule
        cadences = schedule.by_wish("save:steps").items()
        wishes = {wish for wish, cadence in cadences if cadence.due_at_step(position.step)}
        if position.plan_met and self.completes_plan and not self._run.stop_reason:
            wishes.add("stop:completed")
            if position.batches == position.epoch_batches:  # no end of the pass will follow
                wishes |= self.by_epoch(position.epoch + 1)
        return wishes

    def by_epoch(self, epochs: int) -> set[Wish]:
        cadences = self._run.schedule.by_wish("save:epoch").items()
        return {wish for wish, cadence in cadences if cadence.due_after_epochs(epochs)}

    def wishes(self) -> Wishes:
        """Safe from any thread."""
        run = self._run
        asked = {"evaluate" if x == "evaluate:request" else x for x in run.requests.intents()}
        wishes = {*self._timed, *(wish for wish in WISHES if wish in asked)}
        if run.signals.received:
            wishes.add("stop:signal")
        if self._saver.busy:
            wishes -= {"save:request", "save:time", "save:retry"}
        return wishes - self._answered

    def read_timers(self, now: float) -> None:
        self._timed = {wish for wish, at in self._timers().items() if now >= at}

    def answer(self, wishes: Wishes) -> None:
        """A signal stays received, but stops the run only once."""
        self._answered = self._answered | (wishes & URGENT)

    def set_alarm(self, now: float) -> None:
        run, step = self._run, self._run.position.step
        tick = QUICK_TICK_SECONDS if run.scalars.sees_tensors or run.deadline else TICK_SECONDS
        run.alarm.time = min(now + tick, *self._timers().values())
        steps = [cadence.next_step(step) for cadence in run.schedule.by_setting.values()]
        run.alarm.step = min(step + TICK_STEPS, run.position.total_steps or math.inf, *steps)

    def urgent(self) -> Wishes:
        wishes: set[Wish] = {"stop:signal"} if self._run.signals.received else set()
        if self._run.clock() >= self._last_step_at():
            wishes.add("stop:time_limit")
        return wishes | (self._run.ranks.upcoming() & URGENT)

    def urgent_anywhere(self, seconds_needed: float) -> tuple[Wishes, bool]:
        """Meets the other ranks. Also tells whether the deadline denies one of them that long."""
        wishes, lacks_time = self._meet(seconds_needed)
        return wishes & URGENT, lacks_time

    def prompt_anywhere(self) -> Wishes:
        """Meets the other ranks. Has their requests to save or stop too, as by early stopping."""
        return self._meet(0.0)[0]

    def warn_if_grace_is_short(self) -> None:
        run = self._run
        grace, remedy = grace_in_force(run.settings.grace_period, run.job)
        step, save = run.steps.recent_longest_seconds or 0.0, run.saves.longest_seconds or 0.0
        if step + save > grace and run.signals.active and not run.stop_reason:
            measured = f" ({format_duration(save)})" if save else ""
            run.warn(
                f"a step ({format_duration(step)}) and a save{measured} do not fit in the "
                f"{format_duration(grace)} grace period between SIGTERM and SIGKILL, so a "
                f"preemption would lose the work since the last checkpoint. {remedy}",
                once="grace",
            )

    def _meet(self, seconds_needed: float) -> tuple[Wishes, bool]:
        run, order, mine = self._run, sorted(PROMPT), self.urgent() | self.wishes()
        lacking = run.clock() + seconds_needed > self._last_step_at()
        *flags, lacks = run.ranks.maximum("act", [*(wish in mine for wish in order), lacking])
        return {wish for wish, flag in zip(order, flags, strict=True) if flag}, bool(lacks)

    def _timers(self) -> dict[Wish, float]:
        run = self._run
        timers = {wish: c.due_at for wish, c in run.schedule.by_wish("save:time").items()}
        timers["save:retry"] = run.saves.retry_at
        timers["check_save"] = self._saver.check_at
        timers["stop:time_limit"] = self._last_step_at()
        return timers

    def _last_step_at(self) -> float:
        """From this moment, another step would leave no room for the last save."""
        run = self._run
        if (deadline := run.deadline) is None or run.stop_reason:
            return math.inf
        seconds = run.steps.recent_longest_seconds
        if seconds is None:
            seconds = run.steps.seconds  # of the first step
        if run.ranks.size > 1:
            seconds += agreement.MAX_LAG_STEPS * seconds + agreement.MAX_LAG_SECONDS
        return deadline.last_save_at(run.saves, run.settings.deadline_margin) - seconds
