"""A loop that a framework owns, and tells of through hooks.

For each epoch the framework's callback calls `begin_pass`; then `begin_fetch`, `end_fetch`, the
recorder's `step` and `act` in turn; then `end_pass` and `end_epoch`. It leaves once `is_over`.
"""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from signal import Signals
from typing import Any, TypeVar

from trainmon.core.actions import NOTHING_DUE, Due
from trainmon.core.control import Boundary
from trainmon.core.intents import of_kind
from trainmon.core.intervals import Every
from trainmon.core.state import Extras, read_state
from trainmon.core.status import Checkpoint
from trainmon.loop import resume
from trainmon.loop.dispatcher import Dispatcher
from trainmon.loop.evaluator import CutShort
from trainmon.loop.plain import PlainLoop
from trainmon.loop.run import Run
from trainmon.runtime.isolation import random_state_kept

T = TypeVar("T")

_OWN_EVALUATION = frozenset({"evaluate:delegated"})
_COMPLETED = frozenset({"stop:completed"})


class FrameworkSession(PlainLoop):
    scripted_evaluations = _OWN_EVALUATION

    def __init__(self, run: Run, dispatcher: Dispatcher) -> None:
        super().__init__(run, dispatcher)
        self.warn = run.warn
        self._limits: tuple[int | None, int | None] = None, None  # the framework's steps and epochs
        self._steps_are_the_goal = False
        self._first_batch = 0
        self._is_skipping = False
        self.has_to_act = False  # the last step has left the fast path, and `act` is yet to come
        self._was_cut = False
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

    def resume_at(self, step: int, epoch: int, stored: Mapping[str, Any] | None) -> None:
        """The framework's place holds, even where its checkpoint has our state stale, or none."""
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
        if epoch != place.epoch:
            run.position.follow(epoch, 0, None)

    def recall(self, scalars: Mapping[str, Any]) -> None:
        """Those of the checkpoint, for the status. The history has them at their own steps."""
        for name, value in scalars.items():
            self._run.scalars.recall(name, value)

    # Training.

    def begin_pass(
        self,
        loader: object,
        declared: int | None,
        *,
        epoch: int,
        batches: int,
        accumulation: int | None,
    ) -> None:
        """`batches` of this epoch were done before a resume."""
        self._pass = self._passes.begin(loader, declared)
        self._pass.shows_length, self._first_batch = not batches, batches
        with self._run.lock:
            self._run.position.follow(epoch, batches, accumulation)

    def catch_up(self, *, may_complete: bool = True) -> None:
        """Runs an evaluation that the checkpoint owes, and ends a run whose plan is met."""
        if may_complete:
            self._passes.catch_up()
        elif self.owes_evaluation:
            self._dispatcher.cross("between")

    def skip_done_batches(self) -> None:
        """The first fetch will read past the batches that were done, which is start-up."""
        self._is_skipping, self._pass.shows_length = bool(self._first_batch), True

    def begin_fetch(self) -> None:
        if self._is_skipping:
            self._run.switch("startup")
        else:
            self._passes.begin_fetch()

    def end_fetch(self, batches: int, *, is_last: bool = False) -> None:
        run = self._run
        if self._is_skipping:
            self._is_skipping = False
            run.switch(None)
            run.schedule.restart(run.clock())
        self._passes.end_fetch(batches)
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

    def after_step(self, now: float) -> Due:
        """The framework has more to do for this step, and may write a checkpoint before `act`."""
        self.has_to_act = True
        with self._run.controlling() as control:
            control.hear(of_kind(self._run.schedule.at_step(self.step), "evaluate"))
        return NOTHING_DUE

    def expect_evaluation(self) -> None:
        """The framework has one due at this step. Until it has run, every checkpoint owes it."""
        self.has_to_act = True
        with self._run.controlling() as control:
            control.hear(_OWN_EVALUATION)

    def act(self, *, postpone: bool) -> None:
        """Does what is due at the last step, or leaves it to a step or an epoch's end that is next.

        Nothing is postponed once an evaluation was cut short, since the run has to save and go.
        """
        if self.has_to_act:
            self.has_to_act = False
            boundary: Boundary = "substep" if postpone and not self._was_cut else "step"
            is_sooner = self.step == self._run.position.total_steps != self._limits[0]
            intents = _COMPLETED if is_sooner else frozenset()
            self._passes.after_step(boundary, intents, self._run.clock())

    def end_pass(self, *, broke_off: bool) -> None:
        """`broke_off` is true where the framework may have left batches unread."""
        position = self._run.position
        self.end_fetch(0)
        self._passes.leave()
        is_empty = position.batches == self._first_batch
        self._pass.shows_length &= not is_empty
        if is_empty or not broke_off or position.batches == position.epoch_batches:
            self._passes.end(self._pass)
            position.reopen_body()  # the framework's hooks for the epoch's end are yet to come

    def end_epoch(self, boundary: Boundary, *, last: bool) -> None:
        """`last` is true where the framework ends training here, for a reason of its own."""
        if self.is_over:
            return
        position = self._run.position
        is_short = self._steps_are_the_goal and not position.plan_met
        if is_short and not last and position.epoch + 1 == self._limits[1]:
            self._passes.run_out()
        elif position.is_drained or not (last or position.plan_met):
            self._passes.end_epoch(boundary, _COMPLETED if last else frozenset())
        else:
            self.complete()

    def complete(self) -> None:
        """The framework has left its loop. The last save can't wait for the end of the run."""
        if not self.is_over:
            self._dispatcher.cross("between", _COMPLETED)

    def pausing(self) -> AbstractContextManager[object]:
        """For work of the framework's that is no step, evaluation or checkpoint."""
        return self._run.pausing("other")

    # Every rank calls these at the same point, and waits there for the others.

    def share(self, data: T) -> T:
        """Rank 0's JSON-able data."""
        return self._run.peers.share(data)

    def on_any_rank(self, purpose: str, is_so: bool) -> bool:
        return self._run.peers.on_any_rank(purpose, is_so)

    # Evaluating.

    @contextmanager
    def evaluating(
        self, *, may_cut: bool, loaders: Iterable[object] = ()
    ) -> Iterator[dict[str, float]]:
        """Goes around every evaluation, whoever began it. Put the scores into what it yields."""
        evaluator = self._dispatcher.evaluator
        with evaluator.evaluating(_OWN_EVALUATION, may_cut=may_cut):
            assert evaluator.current
            for loader in loaders:  # their generators may be those of the training data too
                evaluator.current.undo.enter_context(random_state_kept(loader))
            evaluator.current.scores = scores = dict[str, float]()
            try:
                self.mark_evaluation_batch()  # so that a run in a hurry does not even begin
                yield scores
            except CutShort:
                self._was_cut = True
                self.has_to_act |= self._run.position.is_between_steps
                raise

    def mark_evaluation_batch(self) -> None:
        """Raises CutShort where the run has to save and go."""
        evaluator = self._dispatcher.evaluator
        if evaluator.current and evaluator.current.quorum:
            if not self._evaluation or self._evaluation[0] is not evaluator.current:
                self._evaluation = evaluator.current, evaluator.batches(itertools.count())
            next(self._evaluation[1])
        self._run.timeline.marked = self._run.clock()

    # What the framework has to know.

    @property
    def run_id(self) -> str:
        return self._run.id

    @property
    def step(self) -> int:
        return self._run.position.step

    @property
    def is_between_steps(self) -> bool:
        return self._run.position.is_between_steps

    @property
    def owes_evaluation(self) -> bool:
        return not self._run.steps_here and bool(self._run.control.owed().evaluations)

    @property
    def is_evaluating(self) -> bool:
        return self._dispatcher.evaluator.current is not None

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
