"""One profile on the rank that records it: from starting torch's profiler to the trace's file."""

import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import wait
from contextlib import suppress
from functools import partial
from itertools import islice
from pathlib import Path
from typing import TypeVar

import psutil

from trainmon.core.intervals import plural
from trainmon.core.requests import Profile
from trainmon.core.status import Phase
from trainmon.loop.run import Run
from trainmon.profiling.marks import Marks
from trainmon.profiling.operators import top_operators
from trainmon.profiling.profiler import ProfileError
from trainmon.profiling.recording import Recording
from trainmon.profiling.trace import compressed, trace_events
from trainmon.runtime import memory
from trainmon.runtime.compiler import hide_from_compiler
from trainmon.runtime.directory.traces import write_trace
from trainmon.runtime.futures import in_background

# torch does not tell how many events it has until it stops, so the process's growth stands in.
# An event takes about 230 bytes until then, and seven times as much while the profiler stops.
MAX_GROWTH_BYTES = 64 * 2**20
MAX_GROWTH_IN_A_STEP_BYTES = 192 * 2**20  # there, gradients and batches come and go too
MAX_EVENTS = 500_000
WRITE_SECONDS = 20.0
_EVENTS_PER_BEAT = 10_000
_BEAT_SECONDS = 0.05

T = TypeVar("T")


class Capture:
    """It records the operators of steps. A pause is only marked: an evaluation has no bound."""

    def __init__(self, run: Run) -> None:
        hide_from_compiler(Capture)
        self._run, self._step = run, run.position.step
        self._recording = Recording(run.device)
        self._marks = Marks(time.time_ns(), run.steps_here)
        self._bytes_before = _private_bytes()
        self._is_halted = self._is_full = False
        run.probes.append(self._hear)

    @property
    def has_stopped(self) -> bool:
        return self._is_halted or self._recording.is_displaced

    def look(self, max_growth_bytes: int | None = None) -> None:
        """Ends a step's mark, and the recording if that has grown too large or is in the way."""
        self._recording.make_way_if_asked()
        if self.has_stopped:
            return
        self._count_steps()
        if _private_bytes() - self._bytes_before > (max_growth_bytes or MAX_GROWTH_BYTES):
            self._is_full = True
            self.halt()

    def halt(self) -> None:
        """Records no more, which unlike stopping takes no time."""
        if not self._is_halted:
            self._is_halted = True
            self._run.probes.remove(self._hear)
            self._marks.end(time.time_ns())
            self._recording.listen(False)

    def discard(self) -> None:
        self.halt()
        with suppress(Exception):
            self._recording.stop()

    def export(self, steps_wanted: int, beat: Callable[[], None]) -> tuple[Path, Profile]:
        """Calls `beat` several times a second, which may raise to give up."""
        run, marks = self._run, self._marks
        if self._recording.is_displaced:
            self.discard()
            raise ProfileError("the script's own profiler has started, so this one made way")
        count, spans = self._recording.take()
        if not (marks.steps_done or self._is_full):
            raise ProfileError("training ended before another step")
        spans = _beating(islice(spans, MAX_EVENTS), beat)
        kept = list(marks.of_work(spans) if self._recording.on_cuda else spans)
        del spans
        kept.sort(key=lambda span: (span.start_ns, -span.end_ns))
        operators = top_operators(_beating(kept, beat))
        title = f"{run.name}, rank {run.peers.rank} on {run.host}"
        path = self._write(compressed(trace_events(title, marks, _beating(kept, beat))), beat)

        steps, note = marks.steps_done, None
        if count > MAX_EVENTS:
            steps = marks.steps_until(kept[-1].start_ns) if kept else 0
            note = f"The trace and the table have only the first {MAX_EVENTS} of {count} events."
        elif steps < steps_wanted:
            cause = "The process's memory had grown too much" if self._is_full else "Training ended"
            note = f"{cause} after {steps} of {plural(steps_wanted, 'step')}."
        return path, Profile(run.peers.rank, run.host, steps, operators, note)

    def _hear(self, phase: Phase) -> None:
        if threading.get_ident() != self._run.thread:  # any thread may collect an abandoned pass
            return
        if phase == "data":  # the one chance inside a step of many batches
            self.look(MAX_GROWTH_IN_A_STEP_BYTES)
        if not self.has_stopped:
            self._count_steps()
            self._marks.begin(phase, time.time_ns())
            self._recording.listen(phase in ("data", "compute"))

    def _count_steps(self) -> None:
        self._marks.count(self._run.steps_here, self._run.position.step, time.time_ns())

    def _write(self, data: bytes, beat: Callable[[], None]) -> Path:
        """On another thread, as the disk may hang."""
        run = self._run
        write = partial(write_trace, run.name, self._step, run.peers.rank, data)
        written, gives_up_at = in_background("trace", write), time.monotonic() + WRITE_SECONDS
        while not wait([written], _BEAT_SECONDS).done:
            if time.monotonic() > gives_up_at:
                raise ProfileError(f"can't write the trace on {run.host}: the disk hangs")
            beat()
        try:
            return written.result()
        except OSError as error:
            raise ProfileError(f"can't write the trace on {run.host}: {error}") from None


def _beating(items: Iterable[T], beat: Callable[[], None]) -> Iterator[T]:
    for index, item in enumerate(items):
        if index % _EVENTS_PER_BEAT == 0:
            beat()
        yield item


def _private_bytes() -> int:
    with suppress(OSError, psutil.Error):
        return memory.private_bytes(psutil.Process())
    return 0
