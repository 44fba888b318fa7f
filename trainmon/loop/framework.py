"""A loop that a framework owns, and tells of through hooks.

For each epoch the framework's callback calls `begin_pass`, then `begin_fetch`, `end_fetch` and the
recorder's `step` in turn, then `end_pass` and `end_epoch`. The framework leaves once `is_over`.
"""

import itertools
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import replace
from signal import Signals
from typing import Any

from trainmon.core.actions import Due
from trainmon.core.control import Boundary
from trainmon.core.intents import FRAMEWORKS, Intent
from trainmon.core.intervals import Every
from trainmon.core.state import Extras, read_state
from trainmon.core.status import Checkpoint
from trainmon.loop import resume
from trainmon.loop.dispatcher import Dispatcher
from trainmon.loop.plain import PlainLoop
from trainmon.loop.run import Run


class FrameworkSession(PlainLoop):
    scripted_evaluations = FRAMEWORKS

    def __init__(self, run: Run, dispatcher: Dispatcher) -> None:
        super().__init__(run, dispatcher)
        self.warn = run.warn
        self._limits: tuple[int | None, int | None] = None, None  # the framework's steps and epochs
        self._steps_are_the_goal = False
        self._next_step: tuple[Boundary, set[Intent]] = "step", set()
        self._first_batch = 0
        self._is_skipping = False
        self._default_log_every = run.schedule.log.every
        self._evaluation: tuple[object, Iterator[int]] | None = None

    # Before the first pass.

    def start(self, *, weights_are_loaded: bool) -> None:
        """The framework says itself when it is done."""

    def plan(self, steps: int | None, epochs: int | None, *, steps_are_the_goal: bool) -> None:
        """The framework's limits. Where steps are the goal, running out of epochs falls short."""
        position = self._run.position
        self._limits, self._steps_are_the_goal = (steps, epochs), steps_are_the_goal
        position.total_steps = min(filter(None, (steps, position.total_steps)), default=None)
        position.total_epochs = min(filter(None, (epochs, position.total_epochs)), default=None)

    def expect(self, *, saves: Every, evaluations: Every) -> None:
        """The framework's own schedule, for the ETA."""
        schedule = self._run.schedule
        schedule.save.of_framework, schedule.evaluate.of_framework = saves, evaluations

    def evaluate_every(self, seconds: float) -> None:
        """Takes over a timer of the framework's."""
        cadence = self._run.schedule.evaluate
        cadence.every = replace(cadence.every, seconds=min(seconds, cadence.seconds))

    def refuse_evaluations(self, reason: str) -> None:
        self._run.control.refuse_evaluations(f"nothing to evaluate: {reason}")

    def resume_at(self, step: int, stored: Mapping[str, Any] | None) -> None:
        """The framework's step holds, even where its checkpoint has our state stale, or none."""
        run = self._run
        if not step:
            return
        state = read_state(stored) if stored else resume.dump(run, self._dispatcher)
        is_fresh = state.place.step == step
        place = state.place.model_copy(
            update={} if is_fresh else {"step": step, "anchor_step": step}
        )
        # The framework may resume in the next epoch, so nothing can wait for this one's end.
        extras = state.extras.model_copy(update={"pass_is_over": False}) if is_fresh else Extras()
        state = state.model_copy(update={"place": place, "extras": extras})
        resume.load(run, self._dispatcher, state, None if is_fresh else Checkpoint(step))

    # Training.

    def begin_pass(
        self, declared: int | None, *, epoch: int, batches: int, accumulation: int | None
    ) -> None:
        """`batches` of this epoch were done before a resume."""
        self._pass = self._passes.begin(declared)
        self._pass.shows_length, self._first_batch = not batches, batches
        with self._run.lock:
            self._run.position.follow(epoch, batches, accumulation)

    def catch_up(self) -> None:
        """Runs an evaluation that the checkpoint owes, and ends a run that is complete."""
        self._passes.catch_up()

    def skip_done_batches(self) -> None:
        """The first fetch will read past the batches that were done, which is start-up."""
        self._is_skipping, self._pass.shows_length = bool(self._first_batch), True

    def begin_fetch(self) -> None:
        if self._is_skipping:
            self._run.switch("startup")
        else:
            self._run.timeline.fetch_began = self._run.clock()

    def end_fetch(self, batches: int, *, is_last: bool = False) -> None:
        run, timeline = self._run, self._run.timeline
        if self._is_skipping:
            self._is_skipping = False
            run.switch(None)
            run.schedule.restart(run.clock())
        elif timeline.fetch_began is not None:
            timeline.data_seconds += run.clock() - timeline.fetch_began
            timeline.fetch_began = None
        run.position.batches += batches
        if is_last:
            run.position.stage, run.alarm.rung = "last_batch", True

    def fewest_batches_left(self, left: int) -> int:
        """For streams that may be uneven, so that a pass ends on all ranks where it ends on one.

        A rank can only tell 0, 1 (the batch that it has fetched is the last) or 2 (there is more).
        """
        peers = self._run.peers
        most, lowest = peers.maximum("fetch a batch", [left, -(left * peers.size + peers.rank)])
        fewest, rank = divmod(-lowest, peers.size)
        if fewest < most:
            self._pass.short_rank = rank
        return fewest

    def prepare_step(self, framework_step: int, evaluation: Intent | None) -> None:
        """Before the recorder's `step`. Actions wait until that has caught up with the framework.

        `evaluation` is one that the framework has due at this step.
        """
        step, total_steps = self.step + 1, self._run.position.total_steps
        intents = {evaluation} if evaluation else set()
        if step == total_steps != self._limits[0]:
            intents.add("stop:completed")
        if intents or step < framework_step or self._next_step[0] == "substep":
            self._run.alarm.ring()
        self._next_step = "substep" if step < framework_step else "step", intents

    def after_step(self, now: float) -> Due:
        return self._passes.after_step(*self._next_step, now)

    def end_pass(self, *, broke_off: bool) -> None:
        """`broke_off` is true where the framework may have left batches unread."""
        position = self._run.position
        self.end_fetch(0)
        self._passes.leave()
        is_empty = position.batches == self._first_batch
        self._pass.shows_length &= not is_empty
        if is_empty or not broke_off or position.batches == position.epoch_batches:
            self._passes.end(self._pass)

    def end_epoch(self, *, evaluate: bool = False, last: bool = False) -> None:
        """`last` is true where the framework ends training here, for a reason of its own."""
        if self.is_over:
            return
        position, intents = self._run.position, {"evaluate:framework"} if evaluate else set()
        is_short = self._steps_are_the_goal and not position.plan_met
        if is_short and not last and position.epoch + 1 == self._limits[1]:
            self._passes.run_out(intents=intents)
        elif position.is_drained or not (last or position.plan_met):
            self._passes.end_epoch(intents=intents | ({"stop:completed"} if last else set()))
        else:
            self._dispatcher.cross("between", intents | {"stop:completed"})

    def complete(self) -> None:
        """The framework has left its loop. The last save can't wait for the end of the run."""
        if not self.is_over:
            self._dispatcher.cross("between", {"stop:completed"})

    def pausing(self) -> AbstractContextManager[object]:
        """For work of the framework's that is no step, evaluation or checkpoint."""
        return self._run.pausing("other")

    # Evaluating.

    def evaluating(self, *, may_cut: bool) -> AbstractContextManager[None]:
        """Goes around an evaluation that the framework may have begun by itself."""
        return self._dispatcher.evaluator.evaluating({"evaluate:framework"}, may_cut=may_cut)

    def mark_evaluation_batch(self) -> None:
        """Raises CutShort where the run has to save and go."""
        evaluator = self._dispatcher.evaluator
        if evaluator.current and evaluator.current.quorum:
            if not self._evaluation or self._evaluation[0] is not evaluator.current:
                self._evaluation = evaluator.current, evaluator.batches(itertools.count())
            next(self._evaluation[1])
        self._run.timeline.marked = self._run.clock()

    def stop_after_cut(self) -> None:
        """Amid accumulation, the next step will do it."""
        if self._run.position.is_between_steps:
            self._dispatcher.cross("between")

    # What the framework has to know.

    @property
    def step(self) -> int:
        return self._run.position.step

    @property
    def owes_evaluation(self) -> bool:
        return not self._run.steps_here and bool(self._run.control.owed().evaluations)

    @property
    def is_evaluated(self) -> bool:
        """Whether these very weights have had their planned evaluation."""
        return self._run.control.is_evaluated and self._run.position.is_between_steps

    @property
    def is_over(self) -> bool:
        return self._run.control.stop_reason is not None

    @property
    def is_unfinished(self) -> bool:
        """Whether the run has stopped with work left, so that its last checkpoint matters."""
        return self._run.control.stop_reason not in (None, "completed")

    @property
    def log_is_due(self) -> bool:
        """Only by an interval that the user chose: the default one is for trainmon's own line."""
        run = self._run
        is_default = run.schedule.log.every is self._default_log_every
        is_chosen = not is_default or "log_every" in run.settings.model_fields_set
        return is_chosen and run.control.due.log

    @property
    def signals(self) -> frozenset[Signals]:
        return self._run.settings.signals if self._run.signals.active else frozenset()
