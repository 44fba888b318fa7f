"""Reports a hang, and ends the process where the user asked for that."""

import os
import threading
from collections.abc import Callable
from concurrent.futures import wait

from trainmon.core.events import Stalled
from trainmon.core.stalls import Stall
from trainmon.core.status import exit_code
from trainmon.loop.passes import CALL_STEP
from trainmon.loop.run import Run
from trainmon.runtime.directory.layout import RunDirectory
from trainmon.runtime.directory.rundir import write_stacks
from trainmon.runtime.futures import in_background
from trainmon.runtime.stacks import format_stacks

_ABORT_SECONDS = 3.0  # also lets the other ranks write their stacks
_WRITE_SECONDS = 1.0  # then the stacks go to the log, as the file system may be what hangs


class Watchdog:
    def __init__(self, run: Run, end: Callable[[], None]) -> None:
        self._run, self._end, self._folder = run, end, RunDirectory().folder(run.name)
        self._suspected: Stall | None = None
        self._reported: Stall | None = None

    def look(self) -> None:
        self._run.outputs.look_for_hangs()
        run = self._run
        if not run.steps_here and run.position.batches - run.position.batches_at_step > 1024:
            run.warn(f"many batches and no step yet: {CALL_STEP}", "no step")
        if run.signals.is_interrupted and run.signals.holds_interrupt:
            run.warn(
                "saving at the end of this step. Ctrl-C again quits at once, unsaved", "Ctrl-C"
            )
        # It takes two looks. After a native call that held the GIL, or a suspended process, this
        # thread may wake just before the loop shows that it is alive.
        stall = run.stall()
        confirmed = stall == self._suspected and stall != self._reported
        self._suspected = stall
        if stall and confirmed:
            self._reported = stall
            self._report(stall)

    def _report(self, stall: Stall) -> None:
        run, aborts = self._run, self._run.settings.abort_on_stall
        if aborts:  # first, as the file system or the terminal may be what hangs
            run.control.abort("stalled")
            threading.Timer(_ABORT_SECONDS, os._exit, [exit_code("stalled")]).start()
        stacks = format_stacks()
        written = in_background(
            "stacks", lambda: write_stacks(self._folder, run.peers.rank, stacks)
        )
        path = written.result() if wait([written], _WRITE_SECONDS).done else None
        rank, seconds = run.peers.rank if run.peers.size > 1 else None, run.clock() - stall.since
        where = str(path) if path else f"\n{stacks}"
        run.outputs.emit(Stalled(rank, stall.phase, run.position.step, seconds, where))
        if aborts:
            self._end()
