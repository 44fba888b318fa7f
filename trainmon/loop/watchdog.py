"""Reports a hang, and ends the process where the user asked for that."""

import logging
from collections.abc import Callable
from pathlib import Path

from trainmon.core.intervals import format_duration
from trainmon.core.stalls import Stall
from trainmon.loop.passes import CALL_STEP
from trainmon.loop.run import Run
from trainmon.runtime.directory.rundir import write_stacks
from trainmon.runtime.stacks import format_stacks

logger = logging.getLogger("trainmon")


class Watchdog:
    def __init__(self, run: Run, folder: Path, abort: Callable[[], None]) -> None:
        self._run, self._folder, self._abort = run, folder, abort
        self._suspected: Stall | None = None
        self._reported: Stall | None = None

    def look(self) -> None:
        run = self._run
        if not run.steps_here and run.position.batches - run.position.batches_at_step > 1024:
            run.warn(f"many batches and no step yet: {CALL_STEP}", once="no step")
        # It takes two looks. After a native call that held the GIL, or a suspended process, this
        # thread may wake just before the loop shows that it is alive.
        stall = run.stall()
        confirmed = stall == self._suspected and stall != self._reported
        self._suspected = stall
        if stall and confirmed:
            self._reported = stall
            self._report(stall)

    def _report(self, stall: Stall) -> None:
        run = self._run
        rank = f"rank {run.ranks.rank} " if run.ranks.size > 1 else ""
        text = (
            f"{rank}stalled in phase '{stall.phase}' after step {run.position.step}: "
            f"no progress for {format_duration(run.clock() - stall.since)}"
        )
        run.note("stall", text)
        stacks = format_stacks()
        path = write_stacks(self._folder, run.ranks.rank, stacks)
        logger.error("%s. %s", text, f"The stacks are in {path}" if path else f"\n{stacks}")
        if run.settings.abort_on_stall:
            self._abort()
