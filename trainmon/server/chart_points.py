"""This process's part of the run in a few hundred points, which stand in for a history."""

import json
import math
import secrets
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from trainmon.core.status import Phase, Status

MAX_POINTS = 240  # even, so that the points merge in pairs
PACE_FIELDS = ("seconds_per_step", "samples_per_second", "tokens_per_second")


class Spread(NamedTuple):
    """One figure: low, mean and high of its finite readings, then how many were and were not."""

    low: float | None
    mean: float | None
    high: float | None
    finite: int
    not_finite: int


@dataclass(frozen=True)
class Point:
    """A stretch of the run. The step and the times are the totals at its end."""

    step: int
    elapsed_seconds: float
    phase_seconds: Mapping[Phase, float]
    pace: Mapping[str, Spread]
    scalars: Mapping[str, Spread]

    @cached_property
    def as_json(self) -> str:
        """Cached, because encoding every point for each reader would hold the GIL too long."""
        return json.dumps(vars(self), separators=(",", ":"))


@dataclass(frozen=True)
class Excerpt:
    """The points from `start` on. Only the last changes, until either of the counts does."""

    history_id: str  # no other server has it, not even this run's after a restart
    readings_per_point: int
    rollbacks: int  # that have taken points away
    points: list[Point]


class ChartPoints:
    """Each point covers as many readings as the next. When they grow too many, pairs merge."""

    def __init__(self) -> None:
        self.id = secrets.token_hex(8)
        self._readings = 0
        self.readings_per_point = 1
        self.rollbacks = 0
        self._rolled_back_at = -math.inf
        self.points: tuple[Point, ...] = ()  # immutable, so that a shallow copy is a snapshot

    def add(self, status: Status) -> None:
        self._drop_undone(status)
        point = _read(status)
        earlier = self.points
        if self._readings % self.readings_per_point:
            earlier, point = earlier[:-1], _join(earlier[-1], point)
        elif len(earlier) == MAX_POINTS:
            earlier = tuple(map(_join, earlier[::2], earlier[1::2]))
            self.readings_per_point *= 2
        self.points = *earlier, point
        self._readings += 1

    def excerpt_json(self, start: int = 0) -> str:
        """An `Excerpt`, as strict JSON."""
        points = ",".join(point.as_json for point in self.points[start:])
        counts = f'"readings_per_point":{self.readings_per_point},"rollbacks":{self.rollbacks}'
        return f'{{"history_id":"{self.id}",{counts},"points":[{points}]}}'

    def _drop_undone(self, status: Status) -> None:
        """The step alone would not do: between two readings, it may fall and pass its old place."""
        last_kept = status.step
        for event in status.events:
            if event.kind == "rollback" and event.timestamp_seconds > self._rolled_back_at:
                last_kept = min(last_kept, event.step)
                self._rolled_back_at = event.timestamp_seconds
        if self.points and self.points[-1].step > last_kept:
            self.points = tuple(point for point in self.points if point.step <= last_kept)
            self._readings = len(self.points) * self.readings_per_point
            self.rollbacks += 1


def _read(status: Status) -> Point:
    pace = {name: getattr(status, name) for name in PACE_FIELDS}
    return Point(
        status.step,
        status.elapsed_seconds,
        status.phase_seconds,
        {name: spread_of(value) for name, value in pace.items() if value is not None},
        {name: spread_of(value) for name, value in status.scalars.items()},
    )


def spread_of(value: float) -> Spread:
    if math.isfinite(value):
        return Spread(value, value, value, finite=1, not_finite=0)
    return Spread(None, None, None, finite=0, not_finite=1)


def _join(early: Point, late: Point) -> Point:
    pace, scalars = _join_by_name(early.pace, late.pace), _join_by_name(early.scalars, late.scalars)
    return replace(late, pace=pace, scalars=scalars)


def _join_by_name(early: Mapping[str, Spread], late: Mapping[str, Spread]) -> dict[str, Spread]:
    joined = dict(early)
    for name, spread in late.items():
        joined[name] = join_spreads(early[name], spread) if name in early else spread
    return joined


def join_spreads(a: Spread, b: Spread) -> Spread:
    finite, not_finite = a.finite + b.finite, a.not_finite + b.not_finite
    if a.low is None or a.mean is None or a.high is None:
        return Spread(b.low, b.mean, b.high, finite, not_finite)
    if b.low is None or b.mean is None or b.high is None:
        return Spread(a.low, a.mean, a.high, finite, not_finite)
    low, high = min(a.low, b.low), max(a.high, b.high)
    mean = a.mean * (a.finite / finite) + b.mean * (b.finite / finite)
    # Rounding can carry the mean past its bounds, and a huge one to infinity.
    return Spread(low, min(max(mean, low), high), high, finite, not_finite)
