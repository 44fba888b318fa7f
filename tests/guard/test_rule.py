import math
import random

import pytest

from tests.guard.curves import alternating, falling, overflowed, raised, warm_restarts
from trainmon.guard.rule import OVERFLOWS, Rule

STEPS = 3000
CURVE = falling(STEPS)


def changes(curve, batch=lambda: 1):
    """The onset at each alarm, and None at each recovery."""
    rule, found, start = Rule(), [], 0
    while start < len(curve):
        values = curve[start : start + batch()]
        for _ in rule.follow(range(start + 1, start + len(values) + 1), values):
            found.append(rule.since_step if rule.has_diverged else None)
        start += len(values)
    return found


HEALTHY = {
    "falling": CURVE,
    "noisy": falling(STEPS, noise=1),
    "constant": [0.5] * STEPS,
    "rising by design": [math.log(step + 1) + value / 9 for step, value in enumerate(CURVE)],
    "a spike": raised(CURVE, 1000, 1012, by=1e6),
    "a lone overflow": overflowed(CURVE, 1000, 1000),
    "a few overflows": overflowed(CURVE, 1000, 998 + OVERFLOWS),
    "an overflow in each ten": [math.inf if n % 10 == 9 else v for n, v in enumerate(CURVE)],
    "never finite": [math.inf] * STEPS,
    "not finite at first": overflowed(CURVE, 1, 500),
    "warm restarts": warm_restarts(STEPS),
    **{f"tasks in turns of {turn}": alternating(STEPS, turn) for turn in (1, 7, 25, 50)},
}


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_curve_raises_no_alarm(name):
    assert changes(HEALTHY[name]) == []


@pytest.mark.parametrize("spoil", [raised, overflowed])
@pytest.mark.parametrize(("scale", "offset"), [(1, 0), (1e-9, 0), (1e9, 0), (1, -100), (1, 1e4)])
def test_the_onset_and_the_recovery_do_not_depend_on_scale_or_sign(spoil, scale, offset):
    curve = [scale * value + offset for value in spoil(CURVE, 1000, 1200)]
    assert changes(curve) == [1000, None]


def test_of_long_turns_at_a_harder_task_only_the_first_passes_for_a_blow_up():
    assert changes(alternating(STEPS, 200)) == [201, None]


def test_a_blow_up_that_ends_in_nan_keeps_its_onset():
    assert changes(overflowed(raised(CURVE, 1000, by=1e9), 1006)) == [1000]


def test_the_way_in_which_values_come_in_batches_changes_nothing():
    for seed in range(20):
        rng = random.Random(seed)
        curve = overflowed(raised(falling(STEPS, seed), 700, 900), 2000, 2010)
        expected = changes(curve)
        assert len(expected) == 4
        assert changes(curve, lambda rng=rng: rng.choice([1, 3, 50, 4096])) == expected


def test_its_memory_grows_only_with_the_logarithm_of_the_run():
    rule = Rule()
    for first in range(0, 10**6, STEPS):
        list(rule.follow(range(first, first + STEPS), CURVE[-100:] * 30))
    assert len(rule.baseline.stretches) < 250
