"""The values that wait to be written, packed so that a million take 8 MB."""

import struct
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field

# The series that every run has. A scalar's is its name behind the prefix, so none can clash.
TIMESTAMP, STEP_SECONDS, SCALARS = "timestamp_seconds", "step_seconds", "scalars/"

MAX_BACKLOG_BYTES = 16 * 2**20


@dataclass
class Stretches:
    """One series, as stretches of consecutive steps."""

    first_steps: "array[int]" = field(default_factory=lambda: array("q"))
    lengths: "array[int]" = field(default_factory=lambda: array("q"))
    values: "array[float]" = field(default_factory=lambda: array("d"))

    def extend(self, first_step: int, values: Sequence[float]) -> None:
        if self.lengths and self.first_steps[-1] + self.lengths[-1] == first_step:
            self.lengths[-1] += len(values)
        else:
            self.first_steps.append(first_step)
            self.lengths.append(len(values))
        self.values.frombytes(struct.pack(f"{len(values)}d", *values))  # twice as quick as extend


@dataclass
class Backlog:
    """Once it is full, it remembers only which steps it had to turn away."""

    series: dict[str, Stretches] = field(default_factory=dict)
    # For each call of add_steps: how many steps came, and the clock at which they began.
    step_counts: "array[int]" = field(default_factory=lambda: array("q"))
    beginnings: "array[float]" = field(default_factory=lambda: array("d"))
    size_bytes: int = 0
    lost: tuple[int, int] | None = None  # the first and the last step
    earlier: "Backlog | None" = None  # what came before the rollback
    rollback: tuple[int, int] | None = None  # from which step and to which

    def after_rollback(self, from_step: int, to_step: int) -> "Backlog":
        return Backlog(size_bytes=self.size_bytes, earlier=self, rollback=(from_step, to_step))

    def add_steps(self, first_step: int, began: float, seconds: Sequence[float]) -> None:
        """Steps with no pause between them. The writer works out when each of them ended."""
        if self.size_bytes < MAX_BACKLOG_BYTES:
            self.step_counts.append(len(seconds))
            self.beginnings.append(began)
        self.add(STEP_SECONDS, range(first_step, first_step + len(seconds)), seconds)
        self.size_bytes += 16

    def add(self, name: str, steps: Sequence[int], values: Sequence[float]) -> None:
        """The steps rise strictly."""
        if self.size_bytes >= MAX_BACKLOG_BYTES:
            first, last = self.lost or (steps[0], steps[-1])
            self.lost = min(first, steps[0]), max(last, steps[-1])
            return
        if (stretches := self.series.get(name)) is None:
            stretches = self.series[name] = Stretches()
        before = len(stretches.lengths)
        if steps[-1] - steps[0] == len(steps) - 1:
            stretches.extend(steps[0], values)
        else:
            for step, value in zip(steps, values, strict=True):
                stretches.extend(step, [value])
        self.size_bytes += 8 * len(values) + 16 * (len(stretches.lengths) - before)
