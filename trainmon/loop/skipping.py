"""Brings a loader past the batches that were done before a resume."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Literal, TypeVar

from trainmon.core.events import StillSkipping
from trainmon.core.intents import URGENT
from trainmon.loop.dispatcher import Dispatcher
from trainmon.loop.run import Run
from trainmon.runtime import jumping, loaders

T = TypeVar("T")
Skip = bool | Literal["indices"]

_FIRST_REPORT_SECONDS, _REPORT_SECONDS = 5.0, 30.0


def read_skip(skip: object, loader: object) -> Skip:
    """On the first pass, rather than on the resume that depends on it."""
    if not isinstance(skip, str):
        return bool(skip)
    if skip.strip().lower() != "indices":
        raise ValueError(f"skip is True, False or 'indices', not {skip!r:.80}")
    needs_none = isinstance(loader, Sequence) or loaders.keeps_own_place(loader)
    if not (needs_none or jumping.can_jump(loader)):
        raise ValueError(
            "skip='indices' needs a torch DataLoader itself, on a map-style dataset. For a stream, "
            "use a loader that keeps its own place, such as torchdata's StatefulDataLoader"
        )
    return "indices"


def skip_done(
    run: Run, dispatcher: Dispatcher, loader: object, batches: Iterable[T], *, may_jump: bool
) -> Iterator[T]:
    """The rest of the loader's `batches`. One process heeds a signal or the deadline meanwhile."""
    position, is_alone = run.position, run.peers.size == 1
    done, can_jump, began = position.batches, jumping.can_jump(loader), run.clock()
    report_at = began + _FIRST_REPORT_SECONDS
    with run.pausing("startup"):
        skipped = min(done, position.declared_batches or 0) if may_jump and can_jump else 0
        source = jumping.jump(loader, skipped) if skipped else iter(batches)
        for _ in islice(source, done - skipped):
            skipped += 1
            run.timeline.marked = now = run.clock()
            if now >= report_at:
                left = (now - began) / skipped * (done - skipped)
                run.outputs.emit(StillSkipping(skipped, done, left, can_jump))
                report_at = now + _REPORT_SECONDS
            if is_alone and run.control.is_urgent(now):
                run.control.read_timers(now)
                dispatcher.cross("between", run.control.wanted() & URGENT)
                return source
    if skipped < done and is_alone:  # the loader has become shorter
        position.batches = position.batches_at_step = skipped
        position.distrust_epoch()
    run.schedule.restart(run.clock())
    return source
