"""A whole run's values, across its restarts. These functions wait for the disk."""

import math
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

import numpy as np

from trainmon.runtime.history.arrow import Names, Packed, decode_stretches
from trainmon.runtime.history.attempts import Attempt, Part, RunHistory
from trainmon.runtime.history.backlog import SCALARS, STEP_SECONDS, TIMESTAMP
from trainmon.runtime.history.points import (
    Array,
    Buckets,
    Points,
    as_buckets,
    extremes,
    join,
    latest,
    select,
    slices,
    summarize,
    widen,
)
from trainmon.runtime.history.segments import Contents, Segment

T = TypeVar("T")

_TRIES = 5


def series(history: RunHistory) -> dict[str, tuple[Array, Array]]:
    """The steps and the values of each series. Of a thinned stretch, those are the extremes."""

    def read() -> dict[str, tuple[Array, Array]]:
        names = Names()
        pieces: dict[int, list[Points]] = {}
        for source in _sources(history.parts(), names):
            points = source.points(names)
            for number, place in slices(points.series).items():
                pieces.setdefault(number, []).append(Points._make(c[place] for c in points))
        present = {name: number for name, number in names.numbers.items() if number in pieces}
        return {name: _in_sequence(pieces.pop(number)) for name, number in present.items()}

    return _while_files_move(read)


def recorded_columns(history: RunHistory) -> tuple[Array, dict[str, tuple[Array, Array]]]:
    """Each step that has any value, step 0 too, and the steps and the values of each column."""
    nothing = np.empty(0, np.int64), np.empty(0)
    recorded = {TIMESTAMP: nothing, STEP_SECONDS: nothing} | series(history)
    headed = {heading: recorded[name] for name, heading in headings(recorded).items()}
    rows = headed[TIMESTAMP][0]
    for steps, _ in headed.values():
        if not np.array_equal(steps, rows):
            rows = np.union1d(rows, steps)
    return rows, headed


def columns(history: RunHistory) -> dict[str, Array]:
    """A row for each step from 1 on. NaN also stands where a step has no value."""
    rows, headed = recorded_columns(history)
    table = {"step": rows}
    for heading, (steps, values) in headed.items():
        table[heading] = column = np.full(len(rows), np.nan)
        column[slice(None) if len(steps) == len(rows) else rows.searchsorted(steps)] = values
    first = rows.searchsorted(1)
    return {heading: column[first:] for heading, column in table.items()}


def headings(names: Collection[str]) -> dict[str, str]:
    """The column of each series that has one. A scalar that is called like ours gets a "_"."""
    scalars = {name: name.removeprefix(SCALARS) for name in names if name.startswith(SCALARS)}
    ours = {"step", TIMESTAMP, STEP_SECONDS}
    taken = ours.union(scalars.values())
    for name, heading in scalars.items():
        if heading in ours:
            while scalars[name] in taken:
                scalars[name] += "_"
    return {TIMESTAMP: TIMESTAMP, STEP_SECONDS: STEP_SECONDS} | scalars


def curves(
    history: RunHistory,
    *,
    names: Collection[str] | None = None,
    first: int | None = None,
    last: int | None = None,
    points: int = 1000,
    width: int | None = None,
) -> dict[str, Any]:
    """The steps from `first` to `last` in about `points` buckets, as strict JSON for a chart.

    A bucket's width is a power of two, and it begins at a multiple of that. So a live chart can
    give `width` and fetch only its last buckets again, for as long as `revision` stays the same.
    """

    def read() -> dict[str, Any]:
        numbered = Names(None if names is None else {*names, TIMESTAMP, STEP_SECONDS})
        parts = history.parts()
        tail_begins = first // width * width if first and width else 0
        sources = list(_sources(parts, numbered, tail_begins))
        run_begins = parts[0].attempt.first_step
        ends = [end for source in sources if (end := source.last_step) is not None]
        start = max(first or 0, run_begins)
        stop = min(max(ends, default=start), math.inf if last is None else last)
        size = width or _width(start, int(stop), points)
        start, stop = start // size * size, (stop // size + 1) * size - 1
        found = [source.buckets(numbered, start, int(stop), size) for source in sources]
        buckets = join([as_buckets(decode_stretches([], numbered).points()), *filter(None, found)])
        buckets = widen(latest(buckets) if size == 1 else buckets, size)
        places = slices(buckets.series)
        by_name = {
            name: Buckets._make(column[places[number]] for column in buckets)
            for name, number in numbered.numbers.items()
            if number in places
        }
        return {
            "width": size,
            "first_step": run_begins if ends else None,
            "last_step": max(ends, default=None),
            "revision": next(_revision(p.attempt) for p in parts if p.last_step is None),
            "names": [name for name in numbered.numbers if name != TIMESTAMP],
            "gaps": _gaps(by_name.get(STEP_SECONDS)),
            "clock": _clock(by_name.pop(TIMESTAMP, None)),
            "series": {n: _curve(b) for n, b in by_name.items() if names is None or n in names},
        }

    return _while_files_move(read)


