"""Values by step, and their summaries by stretch of steps.

All series lie end to end in one set of arrays, ordered by series and then by step. A loop over the
series would hand the GIL back and forth so often that a busy training thread would starve it.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

_POINTS_AT_ONCE = 2**17
_NO_STEP = np.iinfo(np.int64).max


class Points(NamedTuple):
    series: Array  # indices into a list of names that the caller keeps
    step: Array
    value: Array


class Buckets(NamedTuple):
    """Each sums up one series within an aligned stretch of steps."""

    series: Array
    step: Array  # the first with a value
    last_step: Array
    finite: Array  # how many values are. With none, the next five mean nothing
    mean: Array
    low: Array
    low_step: Array
    high: Array
    high_step: Array
    not_finite: Array
    not_finite_step: Array  # the first


Rows = TypeVar("Rows", Points, Buckets)


def select(rows: Rows, which: Array) -> Rows:
    if which.dtype == bool and which.all():
        return rows
    return type(rows)(*(column[which] for column in rows))


def join(parts: Sequence[Rows]) -> Rows:
    """Of rows with the same series and step, those of a later part come later."""
    if len(parts) == 1:
        return parts[0]
    rows = type(parts[0])(*map(np.concatenate, zip(*parts, strict=True)))
    return select(rows, np.lexsort((rows.step, rows.series)))


def latest(rows: Rows) -> Rows:
    """Keeps the last of those with the same series and step."""
    return select(rows, _changes(rows.series[::-1], rows.step[::-1])[::-1])


def slices(series: Array) -> dict[int, slice]:
    """Where each series lies."""
    starts = np.flatnonzero(_changes(series)).tolist()
    ends = [*starts[1:], len(series)]
    return {int(series[start]): slice(start, end) for start, end in zip(starts, ends, strict=False)}


def as_buckets(points: Points) -> Buckets:
    step, is_finite = points.step, np.isfinite(points.value)
    value = np.where(is_finite, points.value, np.nan)
    return Buckets(
        points.series, step, step, is_finite, value, value, step, value, step, ~is_finite, step
    )


def summarize(points: Points, width: int) -> Buckets:
    """A part at a time, because that takes several times the memory of the points."""
    starts = range(0, len(points.step) or 1, _POINTS_AT_ONCE)
    parts = (Points(*(c[start : start + _POINTS_AT_ONCE] for c in points)) for start in starts)
    return widen(join([widen(as_buckets(part), width) for part in parts]), width)


def extremes(buckets: Buckets) -> Points:
    """The real values that buckets still know: each one's lowest, highest and first NaN."""
    finite, broken = select(buckets, buckets.finite > 0), select(buckets, buckets.not_finite > 0)
    lows = Points(finite.series, finite.low_step, finite.low)
    highs = Points(finite.series, finite.high_step, finite.high)
    faults = Points(broken.series, broken.not_finite_step, np.full(len(broken.step), np.nan))
    return latest(join([lows, highs, faults]))


def widen(buckets: Buckets, width: int) -> Buckets:
    """Merges those that begin within one stretch of `width` steps."""
    starts = np.flatnonzero(_changes(buckets.series, buckets.step // width))
    sizes = np.diff(starts, append=len(buckets.step))

    def first_step(where: Array, steps: Array) -> Array:
        return np.minimum.reduceat(np.where(where, steps, _NO_STEP), starts)

    finite = np.add.reduceat(buckets.finite, starts, dtype=np.int64)
    low, high = np.fmin.reduceat(buckets.low, starts), np.fmax.reduceat(buckets.high, starts)
    # Weighted before they are added, so that the sum of huge values stays finite.
    shares = buckets.mean * (buckets.finite / np.maximum(finite, 1).repeat(sizes))
    with np.errstate(over="ignore", invalid="ignore"):
        mean = np.add.reduceat(np.where(buckets.finite, shares, 0.0), starts).clip(low, high)
    return Buckets(
        buckets.series[starts],
        buckets.step[starts],
        np.maximum.reduceat(buckets.last_step, starts),
        finite,
        mean,
        low,
        first_step(buckets.low == low.repeat(sizes), buckets.low_step),
        high,
        first_step(buckets.high == high.repeat(sizes), buckets.high_step),
        np.add.reduceat(buckets.not_finite, starts, dtype=np.int64),
        first_step(buckets.not_finite, buckets.not_finite_step),
    )


def _changes(*columns: Array) -> Array:
    """True for the first row, and for each that differs from the one before."""
    changes = np.ones(len(columns[0]), bool)
    changes[1:] = np.logical_or.reduce([column[1:] != column[:-1] for column in columns])
    return changes
