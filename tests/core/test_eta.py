import json
import math
import pickle
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from trainmon.core.eta import Eta, Forecast
from trainmon.core.intervals import parse_every


class Run:
    """A forecast, and the step that it has been fed up to."""

    def __init__(self):
        self.forecast, self.step = Forecast(), 0

    def train(self, steps, seconds=1.0):
        return self.feed([seconds] * steps)

    def feed(self, durations):
        self.forecast.add_steps(durations)
        self.step += len(durations)
        return self

    def pause(self, kind, seconds):
        self.forecast.add_pause(kind, seconds, self.step)
        return self

    def pause_at(self, steps, kind, seconds):
        for step in steps:
            self.train(step - self.step).pause(kind, seconds)
        return self

    def resume(self):
        state = json.loads(json.dumps(self.forecast.state_dict(), allow_nan=False))
        self.forecast = Forecast()
        self.forecast.load_state_dict(state)
        return self

    def eta(self, total=1000, *, epoch=None, save="", evaluate="", save_in=None, evaluate_in=None):
        return self.forecast.estimate(
            step=self.step,
            total_steps=total,
            steps_per_epoch=epoch,
            save_every=parse_every(save),
            eval_every=parse_every(evaluate),
            save_due_in=save_in,
            eval_due_in=evaluate_in,
        )


def jitter(steps, sigma, seed=0):
    rng = random.Random(seed)
    return [rng.lognormvariate(-(sigma**2) / 2, sigma) for _ in range(steps)]


def width(eta):
    return (eta.high_seconds - eta.low_seconds) / eta.seconds


def test_a_steady_run_is_exact():
    assert Run().train(20).eta(100).seconds == 80


@pytest.mark.parametrize("step", [100, 120])
def test_nothing_is_left_at_the_end_of_the_plan_or_past_it(step):
    assert Run().train(step).pause("save", 5).eta(100) == Eta(0, 0, 0)


@pytest.mark.parametrize(
    ("seconds", "warm_up_steps"),
    [(120, 1), (5, 6), (2, 10), (0.25, 40), (0.05, 100), (1 / 512, 512)],
)
def test_the_first_eta_comes_one_step_after_warm_up(seconds, warm_up_steps):
    run = Run().train(warm_up_steps, seconds)
    assert run.eta() is None
    assert run.train(1, seconds).eta().seconds == pytest.approx((1000 - run.step) * seconds)


def test_a_slow_first_step_is_left_out_also_after_a_resume():
    run = Run()
    for left in 989, 978:
        assert run.train(1, 120).eta() is None
        assert run.train(10).eta().seconds == left
        run.resume()


def test_one_stall_is_not_expected_again():
    assert Run().train(200).train(1, 600).train(299).eta().seconds == 500


def test_spikes_that_recur_are_expected_again():
    run = Run().feed(([11.0] + [1.0] * 49) * 20)
    assert run.eta(2000).seconds == pytest.approx(1200, rel=0.02)


@pytest.mark.parametrize("seconds", [0.5, 2])
def test_a_lasting_change_of_pace_is_followed(seconds):
    eta = Run().train(400).train(100, seconds).eta()
    assert eta.seconds == pytest.approx(500 * seconds, rel=0.02)


def test_a_slowdown_that_has_passed_weighs_no_more_than_its_share():
    assert 500 <= Run().train(200).train(50, 2).train(250).eta().seconds <= 550


def test_a_slowing_drift_is_extrapolated():
    durations = [1 + step / 2000 for step in range(1000)]
    assert Run().feed(durations[:500]).eta().seconds == pytest.approx(sum(durations[500:]), 0.005)


def test_a_speed_up_is_not_extrapolated_below_what_was_seen():
    eta = Run().feed([2 - step / 500 for step in range(500)]).eta()
    assert eta.seconds == pytest.approx(500, rel=0.05)


@pytest.mark.parametrize("chunk", [1, 7, 1024])
def test_the_grouping_of_steps_does_not_matter(chunk):
    durations, run = jitter(5000, 0.3), Run()
    for start in range(0, len(durations), chunk):
        run.feed(durations[start : start + chunk])
    assert vars(run.eta(9000)) == pytest.approx(vars(Run().feed(durations).eta(9000)))


