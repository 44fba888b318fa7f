import json
import math
import sys

import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from pydantic import TypeAdapter

from trainmon.core.status import Event, Status
from trainmon.server import chart_points
from trainmon.server.chart_points import MAX_POINTS, ChartPoints, Excerpt


def status(step=0, **fields):
    known = {"name": "run", "run_id": "1", "host": "node", "timestamp_seconds": 0.0}
    return Status(**known, phase="compute", step=step, elapsed_seconds=float(step), **fields)


def chart_of(losses):
    chart = ChartPoints()
    for step, loss in enumerate(losses, 1):
        chart.add(status(step, scalars={"loss": loss}))
    return chart


def read(chart, start=0):
    data = json.loads(chart.excerpt_json(start), parse_constant=pytest.fail)
    return TypeAdapter(Excerpt).validate_python(data)


def test_a_reading_keeps_what_is_known_and_leaves_out_the_rest():
    chart = ChartPoints()
    chart.add(status(7, seconds_per_step=0.5, phase_seconds={"data": 7.0}))
    assert json.loads(chart.excerpt_json())["points"] == [
        {
            "step": 7,
            "elapsed_seconds": 7.0,
            "phase_seconds": {"data": 7.0},
            "pace": {"seconds_per_step": [0.5, 0.5, 0.5, 1, 0]},
            "scalars": {},
        }
    ]


def test_a_long_run_is_covered_evenly_from_start_to_end():
    readings = 8 * MAX_POINTS + 3
    excerpt = read(chart_of([1.0] * readings))
    assert excerpt.readings_per_point == 16
    assert [point.step for point in excerpt.points] == [*range(16, readings, 16), readings]


def test_one_spike_and_one_nan_outlast_thinning():
    losses = [1.0] * (8 * MAX_POINTS)
    losses[10], losses[100] = 81.0, math.nan
    spreads = {point.step: point.scalars["loss"] for point in read(chart_of(losses)).points}
    assert {step: (s.mean, s.high) for step, s in spreads.items() if s.high > 1} == {
        16: (pytest.approx(11.0), 81.0)
    }
    assert [step for step, spread in spreads.items() if spread.not_finite] == [104]


@given(st.lists(st.floats(), min_size=1, max_size=40))
@example([sys.float_info.max] * 40)
@example([math.nan, math.nan, math.inf, 1.0, 2.0, -math.inf, 3.0, 4.0, 5.0])
def test_every_point_sums_up_exactly_its_own_readings(losses):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(chart_points, "MAX_POINTS", 4)
        excerpt = read(chart_of(losses))
    size = excerpt.readings_per_point
    stretches = [losses[start : start + size] for start in range(0, len(losses), size)]
    assert len(excerpt.points) <= 4
    for point, stretch in zip(excerpt.points, stretches, strict=True):
        spread, finite = point.scalars["loss"], list(filter(math.isfinite, stretch))
        assert (spread.finite, spread.not_finite) == (len(finite), len(stretch) - len(finite))
        assert (spread.low, spread.high) == (min(finite, default=None), max(finite, default=None))
        assert spread.low <= spread.mean <= spread.high if finite else spread.mean is None


def test_a_reader_who_asks_only_for_the_news_ends_up_with_the_whole(monkeypatch):
    monkeypatch.setattr(chart_points, "MAX_POINTS", 4)
    chart, points, size = ChartPoints(), [], 1
    for step in range(1, 40):
        chart.add(status(step, scalars={"loss": float(step)}))
        start = max(len(points) - 1, 0) if read(chart).readings_per_point == size else 0
        news = read(chart, start)
        points[start:], size = news.points, news.readings_per_point
        assert points == read(chart_of(map(float, range(1, step + 1)))).points


def test_a_scalar_that_appears_late_has_no_invented_past():
    chart = chart_of([1.0] * (MAX_POINTS + 1))
    chart.add(status(MAX_POINTS + 2, scalars={"accuracy": 0.5}))
    *earlier, last = read(chart).points
    assert {name for point in earlier for name in point.scalars} == {"loss"}
    assert {name: s.mean for name, s in last.scalars.items()} == {"loss": 1.0, "accuracy": 0.5}


@pytest.mark.parametrize("name", ['"}]}', "", "损失", "\udc80"])
def test_any_string_is_a_name(name):
    chart = ChartPoints()
    chart.add(status(scalars={name: 1.0}))
    [point] = json.loads(chart.excerpt_json().encode())["points"]
    assert list(point["scalars"]) == [name]


def test_a_falling_step_drops_the_points_that_it_undoes():
    chart = chart_of([1.0, 1.0, 9.0, 9.0])
    chart.add(status(2, scalars={"loss": 1.0}))
    assert ([point.step for point in read(chart).points], read(chart).rollbacks) == ([1, 2, 2], 1)


def test_a_rollback_between_two_readings_drops_them_once(monkeypatch):
    monkeypatch.setattr(chart_points, "MAX_POINTS", 4)
    chart = chart_of([1.0, 1.0, 9.0, 9.0, 9.0])
    for step in (6, 7, 8):
        chart.add(status(step, scalars={"loss": 2.0}, events=(Event("rollback", 3, 1.0, ""),)))
    found = [(point.step, point.scalars["loss"].high) for point in read(chart).points]
    assert (found, read(chart).rollbacks) == ([(2, 1.0), (7, 2.0), (8, 2.0)], 1)
