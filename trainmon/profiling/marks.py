"""When the steps and phases of a profile began and ended, on the Unix clock that torch also uses.

They are not `record_function` ranges. A phase may begin inside one of the script's own ranges and
end outside it, and Perfetto needs the slices of one thread to nest.
"""

from bisect import bisect_right
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from trainmon.core.status import Phase
from trainmon.profiling.spans import Span

_WORK = ("data", "compute")


class Mark(NamedTuple):
    name: str
    start_ns: int
    end_ns: int


class Marks:
    def __init__(self, now_ns: int, steps_before: int) -> None:
        self.start_ns = self.end_ns = now_ns
        self.steps: list[Mark] = []
        self.steps_done = 0
        self._steps_before = steps_before
        self._done_by_mark = [0]
        self._names: list[Phase] = ["other"]
        self._starts = [now_ns]

    @property
    def phases(self) -> list[Mark]:
        return list(map(Mark, self._names, self._starts, [*self._starts[1:], self.end_ns]))

    def begin(self, phase: Phase, now_ns: int) -> None:
        if phase != self._names[-1]:
            self._names.append(phase)
            self._starts.append(max(now_ns, self._starts[-1]))  # the Unix clock may be set back

    def count(self, steps_here: int, step: int, now_ns: int) -> None:
        """`step` has ended, if `steps_here` has risen."""
        if steps_here - self._steps_before > self.steps_done:
            self.steps_done = steps_here - self._steps_before
            began = self.steps[-1].end_ns if self.steps else self.start_ns
            self.steps.append(Mark(f"step {step}", began, max(now_ns, began)))
            self._done_by_mark.append(self.steps_done)

    def end(self, now_ns: int) -> None:
        self.end_ns = max(now_ns, self._starts[-1])

    def steps_until(self, time_ns: int) -> int:
        return self._done_by_mark[sum(mark.end_ns <= time_ns for mark in self.steps)]

    def of_work(self, spans: Iterable[Span]) -> Iterator[Span]:
        """Leaves out the calls to CUDA in a pause, and their kernels. torch records those anyway.

        A kernel goes by its launch, as it may run in a later phase.
        """
        in_pauses = set()
        for span in spans:
            if span.device is not None:
                if span.caller or span.id not in in_pauses:
                    yield span
            elif span.caller or self._phase_at(span.start_ns) in _WORK:
                yield span
            else:
                in_pauses.add(span.id)

    def _phase_at(self, time_ns: int) -> Phase:
        return self._names[max(0, bisect_right(self._starts, time_ns) - 1)]
