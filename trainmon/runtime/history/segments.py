"""The files of values in an attempt's folder, and how a log becomes a segment.

Values are appended to a numbered log. Sealing turns logs into a segment: a compressed file of
every step, and a summary in buckets, from which a long run is drawn. Thinning deletes the first.

No lock is needed. A segment's name says which logs it covers, and its summary appears last, by a
rename. Whatever a wider segment covers is passed over, whether or not it has been deleted yet.
"""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from trainmon.runtime.directory import files
from trainmon.runtime.history import arrow
from trainmon.runtime.history.arrow import Names, Packed
from trainmon.runtime.history.points import Buckets, join, latest, summarize, widen

SUMMARY_WIDTH = 128
# A smaller segment is sealed again with the next log, so that a slow run has few files.
SMALL_SEGMENT_VALUES = 2**17

_LOG = re.compile(r"log-([1-9]\d*)\.arrows")
_SUMMARY = re.compile(r"summary-(\d+)-(\d+)-steps-(\d+)-(\d+)-by-([1-9]\d*)\.arrows")


@dataclass(frozen=True)
class Segment:
    folder: Path
    first_log: int
    last_log: int
    first_step: int
    last_step: int
    width: int  # of the summary's buckets
    is_thinned: bool = field(default=False, kw_only=True)

    @classmethod
    def named(cls, folder: Path, summary_name: str) -> "Segment | None":
        match = _SUMMARY.fullmatch(summary_name)
        return match and cls(folder, *map(int, match.groups()))

    @property
    def steps_name(self) -> str:
        return f"steps-{self.first_log}-{self.last_log}.arrows"

    @property
    def summary_name(self) -> str:
        logs, steps = f"{self.first_log}-{self.last_log}", f"{self.first_step}-{self.last_step}"
        return f"summary-{logs}-steps-{steps}-by-{self.width}.arrows"

    def stretches(self, names: Names) -> Packed:
        return arrow.decode_stretches([files.read_bytes(self.folder / self.steps_name)], names)

    def summary(self, names: Names) -> Buckets:
        return arrow.decode_buckets(files.read_bytes(self.folder / self.summary_name), names)


@dataclass(frozen=True)
class Contents:
    """An attempt's files at one moment, oldest first. Reading one may find it gone."""

    folder: Path
    segments: list[Segment]
    logs: list[int]
    leftovers: list[str]  # of a process that was killed while it sealed

    @classmethod
    def of(cls, folder: Path) -> "Contents":
        names = set(os.listdir(folder))  # noqa: PTH208
        found = filter(None, (Segment.named(folder, name) for name in names))
        segments: list[Segment] = []
        for segment in sorted(found, key=lambda s: (s.first_log, -s.last_log, -s.width)):
            if not segments or segment.last_log > segments[-1].last_log:
                segments.append(replace(segment, is_thinned=segment.steps_name not in names))
        sealed = segments[-1].last_log if segments else 0
        logs = sorted(int(m[1]) for m in map(_LOG.fullmatch, names) if m and int(m[1]) > sealed)
        used = {log_name(n) for n in logs}.union(
            *((s.steps_name, s.summary_name) for s in segments)
        )
        ours = (name for name in names - used if name.endswith((".arrows", ".tmp")))
        return cls(folder, segments, logs, list(ours))

    @property
    def next_log(self) -> int:
        return max([0, *self.logs, *(segment.last_log for segment in self.segments)]) + 1

    def logged(self, names: Names) -> Packed:
        logs = [files.read_bytes(self.folder / log_name(number)) for number in self.logs]
        return arrow.decode_stretches(logs, names)


def log_name(number: int) -> str:
    return f"log-{number}.arrows"


def seal(folder: Path) -> None:
    """Only for an attempt that nobody else writes to."""
    contents, names = Contents.of(folder), Names()
    if contents.logs:
        logged = contents.logged(names)
        small = [last for last in contents.segments[-1:] if _is_small(last, len(names.numbers))]
        points = join([*(last.stretches(names).points() for last in small), logged.points()])
        points = latest(points) if small else points
        if len(points.step):
            logs = small[0].first_log if small else contents.logs[0], contents.logs[-1]
            steps = int(points.step.min()), int(points.step.max())
            segment = Segment(folder, *logs, *steps, SUMMARY_WIDTH)
            files.replace_durably(folder / segment.steps_name, arrow.encode_points(points, names))
            _write_summary(segment, summarize(points, segment.width), names)
    _remove_leftovers(folder)


def coarsen(neighbours: Sequence[Segment]) -> None:
    """Makes one thinned segment of several, with buckets twice as wide."""
    first, names = neighbours[0], Names()
    merged = replace(
        first,
        last_log=neighbours[-1].last_log,
        first_step=min(segment.first_step for segment in neighbours),
        last_step=max(segment.last_step for segment in neighbours),
        width=2 * max(segment.width for segment in neighbours),
    )
    _write_summary(merged, join([segment.summary(names) for segment in neighbours]), names)
    _remove_leftovers(first.folder)


def _is_small(segment: Segment, series: int) -> bool:
    values = (segment.last_step - segment.first_step + 1) * series
    return not segment.is_thinned and values < SMALL_SEGMENT_VALUES


def _write_summary(segment: Segment, buckets: Buckets, names: Names) -> None:
    data = arrow.encode_buckets(widen(buckets, segment.width), names)
    files.replace_durably(segment.folder / segment.summary_name, data)


def _remove_leftovers(folder: Path) -> None:
    for name in Contents.of(folder).leftovers:
        (folder / name).unlink(missing_ok=True)
