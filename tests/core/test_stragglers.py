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
