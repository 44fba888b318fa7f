"""A loop that the user writes with `epochs()`, `batches()` and `step()`, or with some of them."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any, Literal, TypeVar

from trainmon.core.actions import Due
from trainmon.core.events import Skipping
from trainmon.core.intents import PLANNED
from trainmon.loop.dispatcher import Dispatcher
from trainmon.loop.passes import CALL_STEP, MAX_ACCUMULATION, Pass, PassTracker
from trainmon.loop.run import Run
from trainmon.loop.saver import Saving
from trainmon.loop.skipping import Skip, skip_done
from trainmon.runtime import loaders

T = TypeVar("T")

_MAX_PASSES_AFTER_THE_END = 2_000_000  # `range(10**6)` is a common way to write "enough epochs"
_NOT_RESTORED = (
    "the loader's state was not restored, so {}. Keep loader.state_dict() in each checkpoint, and "
    "load it with the recorder's"
)


class PlainLoop:
    scripted_evaluations = PLANNED

    def __init__(self, run: Run, dispatcher: Dispatcher) -> None:
        self._run, self._dispatcher = run, dispatcher
        self._passes = PassTracker(run, dispatcher)
        # What ends the epoch under way. Without epochs(), it is the end of its pass; but if the
        # loop breaks out or has batches left over, the step on those or else the next pass.
        self._epoch_ends_with: Literal["body", "step", "next pass", None] = None
        self._ran_dry_at: int | None = None  # the step at which the data last ended an epoch
        self._training_loader: int | None = None  # the id of the last one that brought steps
        self._may_be_spent = True  # a loader restored at the end of a pass first finishes that
        self._passes_after_the_end = 0

    def open(self) -> None:
        """On entering, once the ranks have met."""

    def close(self) -> None:
        """On leaving, however far entering has come."""

    def start(self, *, weights_are_loaded: bool) -> None:
        """On entering, and on loading a state inside the `with`."""
        position = self._run.position
        if weights_are_loaded and not (position.epoch or position.batches):
            self._passes.catch_up()  # a loop without passes gives no other chance before its step
        elif intents := self._passes.completion():
            self._passes.announce_if_complete()
            self._dispatcher.cross("load", intents)

    def check_may_begin(self, call: str) -> None:
        self._run.check_live(call)
        reason = self._run.control.stop_reason
        self._passes_after_the_end += reason is not None
        is_spinning = self._passes_after_the_end > _MAX_PASSES_AFTER_THE_END
        if is_spinning or reason in ("requested", "signal", "time_limit", "diverged"):
            raise RuntimeError(
                f"{call} began a new training pass after a stop ({reason}). Put "
                "`if rec.due.stop: break` after the inner loop, before any other work"
            )

    def epochs(self) -> Iterator[int]:
        position, passes = self._run.position, self._passes
        if position.total_steps is None and position.total_epochs is None:
            position.total_epochs = 1
        self._epoch_ends_with = "body"
        try:
            while passes.catch_up():
                before = self._run.steps_here, passes.begun
                yield position.epoch
                if self._run.control.stop_reason:
                    return
                is_idle = before == (self._run.steps_here, passes.begun)
                if is_idle and position.total_epochs is None:
                    passes.run_out()  # a body that draws from a spent loader of its own
                    return
                passes.end_epoch("body_end")
        finally:
            self._epoch_ends_with = None

    def steps(self) -> Iterator[int]:
        run, position, control = self._run, self._run.position, self._run.control
        if not self._passes.catch_up():
            return
        self._passes.begin_work()
        stepless = 0
        while not control.stop_reason:
            step, undone = position.step, run.undone_steps
            yield step
            stepless = stepless + 1 if (position.step, run.undone_steps) == (step, undone) else 0
            if stepless > MAX_ACCUMULATION:
                raise RuntimeError(f"{stepless} rounds of rec.steps() and no step: {CALL_STEP}")
            if stepless == 100 and not run.steps_here:
                run.warn(f"many rounds of rec.steps() and no step yet: {CALL_STEP}", "no step")

    def batches(self, loader: Iterable[T], *, skip: Skip) -> Iterator[T]:
        run, passes, probes = self._run, self._passes, self._run.probes
        position, timeline, control, clock = run.position, run.timeline, run.control, run.clock
        if self._epoch_ends_with in ("step", "next pass") and not control.stop_reason:
            self._end_epoch()
        if not passes.catch_up():
            return
        declared, is_even, is_exact = self._agree_on_length(loader)
        this = passes.begin(loader, declared, loaders.declared_batch_size(loader))
        number, last = passes.begun, declared if is_even and is_exact else None
        self._epoch_ends_with = self._epoch_ends_with or "next pass"
        try:
            source = self._open(loader, this, skip=skip)
            if control.stop_reason:
                return
            last = this.first + last if last and this.shows_length else 0
            run.tell_probes("data")
            timeline.fetch_began = began = clock()
            for batch in source if is_even or run.peers.size == 1 else self._join(source, this):
                timeline.data_seconds += clock() - began
                timeline.fetch_began = None
                if probes:
                    run.tell_probes("compute")
                position.batches = drawn = position.batches + 1
                if drawn == last:
                    position.stage, run.alarm.rung = "last_batch", True
                yield batch
                if control.stop_reason:  # only step() sets it, so never amid accumulation
                    return
                if probes:
                    run.tell_probes("data")
                timeline.fetch_began = began = clock()
            timeline.data_seconds += clock() - began
        except RuntimeError:
            # Workers that were started before the run die of a signal to the whole group.
            if not (run.signals.received and run.peers.size == 1):
                raise
            self._dispatcher.cross("between", {"stop:signal"})
            return
        finally:
            if number == passes.begun:  # an abandoned pass may be collected much later
                passes.leave()
        self._end_pass(loader, this)

    def before_step(self) -> None:
        """For a step that finds the loop in a pause."""
        run = self._run
        run.check_live("step()")
        if run.timeline.pause != "other":
            raise RuntimeError(
                "step() counts a training step, so it can't come inside an evaluation or a save. "
                "For scalars there, use record()"
            )
        with run.lock:
            run.position.reopen_body()  # a last step on the batches left over from accumulation
            run.timeline.end_pause_as_work(run.clock())
        run.tell_of_switch("compute")
        run.alarm.ring()

    def after_step(self, now: float) -> Due:
        self._passes.after_step("step", self._passes.completion(), now)
        if self._epoch_ends_with == "step" and not self._run.control.stop_reason:
            self._end_epoch()
        return self._run.control.due

    def record(self, scalars: Mapping[str, Any]) -> None:
        for name, value in scalars.items():
            self._run.record(name, value)
        self._dispatcher.evaluator.note_scores(scalars)

    def own_save(self) -> AbstractContextManager[Saving]:
        if not self._dispatcher.saver.is_writing:
            self.judge()
        return self._dispatcher.saver.saving()

    def judge(self) -> None:
        """For a save that the loop is about to begin by itself."""
        self._dispatcher.saver.finish()  # one in the background may be the good checkpoint
        self._dispatcher.judge()

    def own_evaluation(self) -> AbstractContextManager[None]:
        return self._dispatcher.evaluator.evaluating(may_cut="save" in self._run.callbacks)

    def finish(self, *, was_cut: bool) -> None:
        """The orderly end of the `with`. If the data ended short of the plan, that is why."""
        run, position = self._run, self._run.position
        if was_cut:
            self._after_cut()
        if self._epoch_ends_with == "step" and not (run.control.stop_reason or was_cut):
            self._end_epoch()
        if not (run.control.stop_reason or was_cut):
            if position.total_steps and self._ran_dry_at == position.step:
                self._passes.run_out(boundary="exit")
                return
            had_work = not position.is_between_steps or position.total_steps
            if not run.steps_here and had_work and not position.plan_met:
                run.warn(f"no step was recorded: {CALL_STEP}", "no step")
        self._dispatcher.cross("exit", self._passes.completion())

    def _after_cut(self) -> None:
        if self._run.steps_here and not self._run.control.stop_reason:
            self._run.warn(
                "a resume repeats what the loop did between its last step() and the evaluation "
                "that was cut short. If that changes the model or a scheduler, evaluate before it"
            )

    def _end_pass(self, loader: object, this: Pass) -> None:
        run, position = self._run, self._run.position
        if run.steps_here > this.steps_before:
            self._training_loader = id(loader)
        elif position.batches > this.first and self._training_loader not in (None, id(loader)):
            position.forget_pass(this.before)
            if self._epoch_ends_with != "body":
                self._epoch_ends_with = None
            run.warn(
                "a pass over another loader took no step. If it is an evaluation, put it inside "
                "`with rec.evaluating():`, so that it is timed as one",
                "stray pass",
            )
            return
        done, length = this.before.batches, this.before.epoch_batches
        is_replay = this.is_resumed and done and position.batches - done == length
        if is_replay and this.shows_length and loaders.keeps_own_place(loader):
            run.warn(_NOT_RESTORED.format(f"{done} batches were trained on twice"))
            this.shows_length = False
        if not self._passes.end(this):
            return
        if self._epoch_ends_with == "body":
            self._dispatcher.cross("pass_end")
        elif position.is_between_steps:
            self._end_epoch()
        else:
            self._epoch_ends_with = "step"
            self._dispatcher.cross("pass_end")

    def _end_epoch(self) -> None:
        position = self._run.position
        self._epoch_ends_with = None
        self._ran_dry_at = position.step if position.is_drained else None
        self._passes.end_epoch()

    def _agree_on_length(self, loader: object) -> tuple[int | None, bool, bool]:
        """The shortest declared length, whether the ranks end together, and whether right there."""
        declared = loaders.declared_length(loader)
        length = -1 if declared is None else declared
        is_stream = declared is None or not loaders.is_map_style(loader)
        longest, least, any_stream, any_guess = self._run.peers.maximum(
            "begin a pass", [length, -length, is_stream, loaders.may_guess_length(loader)]
        )
        return None if least > 0 else -least, longest == -least and not any_stream, not any_guess

    def _open(self, loader: Iterable[T], this: Pass, *, skip: Skip) -> Iterable[T]:
        run, position = self._run, self._run.position
        done = position.batches if this.is_resumed else 0
        if this.is_resumed and this.before.pass_is_over and skip:
            this.shows_length = False
            return ()
        may_be_spent, self._may_be_spent = self._may_be_spent and run.resumed_from, False
        is_restored = self._has_own_place(loader)
        if done and skip and is_restored and loaders.is_unrestored(loader):
            run.warn(_NOT_RESTORED.format("the batches that were done are skipped"))
            is_restored = False
        loaders.set_epoch(loader, position.epoch)
        if done and not skip:
            this.shows_length = False
            position.distrust_epoch()
        elif done and not is_restored:
            run.outputs.emit(Skipping(done, position.epoch, self._reshuffles(loader)))
            batches = self._from_the_start(loader, replayed=done)
            return skip_done(run, self._dispatcher, loader, batches, may_jump=skip == "indices")
        is_spent = may_be_spent and not done and (is_restored or not skip)
        if is_spent:
            return loaders.once_more_if_empty(loader)
        return loader if done else self._from_the_start(loader, replayed=0)

    def _from_the_start(self, loader: Iterable[T], *, replayed: int) -> Iterable[T]:
        return loader

    def _has_own_place(self, loader: object) -> bool:
        return loaders.keeps_own_place(loader)

    def _reshuffles(self, loader: object) -> bool:
        return loaders.shuffles_afresh(loader)

    def _join(self, source: Iterable[T], this: Pass) -> Iterator[T]:
        """Ends on every rank where it ends on the shortest."""
        peers = self._run.peers
        for batch in source:
            if short := peers.maximum("fetch a batch", [0, 1], patient=True)[0]:
                break
            yield batch
        else:
            short, others_have_more = peers.maximum(
                "fetch a batch", [peers.rank + 1, 0], patient=True
            )
            if not others_have_more:
                return
        this.short_rank = short - 1