class _Source(NamedTuple):
    """A segment, or an attempt's logs, and the step after which a resume has undone it."""

    data: Segment | Packed
    cut: float

    @property
    def last_step(self) -> int | None:
        end = self.data.last_step
        return None if end is None else int(min(end, self.cut))

    def points(self, names: Names, first: float = -math.inf, last: float = math.inf) -> Points:
        data, last = self.data, min(last, self.cut)
        if isinstance(data, Segment) and data.is_thinned:
            points = extremes(data.summary(names))
            return select(points, (first <= points.step) & (points.step <= last))
        return (data.stretches(names) if isinstance(data, Segment) else data).points(first, last)

    def buckets(self, names: Names, first: int, last: int, width: int) -> Buckets | None:
        data = self.data
        if isinstance(data, Segment) and (data.last_step < first or last < data.first_step):
            return None
        if isinstance(data, Packed) or not (data.is_thinned or self._has_summary_for(data, width)):
            return summarize(self.points(names, first, last), width)
        summary = data.summary(names)
        summary = select(summary, (first <= summary.last_step) & (summary.step <= last))
        is_whole = summary.last_step <= self.cut
        if is_whole.all():
            return widen(summary, width)
        torn = extremes(select(summary, ~is_whole))
        return join([select(summary, is_whole), as_buckets(select(torn, torn.step <= self.cut))])

    def _has_summary_for(self, segment: Segment, width: int) -> bool:
        return width >= segment.width and segment.last_step <= self.cut


def _sources(parts: list[Part], names: Names, first: int = 0) -> Iterator[_Source]:
    for attempt, last_step in parts:
        cut = math.inf if last_step is None else last_step
        if cut >= first:
            contents = Contents.of(attempt.path)
            yield from (_Source(s, cut) for s in contents.segments if s.first_step <= cut)
            yield _Source(contents.logged(names), cut)


def _revision(attempt: Attempt) -> str:
    return f"{attempt.process_id}.{attempt.number}"  # a rollback keeps the process


def _while_files_move(read: Callable[[], T]) -> T:
    """The writer may seal or thin a file between the listing and the reading."""
    for _ in range(_TRIES - 1):
        with suppress(FileNotFoundError):
            return read()
    return read()


def _in_sequence(pieces: list[Points]) -> tuple[Array, Array]:
    points = Points._make(map(np.concatenate, zip(*pieces, strict=True)))
    if (np.diff(points.step) <= 0).any():
        points = latest(join(pieces))
    return points.step, points.value


def _width(first: int, last: int, points: int) -> int:
    width = 1
    while last // width - first // width >= max(points, 2):
        width *= 2
    return width


def _curve(buckets: Buckets) -> dict[str, Any]:
    empty = np.flatnonzero(buckets.finite == 0).tolist()
    curve = {"step": buckets.step.tolist(), "last_step": buckets.last_step.tolist()}
    curve["count"] = buckets.finite.tolist()
    for name in ("mean", "low", "low_step", "high", "high_step"):
        curve[name] = values = getattr(buckets, name).tolist()
        for index in empty:
            values[index] = None
    faults = np.stack([buckets.not_finite_step, buckets.not_finite], axis=1)
    return curve | {"not_finite": faults[buckets.not_finite > 0].tolist()}


def _gaps(steps: Buckets | None) -> list[list[int]]:
    if steps is None:
        return []
    between = zip(steps.last_step[:-1].tolist(), steps.step[1:].tolist(), strict=True)
    # Where in a bucket its missing steps lie shows only at a closer look.
    sparse = select(steps, steps.finite <= steps.last_step - steps.step)
    edges = [*between, *zip(sparse.step.tolist(), sparse.last_step.tolist(), strict=True)]
    return sorted([before + 1, after - 1] for before, after in edges if after > before + 1)


def _clock(times: Buckets | None) -> dict[str, list[float]]:
    if times is None:
        return {"step": [], TIMESTAMP: []}
    known = extremes(times)
    known = select(known, np.isfinite(known.value))
    return {"step": known.step.tolist(), TIMESTAMP: known.value.tolist()}
