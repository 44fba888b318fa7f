"""The one account of epochs and batches, for a plain loop and for a framework alike."""

import copy
from collections.abc import Callable
from dataclasses import dataclass

from trainmon.core.actions import Due
from trainmon.core.control import Boundary
from trainmon.core.events import FoundComplete
from trainmon.core.intents import Intents
from trainmon.core.position import Position
from trainmon.core.status import Phase
from trainmon.core.timeline import Timeline
from trainmon.loop.dispatcher import Dispatcher
from trainmon.loop.run import Run
from trainmon.runtime import loaders
from trainmon.runtime.distributed.peers import world_size

CALL_STEP = "call rec.step() once after each optimizer step"
MAX_ACCUMULATION = 10_000


@dataclass
class Pass:
    before: Position
    is_resumed: bool  # it takes up where a checkpoint left off
    declared: int | None
    first: int  # of the epoch's batches, the first that is this pass's
    steps_before: int  # of this process
    shows_length: bool = True
    short_rank: int | None = None  # whose data ended first


class _FirstWait:
    """A probe that times the first fetch of a pass, in which a loader starts its workers."""

    def __init__(self, timeline: Timeline, probes: list[Callable[[Phase], None]]) -> None:
        self._timeline, self._probes, self._before = timeline, probes, 0.0

    def expect(self) -> None:
        self._before = self._timeline.data_seconds
        self._probes.append(self)

    def __call__(self, phase: Phase) -> None:
        if waited := self._timeline.data_seconds - self._before:
            self._timeline.opening_seconds += waited
            self._probes.remove(self)


class PassTracker:
    def __init__(self, run: Run, dispatcher: Dispatcher) -> None:
        self._run, self._dispatcher = run, dispatcher
        self.begun = 0
        self._stepless_batches = 0
        self._first_wait = _FirstWait(run.timeline, run.probes)

    def begin(self, loader: object, declared: int | None, batch_size: int | None = None) -> Pass:
        run, position = self._run, self._run.position
        is_resumed = run.resumed_from is not None and not self.begun and not run.steps_here
        with run.lock:
            self.begin_work()
            old = copy.copy(position)
            is_exact = not is_resumed or position.adapt(declared, batch_size, run.peers.size)
            before = copy.copy(position)
            position.begin_pass(declared, batch_size, run.peers.size)
            run.control.record_new_pass()
        if not (is_exact or old.pass_is_over or position.batches >= (declared or float("inf"))):
            run.warn(
                f"the checkpoint was at batch {old.batches} of {old.declared_batches or 'a stream'}"
                f", and the loader or the ranks have changed. Carrying on at batch "
                f"{position.batches} of {declared or 'a stream'} may repeat or skip some samples"
            )
        self.begun += 1
        run.workers = loaders.workers_of(loader)
        if run.workers and self._first_wait not in run.probes:
            self._first_wait.expect()
        first = 0 if is_resumed else position.batches
        return Pass(before, is_resumed, declared, first, run.steps_here)

    def begin_work(self) -> None:
        run = self._run
        with run.lock:
            run.fold()
            if run.timeline.undecided:
                run.timeline.end_startup(run.clock())
                run.schedule.restart(run.clock())
            run.switch(None)

    def begin_fetch(self) -> None:
        """For a loop that draws its own batches."""
        self._run.tell_probes("data")
        self._run.timeline.fetch_began = self._run.clock()

    def end_fetch(self, batches: int) -> None:
        run, timeline = self._run, self._run.timeline
        if timeline.fetch_began is not None:
            timeline.data_seconds += run.clock() - timeline.fetch_began
            timeline.fetch_began = None
            run.tell_probes("compute")
        run.position.batches += batches

    def leave(self) -> None:
        """The loop is no longer inside a pass, whether or not that has reached its end."""
        run = self._run
        run.timeline.fetch_began = None
        if run.timeline.pause is None and not run.final_status:
            run.switch("other")

    def end(self, this: Pass) -> bool:
        """The data has ended. Returns False if there was none, which stops the run."""
        run, position = self._run, self._run.position
        length = position.batches - this.first
        short = "" if this.short_rank is None else f" on rank {this.short_rank}"
        if not length and not this.is_resumed:
            if not position.step and self.begun == 1:
                raise ValueError(
                    f"the first pass over the data yielded nothing{short}: check that the dataset "
                    "has items, that drop_last leaves a batch, and that an iterator is not used up"
                )
            self.run_out(short)
            return False
        if short:
            run.warn(
                f"the data ended first{short}, after {length} batches, so the pass ends on all",
                "short rank",
            )
        if length and this.shows_length:
            self._learn(length, None if short else this.declared)
        if not (run.steps_here or this.is_resumed):
            self._stepless_batches += length
            if self._stepless_batches > MAX_ACCUMULATION and self.begun > 1:
                raise RuntimeError(f"{self._stepless_batches} batches and no step: {CALL_STEP}")
        position.stage = "drained"
        return True

    def end_epoch(self, boundary: Boundary = "epoch_end", intents: Intents = frozenset()) -> None:
        run = self._run
        if self._stepless_batches and not run.steps_here:
            run.warn(f"a whole pass went by without a step: {CALL_STEP}", "no step")
        with run.lock:
            run.position.finish_epoch()
        self._dispatcher.cross(boundary, intents | self.completion())

    def after_step(self, boundary: Boundary, intents: Intents, now: float) -> Due:
        run = self._run
        if not run.steps.count and run.settings.distributed and world_size() > run.peers.size:
            raise RuntimeError("call init_process_group() before entering the Recorder's `with`")
        self._dispatcher.after_step(boundary, intents, now)
        return run.control.due

    def catch_up(self) -> bool:
        """Runs what a resumed run still owes, or ends it if it is complete. True if it goes on."""
        run, control = self._run, self._run.control
        may_owe = not run.steps_here and control.stop_reason in (None, "completed")
        self.announce_if_complete()
        if self.completion() or (may_owe and control.owed().evaluations):
            self._dispatcher.cross("between", self.completion())
        return control.stop_reason is None

    def announce_if_complete(self) -> None:
        run = self._run
        if self.completion() and run.resumed_from and not (run.steps_here or self.begun):
            run.outputs.emit(FoundComplete(run.position.step))

    def completion(self) -> Intents:
        is_news = self._run.position.plan_met and not self._run.control.stop_reason
        return {"stop:completed"} if is_news else frozenset()

    def run_out(
        self, where: str = "", boundary: Boundary = "between", intents: Intents = frozenset()
    ) -> None:
        run = self._run
        planned = run.position.planned_steps()
        run.warn(
            f"the data ran out{where} at step {run.position.step}"
            f"{f' of {planned}' if planned else ''}. For more, go through several epochs, as "
            "rec.epochs() does, of data that has its true length and starts afresh; a generator "
            "is used up after one"
        )
        self._dispatcher.cross(boundary, intents | {"stop:data_exhausted"})

    def _learn(self, length: int, declared: int | None) -> None:
        position = self._run.position
        is_news = position.observed_batches != position.batches
        position.observed_batches = position.batches
        if declared is not None and declared != length and is_news:
            self._run.warn(
                f"the loader declares {declared} batches but yielded {length}. The plan and the "
                f"ETA now go by {length}; a learning-rate schedule built on len() is wrong too. "
                "trainmon.count_batches() finds the true length beforehand",
                "length",
            )
