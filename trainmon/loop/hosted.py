"""The passes of a loop that a framework owns, and tells of through hooks.

The framework is the host. For each epoch it calls `begin_pass`, then `begin_fetch`, `end_fetch`
and the recorder's `step` in turn, then `end_pass` and `end_epoch`. It leaves once `is_over`.
"""

import itertools
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import replace
from signal import Signals
from typing import Any

from trainmon.core.intervals import Every
from trainmon.core.state import read_state
from trainmon.core.status import Checkpoint
from trainmon.core.wishes import Wish
from trainmon.loop import resume
from trainmon.loop.conductor import Conductor
from trainmon.loop.passes import Passes
from trainmon.loop.run import Run
from trainmon.runtime.counting import random_state_kept


class CutShortError(Exception):
    """Unwinds the host's evaluation loop, which has no way to end early."""


class Hosted(Passes):
    _FOR_MORE_DATA = "allow more epochs, of a dataset that has its true length and starts afresh"

    def __init__(self, run: Run, conductor: Conductor) -> None:
        super().__init__(run, conductor)
        conductor.triggers.completes_plan = False
        self._inside_epochs = True
        self._host_steps: int | None = None
        self._host_epochs: int | None = None
        self._steps_are_the_goal = False
        self._is_resumed = self._knows_length = False
        self._fetched = 0
        self._default_log_every = run.schedule.log.every
        self._evaluation_batches: Iterator[int] | None = None
        self.host_evaluates = False  # it has an evaluation of its own due at this step

    # Before the first pass.

    def plan(self, steps: int | None, epochs: int | None, *, steps_are_the_goal: bool) -> None:
        """The host's limits. Where steps are the goal, running out of epochs falls short."""
        position = self._run.position
        self._host_steps, self._host_epochs = steps, epochs
        self._steps_are_the_goal = steps_are_the_goal
        position.total_steps = min(filter(None, (steps, position.total_steps)), default=None)
        position.total_epochs = min(filter(None, (epochs, position.total_epochs)), default=None)

    def expect(self, *, saves: Every, evaluations: Every) -> None:
        """The host's own schedule, for the ETA."""
        schedule = self._run.schedule
        schedule.save.of_host, schedule.evaluate.of_host = saves, evaluations

    def evaluate_every(self, seconds: float) -> None:
        """Takes over a timer of the host's."""
        cadence = self._run.schedule.evaluate
        cadence.every = replace(cadence.every, seconds=min(seconds, cadence.seconds))

    def refuse_evaluations(self, reason: str) -> None:
        self._conductor.evaluator.impossible = f"nothing to evaluate: {reason}"

    def warn(self, text: str) -> None:
        self._run.warn(text)

    def resume_at(
        self, step: int, state: Mapping[str, Any] | None, load: Callable[[dict[str, Any]], None]
    ) -> None:
        """The host's step holds, even where its checkpoint has a stale state of ours, or none."""
        run = self._run
        stored = read_state(state or resume.dump(run))
        if stored.place.step == step:
            load(stored.model_dump())
            return
        place = stored.place.model_copy(update={"step": step, "anchor_step": step})
        load(stored.model_copy(update={"place": place}).model_dump())
        run.saves.last = Checkpoint(step)

    # Training.

    def begin_pass(
        self, declared: int | None, *, epoch: int, batches: int, accumulation: int | None
    ) -> None:
        """`batches` of this epoch were done before a resume."""
        run = self._run
        self._is_resumed = self._begin(declared)
        self._fetched = self._to_skip = 0
        self._knows_length = not batches
        with run.lock:
            run.position.accumulation = accumulation
            run.position.follow(epoch, batches)
        self._may_train()

    def skip_done_batches(self) -> None:
        """The first fetch will read past the batches that were done, which is start-up."""
        self._to_skip, self._knows_length = self._run.position.batches, True

    def begin_fetch(self) -> None:
        if self._to_skip:
            self._run.switch("startup")
        else:
            self._run.timeline.fetch_began = self._run.clock()

    def end_fetch(self, batches: int) -> None:
        run, timeline = self._run, self._run.timeline
        if self._to_skip:
            self._to_skip = 0
            run.switch(None)
            run.schedule.restart(run.clock())
        elif timeline.fetch_began is not None:
            timeline.data_seconds += run.clock() - timeline.fetch_began
            timeline.fetch_began = None
        run.position.batches += batches
        self._fetched += batches

    def fewest_batches_left(self, left: int) -> int:
        """For streams that may be uneven, so that a pass ends on all ranks where it ends on one.

        A rank can only tell 0, 1 (the batch that it has fetched is the last) or 2 (there is more).
        """
        ranks = self._run.ranks
        most, lowest = ranks.maximum("fetch a batch", [left, -(left * ranks.size + ranks.rank)])
        fewest, rank = divmod(-lowest, ranks.size)
        if fewest < most:
            self._short_rank = rank
        return fewest

    def warn_of_unread_batches(self) -> None:
        run = self._run
        run.warn(
            f"the loader declares {run.position.declared_batches} batches but has more, which the "
            "framework leaves out. trainmon.count_batches() finds the true length beforehand",
            once="length",
        )

    @contextmanager
    def stepping(self, *, to: int, evaluate: bool = False) -> Iterator[None]:
        """Goes around the recorder's `step`. Actions wait until it has caught up `to` the host's.

        The host may hand over an evaluation of its own.
        """
        self._conductor.holds_back = self.step + 1 < to
        total_steps = self._run.position.total_steps
        is_last = total_steps not in (None, self._host_steps) and self.step + 1 == total_steps
        with self._wishing(evaluate=evaluate, stop=is_last):
            yield

    def end_pass(self, *, broke_off: bool) -> None:
        """`broke_off` is true where the host may have left batches unread."""
        position = self._run.position
        self.end_fetch(0)
        self._leave()
        if not self._fetched:
            self._end(0, None, is_resumed=self._is_resumed, learn=False)
        elif not broke_off or position.batches == position.epoch_batches:
            declared, learn = position.declared_batches, self._knows_length
            self._end(position.batches, declared, is_resumed=self._is_resumed, learn=learn)

    def end_epoch(self, *, evaluate: bool = False, last: bool = False) -> None:
        """`last` is true where the host ends training here, for a reason of its own."""
        if self.is_over:
            return
        position = self._run.position
        is_short = self._steps_are_the_goal and not position.plan_met
        with self._wishing(evaluate=evaluate, stop=last):
            if is_short and not last and position.epoch + 1 == self._host_epochs:
                self._run_out()
            elif position.pass_ended or not (last or position.plan_met):
                self._conductor.end_epoch()
            else:
                self._conductor.stop("stop:completed")

    def complete(self) -> None:
        """The host has left its loop, as after early stopping. The last save can't wait longer."""
        if not self.is_over:
            self._conductor.stop("stop:completed")

    # Evaluating.

    def evaluate(self, run_evaluation: Callable[[], object]) -> bool:
        """Returns whether it ran to its end. One that the host did not plan leaves no trace in
        the random state, or results would depend on when a timer fired."""
        evaluator = self._conductor.evaluator
        isolation = nullcontext() if self.host_evaluates else random_state_kept()
        with evaluator.evaluating(), isolation, suppress(CutShortError):
            self._evaluation_batches = evaluator.batches(itertools.count())
            try:
                run_evaluation()
            finally:
                self._evaluation_batches = None
            return True
        return False

    def mark_evaluation_batch(self) -> None:
        """Raises CutShortError inside `evaluate`, where the run has to save and go."""
        if self._evaluation_batches is None:
            self._run.timeline.marked = self._run.clock()
        elif next(self._evaluation_batches, None) is None:
            raise CutShortError

    def stop_if_urgent(self) -> None:
        """After an evaluation that was cut short. Amid accumulation, the next step will do it."""
        if self.is_between_steps:
            urgent, _ = self._conductor.triggers.urgent_anywhere(0.0)
            if urgent:
                self._conductor.stop(min(urgent))

    def pausing(self) -> AbstractContextManager[object]:
        """For work of the host's that is no step, evaluation or checkpoint."""
        return self._run.pausing("other")

    # What the host has to know.

    @property
    def step(self) -> int:
        return self._run.position.step

    @property
    def is_between_steps(self) -> bool:
        return self._run.position.batches == self._run.position.batches_at_step

    @property
    def is_evaluated(self) -> bool:
        """Whether an evaluation of these very weights has ended."""
        evaluator = self._conductor.evaluator
        is_done = evaluator.evaluated_step == self.step and not evaluator.active
        return is_done and self.is_between_steps

    @property
    def is_over(self) -> bool:
        return self._run.stop_reason is not None

    @property
    def is_unfinished(self) -> bool:
        """Whether the run has stopped with work left, so that its last checkpoint matters."""
        return self._run.stop_reason not in (None, "completed")

    @property
    def log_is_due(self) -> bool:
        """Only by an interval that the user chose: the default one is for trainmon's own line."""
        run = self._run
        is_default = run.schedule.log.every is self._default_log_every
        is_chosen = not is_default or "log_every" in run.settings.model_fields_set
        return is_chosen and self._conductor.due.log

    @property
    def signals(self) -> frozenset[Signals]:
        return self._run.settings.signals if self._run.signals.active else frozenset()

    @contextmanager
    def _wishing(self, *, evaluate: bool, stop: bool) -> Iterator[None]:
        wanted: dict[Wish, bool] = {"evaluate": evaluate, "stop:completed": stop}
        conductor = self._conductor
        conductor.host_wishes |= {wish for wish, is_wanted in wanted.items() if is_wanted}
        if conductor.host_wishes:
            self._run.alarm.ring()
        try:
            yield
        finally:
            if not conductor.holds_back:
                conductor.host_wishes = frozenset()
