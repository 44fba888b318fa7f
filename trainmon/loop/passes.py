"""The loop's epochs, and its passes over the data."""

import copy
import logging
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import TypeVar

from trainmon.core.position import Position
from trainmon.loop.conductor import Conductor
from trainmon.loop.run import Run
from trainmon.runtime import loaders

logger = logging.getLogger("trainmon")
T = TypeVar("T")

_MAX_ACCUMULATION = 10_000
_MAX_PASSES_AFTER_THE_END = 2_000_000  # `range(10**6)` is a common way to write "enough epochs"
CALL_STEP = "call rec.step() once after each optimizer step"


class Passes:
    _FOR_MORE_DATA = "loop over rec.epochs() with a loader that can be iterated again"

    def __init__(self, run: Run, conductor: Conductor) -> None:
        self._run, self._conductor = run, conductor
        self._inside_epochs = False
        self._begun = 0
        self._open = False  # a pass has begun, and has not reached its end
        self._ran_dry_at: int | None = None  # the step at which a bare pass reached its end
        self._to_skip = 0
        self._stepless_batches = self._passes_after_the_end = 0
        self._training_loader: int | None = None  # the id of the last one that brought steps
        self._short_rank: int | None = None

    def check_may_begin(self, call: str) -> None:
        run = self._run
        run.check_live(call)
        self._passes_after_the_end += run.stop_reason is not None
        is_spinning = self._passes_after_the_end > _MAX_PASSES_AFTER_THE_END
        if is_spinning or run.stop_reason in ("requested", "signal", "time_limit"):
            raise RuntimeError(
                f"{call} began a new training pass after a stop ({run.stop_reason}). Put "
                "`if rec.due.stop: break` after the inner loop, before any other work"
            )

    def epochs(self) -> Iterator[int]:
        run, position = self._run, self._run.position
        if position.total_steps is None and position.total_epochs is None:
            position.total_epochs = 1
        self._inside_epochs = True
        try:
            while self._may_train():
                before = position.step, self._begun
                yield position.epoch
                self._open = False
                if run.stop_reason:
                    return
                if before == (position.step, self._begun) and position.total_epochs is None:
                    self._run_out()  # a body that draws from a spent loader of its own
                    return
                self._conductor.end_epoch(after_body=True)
        finally:
            self._inside_epochs = False

    def batches(self, loader: Iterable[T], *, skip: bool) -> Iterator[T]:
        run, position, timeline = self._run, self._run.position, self._run.timeline
        if self._open and not self._inside_epochs:  # the loop broke out of the one before
            self._conductor.end_epoch()
        if not self._may_train():
            return
        declared, is_even = self._agree_on_length(loader)
        before, ran_dry_at = copy.copy(position), self._ran_dry_at
        is_resumed, clock = self._begin(declared), run.clock
        this_pass, first = self._begun, 0 if is_resumed else position.batches
        knows_length = skip or not position.batches
        try:
            source = self._open_source(loader, is_resumed=is_resumed, skip=skip)
            if run.stop_reason:
                return
            timeline.fetch_began = began = clock()
            for batch in source if is_even else self._together(source):
                timeline.data_seconds += clock() - began
                timeline.fetch_began = None
                position.batches += 1
                yield batch
                if run.stop_reason:  # only step() sets it, so never amid accumulation
                    return
                timeline.fetch_began = began = clock()
            timeline.data_seconds += clock() - began
        except RuntimeError:
            # Workers that were started before the run die of a signal to the whole group.
            if not (run.signals.received and run.ranks.size == 1):
                raise
            self._conductor.stop("stop:signal")
            return
        finally:
            if this_pass == self._begun:  # an abandoned pass may be collected much later
                self._leave()
        length = position.batches - first
        if position.step > before.step:
            self._training_loader = id(loader)
        elif length and self._training_loader not in (None, id(loader)):
            self._open, self._ran_dry_at = False, ran_dry_at
            self._disown(before)
            return
        self._end(length, declared, is_resumed=is_resumed, learn=knows_length)

    def finish(self) -> None:
        """The `with` is ending. If the data ended first, and short of the plan, that is why."""
        run, position = self._run, self._run.position
        if not run.stop_reason and position.total_steps and self._ran_dry_at == position.step:
            self._run_out()
        had_work = position.batches != position.batches_at_step or position.total_steps
        if not run.steps_here and not (run.stop_reason or position.plan_met) and had_work:
            run.warn(f"no step was recorded: {CALL_STEP}", once="no step")

    def _may_train(self) -> bool:
        run = self._run
        if run.stop_reason is None and run.position.plan_met:  # it was complete when it resumed
            self._conductor.stop("stop:completed")
        return run.stop_reason is None

    def _begin(self, declared: int | None) -> bool:
        """Returns whether this pass takes up where a checkpoint left off."""
        run, position = self._run, self._run.position
        is_resumed = run.resumed_from is not None and not self._begun and not run.steps_here
        with run.lock:
            run.fold()
            if run.timeline.undecided:
                run.timeline.end_startup(run.clock())
                run.schedule.restart(run.clock())
            run.switch(None)
            if is_resumed:
                position.adapt(declared, run.ranks.size)
                self._to_skip = position.batches
            position.world_size, position.declared_batches = run.ranks.size, declared
            position.pass_ended = False
        self._begun += 1
        self._open, self._ran_dry_at, self._short_rank = True, None, None
        return is_resumed

    def _agree_on_length(self, loader: object) -> tuple[int | None, bool]:
        """The shortest declared length, and whether all ranks can be trusted to end together."""
        ranks, declared = self._run.ranks, loaders.declared_length(loader)
        length = -1 if declared is None else declared
        is_stream = declared is None or not loaders.is_map_style(loader)
        longest, least, any_stream = ranks.maximum("begin a pass", [length, -length, is_stream])
        is_even = ranks.size == 1 or (longest == -least and not any_stream)
        return None if least > 0 else -least, is_even

    def _open_source(self, loader: Iterable[T], *, is_resumed: bool, skip: bool) -> Iterable[T]:
        run, source = self._run, loader
        loaders.set_epoch(loader, run.position.epoch)
        if loaders.keeps_own_place(loader) or not skip:
            if is_resumed and not self._to_skip:
                source = loaders.once_more_if_empty(loader)
            if self._to_skip and not skip:
                run.position.distrust_epoch()
            self._to_skip = 0
        elif self._to_skip:
            source = self._skip(loader)
        return source

    def _skip(self, loader: Iterable[T]) -> Iterator[T]:
        run = self._run
        logger.info("skipping %d batches of epoch %d to resume", self._to_skip, run.position.epoch)
        if loaders.shuffles_afresh(loader):
            logger.info(
                "with shuffle=True these are other batches than before, unless each epoch is "
                "seeded. A DistributedSampler(data, num_replicas=1, rank=0) keeps its order"
            )
        with run.pausing("startup"):
            source = iter(loader)
            for _ in islice(source, self._to_skip):
                self._to_skip -= 1
                run.timeline.marked = run.clock()
                if run.ranks.size == 1 and (urgent := self._conductor.triggers.urgent()):
                    self._conductor.stop(min(urgent))
                    return source
        if self._to_skip and run.ranks.size == 1:  # the loader has become shorter
            run.position.batches -= self._to_skip
            run.position.batches_at_step = run.position.batches
            run.position.distrust_epoch()
        self._to_skip = 0
        run.schedule.restart(run.clock())
        return source

    def _together(self, source: Iterable[T]) -> Iterator[T]:
        """Ends on every rank where it ends on the shortest."""
        ranks = self._run.ranks
        for batch in source:
            if short := ranks.maximum("fetch a batch", [0, 1], patient=True)[0]:
                break
            yield batch
        else:
            short, others_have_more = ranks.maximum(
                "fetch a batch", [ranks.rank + 1, 0], patient=True
            )
            if not others_have_more:
                return
        self._short_rank = short - 1

    def _leave(self) -> None:
        run = self._run
        run.timeline.fetch_began = None
        if run.timeline.pause is None and not run.final_status:
            run.switch("other")

    def _end(self, length: int, declared: int | None, *, is_resumed: bool, learn: bool) -> None:
        run, position = self._run, self._run.position
        self._open = False
        short = "" if self._short_rank is None else f" on rank {self._short_rank}"
        if not length and not is_resumed:
            if not position.step and self._begun == 1:
                raise ValueError(
                    f"the first pass over the data yielded nothing{short}: check that the dataset "
                    "has items, that drop_last leaves a batch, and that an iterator is not used up"
                )
            self._run_out(short)
            return
        if short:
            run.warn(
                f"the data ended first{short}, after {length} batches, so the pass ends on all",
                once="short rank",
            )
        if length and learn:
            self._learn(length, None if short else declared)
        self._check_for_steps(length)
        position.pass_ended = True
        if self._inside_epochs:
            self._conductor.preview_epoch_end()
        else:
            self._conductor.end_epoch()
            self._ran_dry_at = position.step

    def _disown(self, before: Position) -> None:
        """That pass was no training, and must not count as an epoch or a part of one."""
        position = self._run.position
        position.batches, position.pass_ended = before.batches, before.pass_ended
        position.declared_batches = before.declared_batches
        self._run.warn(
            "a pass over another loader took no step. If it is an evaluation, put it inside "
            "`with rec.evaluating():`, so that it is timed as one",
            once="stray pass",
        )

    def _learn(self, length: int, declared: int | None) -> None:
        run = self._run
        is_news = run.position.observed_batches != run.position.batches
        run.position.observed_batches = run.position.batches
        if declared is not None and declared != length and is_news:
            run.warn(
                f"the loader declares {declared} batches but yielded {length}. The plan and the "
                f"ETA now go by {length}; a learning-rate schedule built on len() is wrong too. "
                "trainmon.count_batches() finds the true length beforehand",
                once="length",
            )

    def _check_for_steps(self, length: int) -> None:
        if self._run.steps_here or (self._run.resumed_from and self._begun == 1):
            return
        self._stepless_batches += length
        if self._stepless_batches > _MAX_ACCUMULATION and self._begun > 1:
            raise RuntimeError(f"{self._stepless_batches} batches and no step: {CALL_STEP}")
        self._run.warn(f"a whole pass went by without a step: {CALL_STEP}", once="no step")

    def _run_out(self, where: str = "") -> None:
        run = self._run
        planned = run.position.planned_steps()
        run.warn(
            f"the data ran out{where} at step {run.position.step}"
            f"{f' of {planned}' if planned else ''}. For more passes, {self._FOR_MORE_DATA}; "
            "a generator is used up after one"
        )
        self._conductor.stop("stop:data_exhausted")
