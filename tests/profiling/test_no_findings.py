"""Slow steps under the profiler are no guide to anything."""

from tests.loop.conftest import train, warnings  # noqa: F401
from tests.profiling.support import ask
from trainmon.loop.snapshot import report


def test_the_window_the_grace_period_and_the_patience(recorder, clock, train, warnings):  # noqa: F811
    with recorder(grace_period="30s", stall_after="60s", window=10, save=lambda step: None) as rec:
        train(rec, 9, samples=4)
        request = ask(rec, steps=20)
        train(rec, 1, samples=4)
        train(rec, 20, seconds=50, samples=8)
        status = rec.status()
        assert (request().state, status.samples, status.counters.step_seconds) == (
            "done",
            200,
            1010,
        )
        assert (status.step_max_seconds, status.samples_per_second, warnings()) == (1, 4, [])
        clock.advance(61)
        assert rec.status().stalled


def test_no_rank_is_compared_with_the_others_meanwhile(recorder, train):  # noqa: F811
    with recorder() as rec:
        ask(rec, steps=2)
        reports = []
        for seconds in (1, 9, 9):
            train(rec, 1, seconds)
            reports.append(report(rec._run))
    assert [(r.training, r.step_seconds) for r in reports] == [(False, 1), (False, 1), (True, 1)]


def test_they_are_no_slowdown(recorder, train):  # noqa: F811
    with recorder() as rec:
        train(rec, 100)
        ask(rec, steps=100)
        train(rec, 1)
        train(rec, 100, seconds=3)
        train(rec, 100)
    assert [event.text for event in rec.status().events if event.kind == "finding"] == []