def test_memory_does_not_grow():
    run, sizes = Run(), []
    for _ in range(2000):
        run.train(1000).pause("save", 1.0)
        sizes.append(len(pickle.dumps(run.forecast)))
    assert max(sizes[1000:]) < 1.05 * max(sizes[:100])


@pytest.mark.parametrize("measured", [[500], [100, 200, 300, 400, 500]])
def test_scheduled_evaluations_are_counted(measured):
    assert Run().pause_at(measured, "evaluate", 30).eta(evaluate="100 steps").seconds == 650


def test_a_cold_first_evaluation_is_left_out():
    run = Run().pause_at([400], "evaluate", 2000).pause_at([500], "evaluate", 30)
    assert run.eta(evaluate="100 steps").seconds == 650


def test_pauses_at_one_step_add_up():
    run = Run().pause_at([500, 500], "evaluate", 15)
    assert run.eta(evaluate="100 steps").seconds == 650


@pytest.mark.parametrize(
    ("every", "epoch", "count"),
    [
        ("300 steps", None, 2),
        ("100 steps, 250 steps", None, 6),
        ("100 steps, 1 epoch", 100.0, 5),
        ("2 epochs", 125.0, 2),
        ("1 epoch", 1000 / 6, 3),
        ("1 epoch", 0.5, 500),
        ("1 epoch", None, 0),
    ],
)
def test_an_action_fires_once_at_a_step(every, epoch, count):
    run = Run().pause_at([500], "evaluate", 30)
    assert run.eta(evaluate=every, epoch=epoch).seconds == 500 + 30 * count


@pytest.mark.parametrize(("every", "count"), [("250 steps", 2), ("300 steps", 3), ("", 1)])
def test_the_run_ends_with_one_save(every, count):
    assert Run().pause_at([500], "save", 10).eta(save=every).seconds == 500 + 10 * count


@given(
    timer=st.integers(1, 400),
    period=st.none() | st.integers(1, 700),
    due_in=st.integers(-5, 400),
    total=st.integers(501, 1500),
)
def test_saves_are_counted_as_a_loop_would_make_them(timer, period, due_in, total):
    saves, wait = 0, due_in
    for step in range(501, total + 1):
        wait -= 2
        if wait <= 0 or (period and step % period == 0) or step == total:
            saves, wait = saves + 1, timer
    every = [f"{timer}s", f"{period} steps" if period else ""]
    eta = Run().train(500, 2).pause("save", 10).eta(total, save=every, save_in=due_in)
    assert eta.seconds == 2 * (total - 500) + 10 * saves


def test_the_save_timer_runs_during_evaluations():
    run = Run().pause_at([500], "evaluate", 100).pause("save", 10)
    eta = run.eta(evaluate="100 steps", save="200s", save_in=200)
    assert eta.seconds == 500 + 5 * 100 + 5 * 10


@pytest.mark.parametrize("kind", ["evaluate", "save", "other"])
@pytest.mark.parametrize("seen", [[200, 400], [0, 200, 400], [200, 400, 430]])
def test_the_rhythm_of_a_loop_with_its_own_schedule_is_inferred(kind, seen):
    run = Run().pause_at(seen, kind, 30)
    assert run.train(500 - run.step).eta().seconds == 500 + 3 * 30


@pytest.mark.parametrize("seen", [[10], [490, 493], [100, 130, 480], [20, 40, 60]])
def test_pauses_without_a_rhythm_that_holds_are_not_expected_again(seen):
    run = Run().pause_at(seen, "evaluate", 30)
    assert run.train(500 - run.step).eta().seconds == 500


@pytest.mark.parametrize(("kind", "count"), [("evaluate", 9), ("other", 9), ("save", 1)])
def test_work_after_the_first_epoch_is_expected_after_each(kind, count):
    assert Run().pause_at([100], kind, 30).eta(epoch=100.0).seconds == 900 + 30 * count


def test_logging_counts_as_step_time_and_does_not_hide_the_ends_of_epochs():
    run = Run()
    while run.step < 500:
        run.train(1).pause("other", 0.25)
        if run.step % 100 == 0:
            run.pause("other", 30)
    assert run.eta().seconds == pytest.approx(500 * 1.25 + 5 * 30, rel=0.001)


