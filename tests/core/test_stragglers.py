import random

import pytest

from trainmon.core.stragglers import Report, Stragglers

HOSTS = ["a", "b", "c", "d"]
IDLE = Report(training=True, step_seconds=1.0)


def test_the_share_of_moments_behind_gives_the_lag_though_steps_look_alike():
    stragglers, rng = Stragglers(HOSTS, per_rank=False), random.Random(0)
    for step in range(1000):
        moment = rng.random()
        arrivals = [0.3, 0.3, 0.9, 0.3]  # into a step of 1 s
        rows = [IDLE._replace(steps=step, collectives=step + (moment > at)) for at in arrivals]
        ranks = stragglers.add(rows)
    assert (ranks.slowest.rank, ranks.slowest.host) == (2, "c")
    assert ranks.slowest.lag_seconds == pytest.approx(0.6, abs=0.1)
    assert ranks.each == ()


def test_the_spread_of_data_waits():
    stragglers = Stragglers(HOSTS, per_rank=True)
    for step in range(1, 10):
        rows = [IDLE._replace(steps=step, data_seconds=step * w) for w in (0.1, 0.5, 0.2, 0.2)]
        ranks = stragglers.add(rows)
    spread = (
        ranks.data_wait_min_seconds,
        ranks.data_wait_median_seconds,
        ranks.data_wait_max_seconds,
    )
    assert spread == pytest.approx((0.1, 0.2, 0.5))
    assert ranks.slowest.rank == 1
    assert [rank.lag_seconds for rank in ranks.each] == pytest.approx([0, 0.3, 0, 0])


def test_the_ends_of_a_pipeline_are_not_behind_its_middle():
    stragglers = Stragglers(HOSTS, per_rank=False)
    for step in range(5, 50):
        rows = [IDLE._replace(steps=step, collectives=step * sends) for sends in (2, 4, 4, 2)]
        ranks = stragglers.add(rows)
    assert ranks.slowest.lag_seconds == 0


def test_a_rank_that_is_saving_is_no_straggler():
    rows = [IDLE, IDLE._replace(training=False, collectives=-5)]
    assert Stragglers(HOSTS[:2], per_rank=False).add(rows) is None


def settled(*changes):
    """The lags of ranks that keep giving these reports."""
    stragglers = Stragglers(HOSTS[: len(changes)], per_rank=True)
    for _ in range(3):
        ranks = stragglers.add([IDLE._replace(**change) for change in changes])
    return [rank.lag_seconds for rank in ranks.each]


def test_a_lower_clock_is_a_lag_only_under_throttling_and_only_while_the_gpu_works():
    full, half = {"clock_ratio": 1.0}, {"clock_ratio": 0.5}
    hot = half | {"throttle_reasons": ["hw_thermal_slowdown"]}
    assert settled(full, hot, full) == pytest.approx([0, 0.5, 0])
    assert settled(full, hot | {"utilization_ratio": 0.1}) == pytest.approx([0, 0.05])
    assert settled(full, half) == settled(hot, hot) == settled({}, hot) == [0, 0]
    assert settled({"clock_ratio": 0.0}, hot) == [0, 0]


def test_optimizers_are_compared_only_where_they_do_the_same_work():
    quick = {"optimizer_seconds": 0.01, "optimizer_parameters": 100}
    slow = quick | {"optimizer_seconds": 0.04}
    assert settled(quick, {}, slow) == pytest.approx([0, 0, 0.75])
    assert settled(quick, slow | {"optimizer_parameters": 400}) == [0, 0]


@pytest.mark.parametrize(("starved", "lag"), [(None, 0.6), (0.6, 0.6), (0.0, 0.0)])
@pytest.mark.slow
def test_a_host_that_is_behind_by_a_wait_that_its_gpu_hides_is_no_straggler(starved, lag):
    stragglers = Stragglers(HOSTS[:3], per_rank=False)
    for step in range(1, 1000):
        row = IDLE._replace(steps=step, timed_steps=step, collectives=step, starved_seconds=0.0)
        waiting = row._replace(
            collectives=step - (step % 5 < 3),
            data_seconds=0.6 * step,
            starved_seconds=starved and starved * step,
        )
        ranks = stragglers.add([row, waiting, row])
    assert ranks.slowest.lag_seconds == pytest.approx(lag, abs=0.02)
