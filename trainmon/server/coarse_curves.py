"""The points in memory in the shape of the history's curves, so that the page knows one shape."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import reduce
from itertools import groupby
from typing import Any

from trainmon.server.chart_points import ChartPoints, Point, Spread, join_spreads, spread_of

_COLUMNS = ("step", "last_step", "count", "mean", "low", "low_step", "high", "high_step")


def coarse_curves(
    chart: ChartPoints,
    started_timestamp_seconds: float,
    *,
    points: int,
    names: Sequence[str] | None,
    first: int | None,
    last: int | None,
    width: int | None,
) -> dict[str, Any]:
    """Each point stands at the step that it ends with, and counts readings in place of steps."""
    whole = chart.points
    kept = [p for p in whole if p.step >= (first or 0) and (last is None or p.step <= last)]
    width = width or _width(kept, points)
    readings = defaultdict(list)
    for point in kept:
        for name, spread in _figures(point):
            readings[name].append((point.step, spread))
    clock = {point.step: started_timestamp_seconds + point.elapsed_seconds for point in kept}
    return {
        "width": width,
        "first_step": whole[0].step if whole else None,
        "last_step": whole[-1].step if whole else None,
        "revision": f"memory {chart.readings_per_point} {chart.rollbacks}",
        "names": list(readings),
        "gaps": [],
        "clock": {"step": list(clock), "timestamp_seconds": list(clock.values())},
        "series": {
            name: _series(readings[name], width)
            for name in readings
            if names is None or name in names
        },
    }


def _width(kept: Sequence[Point], buckets: int) -> int:
    width = 1
    while kept and kept[-1].step // width - kept[0].step // width >= buckets:
        width *= 2
    return width


def _figures(point: Point) -> Iterator[tuple[str, Spread]]:
    for name, spread in point.scalars.items():
        yield f"scalars/{name}", spread
    for name, spread in point.pace.items():
        yield "step_seconds" if name == "seconds_per_step" else name, spread
    for phase, seconds in point.phase_seconds.items():
        yield f"phase_seconds/{phase}", spread_of(seconds)


def _series(readings: Sequence[tuple[int, Spread]], width: int) -> dict[str, list[Any]]:
    rows, not_finite = [], []
    for _, bucket in groupby(readings, lambda reading: reading[0] // width):
        steps, spreads = zip(*bucket, strict=True)
        low, mean, high, count, faults = reduce(join_spreads, spreads)
        low_step = steps[[spread.low for spread in spreads].index(low)] if count else None
        high_step = steps[[spread.high for spread in spreads].index(high)] if count else None
        rows.append((steps[0], steps[-1], count, mean, low, low_step, high, high_step))
        if faults:
            first = [spread.not_finite > 0 for spread in spreads].index(True)
            not_finite.append([steps[first], faults])
    columns = dict(zip(_COLUMNS, map(list, zip(*rows, strict=True)), strict=True))
    return columns | {"not_finite": not_finite}