def test_the_interval_is_narrow_on_a_steady_run_and_wide_on_an_erratic_one():
    assert 0 < width(Run().train(500).eta()) < 0.025
    assert width(Run().feed(jitter(500, 1)).eta()) > 0.3


def test_an_evaluation_not_yet_measured_widens_only_the_late_end():
    run = Run().train(50)
    plain, scheduled = run.eta(), run.eta(evaluate="100 steps")
    assert (scheduled.seconds, scheduled.low_seconds) == (950, plain.low_seconds)
    assert scheduled.high_seconds > plain.high_seconds + 100


@given(
    st.lists(
        st.tuples(
            st.integers(0, 300),
            st.sampled_from([0.0, 1e-6, 0.5, 40.0, 1e5]),
            st.sampled_from(["evaluate", "save", "other", "resume"]),
            st.sampled_from([0.0, 0.5, 1e4]),
        ),
        max_size=20,
    ),
    st.sampled_from(["", "1ms", "7 steps, 1 epoch, 1h"]),
    st.sampled_from([None, 0.0, 0.3, 100.0]),
)
def test_any_history_gives_an_ordered_interval(history, every, epoch):
    run = Run()
    for steps, seconds, kind, pause in history:
        run.train(steps, seconds)
        run.resume() if kind == "resume" else run.pause(kind, pause)
        if eta := run.eta(3000, save=every, evaluate=every, epoch=epoch):
            assert 0 <= eta.low_seconds <= eta.seconds <= eta.high_seconds < math.inf


@pytest.mark.parametrize("seconds", [0.5, 0.98, 1.02, 3])
def test_a_resume_on_other_hardware_is_right_at_once(seconds):
    run = Run().train(500).resume().train(1, 120).train(10, seconds)
    assert run.eta().seconds == pytest.approx(489 * seconds)


def test_a_resume_on_the_same_hardware_keeps_the_better_known_pace():
    run = Run().train(500).resume().resume().train(1, 120).feed([0.92, 1.12] * 5)
    assert run.eta().seconds == pytest.approx(489, rel=0.001)


def test_an_erratic_past_keeps_the_interval_wide_after_a_resume():
    assert width(Run().feed(jitter(500, 1)).resume().train(20).eta()) > 0.3


def test_the_cost_and_rhythm_of_pauses_carry_across_a_resume():
    run = Run().pause_at([200, 400], "evaluate", 30).resume().train(100)
    assert run.eta().seconds == 500 + 3 * 30


def test_two_new_measurements_replace_the_cost_from_before_a_resume():
    run = Run().pause_at([100, 200, 300], "evaluate", 5).resume()
    assert run.pause_at([400, 500], "evaluate", 30).eta(evaluate="100 steps").seconds == 650


def test_an_empty_state_means_nothing_learned():
    run = Run().pause_at([400], "evaluate", 30)
    run.forecast.load_state_dict({})
    assert run.eta() is None
    assert run.train(100).eta(evaluate="100 steps").seconds == 500


BAD_NUMBERS = [None, "1", True, -1, math.nan, math.inf, 10**400, [1]]


@pytest.mark.parametrize(
    "state",
    [
        None,
        [],
        {"unknown": 1},
        {"pace": None},
        {"pace": {"steps": 1}},
        {"pace": {"steps": 1.5, "seconds": 1, "spread": 0}},
        {"save": {"seconds": 1, "steps": "12"}},
        {"save": {"seconds": 1, "steps": [1] * 1000}},
        *({"pace": {"steps": 1, "seconds": bad, "spread": 0}} for bad in BAD_NUMBERS),
        *({"other": {"seconds": 1, "steps": [bad]}} for bad in BAD_NUMBERS),
    ],
)
def test_a_damaged_state_is_refused_and_changes_nothing(state):
    run = Run().pause_at([500], "evaluate", 30)
    with pytest.raises(ValueError, match="the ETA's"):
        run.forecast.load_state_dict(state)
    assert run.eta(evaluate="100 steps").seconds == 650


def test_estimating_changes_nothing():
    run = Run().feed(jitter(500, 0.3)).pause("save", 3)
    before = pickle.dumps(run.forecast)
    run.eta(save="1m", save_in=5)
    assert pickle.dumps(run.forecast) == before
