"""When the two findings open and close, on a fake clock."""

import json
import math
import random
import re

import pytest

from tests.diagnosis.support import feed, findings, told
from trainmon.diagnosis.rule import Rule
from trainmon.diagnosis.stretch import Stretch


def test_a_slowdown_says_how_much_since_when_where_and_what_it_costs(recorder, train):
    with recorder(total_steps=10_000) as rec:
        train(rec, 500)
        assert findings(rec) == {}
        train(rec, 150, 1.5)
        finding = findings(rec)["slowed"]
    assert finding.since_step == 501
    facts, advice = finding.message.split("; ")
    assert facts == (
        "Since step 501, a step takes 1.5s in place of 1s (50% longer, mostly in the phase "
        "'compute'), which delays the finish by 1h 17m"
    )
    assert advice == "nothing that trainmon measures explains it, so run `trainmon profile`."


@pytest.mark.parametrize("seconds", [0.002, 0.3, 40])
def test_the_onset_is_found_whatever_a_step_takes(recorder, train, seconds):
    steps = max(200, round(45 / seconds))
    with recorder() as rec:
        train(rec, steps, seconds)
        train(rec, steps // 2, 2 * seconds)
        finding = findings(rec)["slowed"]
    assert abs(finding.since_step - (steps + 1)) <= steps / 50
    assert "which costs 30 minutes in each hour" in finding.message


def test_it_stays_open_for_as_long_as_it_lasts_and_is_told_once(recorder, train, warnings):
    with recorder() as rec:
        train(rec, 300)
        train(rec, 3000, 2)
        assert findings(rec)["slowed"].since_step == 301
        train(rec, 600)
        assert findings(rec) == {}
        train(rec, 2000)
    opened, closed = told(rec)
    assert warnings() == [opened]
    assert closed == "Back at the usual pace after the slowdown that began at step 301"


def test_the_end_of_a_run_closes_both_and_is_no_recovery(recorder, clock):
    with recorder(total_steps=600) as rec:
        feed(rec, clock, [0] * 300 + [1] * 299)
        assert list(findings(rec)) == ["slowed", "input_bound"]
        feed(rec, clock, [1])
    assert (findings(rec), len(told(rec))) == ({}, 2)


def test_stalls_that_keep_coming_are_a_slowdown(recorder, train):
    with recorder() as rec:
        train(rec, 4000)
        for _ in range(12):
            train(rec, 299)
            train(rec, 1, 250)
        assert 3700 < findings(rec)["slowed"].since_step < 4400


def test_a_pace_that_creeps_up_is_found(recorder, train):
    with recorder() as rec:
        for tenth in range(10, 19):
            train(rec, 1000, tenth / 10)
        assert "slowed" in findings(rec)


def wander(generator):
    level = 0.0
    while True:
        level = 0.9 * level + generator.gauss(0, 0.04)
        yield math.exp(level)


QUIET = {
    "a quarter slower": lambda g: [1] * 500 + [1.25] * 1500,
    "a long first step and a warm-up": lambda g: [200] + [3] * 50 + [1] * 1000,
    "a few quick steps first": lambda g: [0.1] * 30 + [1] * 1000,
    "one long stall": lambda g: [1] * 500 + [280] + [1] * 500,
    "a bad minute in a long run": lambda g: [1] * 3000 + [3] * 20 + [1] * 500,
    "a slow start to each epoch": lambda g: ([60] + [1] * 99) * 30,
    "two tasks in turn": lambda g: ([1] * 15 + [2] * 15) * 100,
    "uneven batches": lambda g: [g.lognormvariate(0, 0.5) for _ in range(3000)],
    "uneven long steps": lambda g: [30 * g.lognormvariate(0, 0.2) for _ in range(500)],
    "a pace that wanders far": lambda g: [
        s**2 for s, _ in zip(wander(g), range(3000), strict=False)
    ],
    "a pace that wanders": lambda g: [s for s, _ in zip(wander(g), range(3000), strict=False)],
}


@pytest.mark.parametrize("name", QUIET)
@pytest.mark.slow
def test_ordinary_noise_raises_nothing(recorder, train, name):
    with recorder(history=False) as rec:
        for seconds in QUIET[name](random.Random(0)):
            train(rec, 1, seconds)
    assert told(rec) == []


@pytest.mark.parametrize("unit", ["samples", "tokens"])
def test_steps_that_do_more_have_not_slowed(recorder, train, unit):
    with recorder() as rec:
        train(rec, 300, 1, **{unit: 32})
        train(rec, 300, 2, **{unit: 64})
        assert told(rec) == []
        train(rec, 300, 4, **{unit: 64})
        assert "Since step 601, a step takes 4s in place of 2s" in findings(rec)["slowed"].message


def test_slow_evaluations_and_saves_are_no_slow_steps(recorder, train, clock):
    with recorder(evaluate=lambda step: clock.advance(step / 10), eval_every="10 steps") as rec:
        train(rec, 1000)
    assert told(rec) == []


def test_a_clock_that_stands_still_raises_nothing(recorder, train):
    with recorder() as rec:
        train(rec, 5000, 0)
        train(rec, 1, 10)
    assert told(rec) == []


def test_waiting_for_data_says_how_much_since_when_and_what_to_try(recorder, clock, monkeypatch):
    monkeypatch.setattr("trainmon.diagnosis.diagnosis.usable_cores", lambda: 16)
    with recorder(total_steps=1000) as rec:
        feed(rec, clock, [1.5] * 25, 0.5)
        finding = findings(rec)["input_bound"]
    assert (finding.since_step, finding.message) == (
        1,
        "Since step 1, 75% of each step of 2s is spent waiting in the phase 'data', which delays "
        "the finish by 24m 22s; the loader has no workers, so try num_workers=4.",
    )


def test_waiting_that_begins_later_is_dated_and_closes_well_below_its_limit(recorder, clock):
    with recorder() as rec:
        feed(rec, clock, [0.01] * 300 + [1] * 100)
        assert [finding.since_step for finding in findings(rec).values()] == [301, 301]
        assert "mostly in the phase 'data'" in findings(rec)["slowed"].message
        feed(rec, clock, [0.3] * 300)  # 23%
        assert "input_bound" in findings(rec)
        feed(rec, clock, [0.1] * 300)
        assert findings(rec) == {}


@pytest.mark.parametrize("waits", [[0.35] * 500, [200] + [0] * 500, [0] * 200 + [250] + [0] * 200])
def test_a_small_or_single_wait_is_no_finding(recorder, clock, waits):
    with recorder() as rec:
        feed(rec, clock, waits)
    assert told(rec) == []


def saved_after(recorder, train, steps, seconds, state=None):
    with recorder() as rec:
        if state:
            rec.load_state_dict(state)
        train(rec, steps, seconds)
        return rec.state_dict(), findings(rec)


def test_a_restart_on_a_slower_machine_is_told_once(recorder, train):
    quick, _ = saved_after(recorder, train, 500, 1)
    brief, _ = saved_after(recorder, train, 2, 2, quick)
    slow, found = saved_after(recorder, train, 400, 2, brief)
    assert found["slowed"].since_step == 503
    assert "that began with the restart on " in found["slowed"].message
    assert saved_after(recorder, train, 400, 2, slow)[1] == {}
    assert saved_after(recorder, train, 800, 1, quick)[1] == {}


@pytest.mark.parametrize(
    "times",
    [[2] * 150 + [1] * 1500, ([1] * 199 + [80]) * 15, ([1] * 999 + [400]) * 4],
    ids=["a warm-up", "frequent stalls", "rare stalls"],
)
def test_a_run_that_resumes_as_it_was_has_not_slowed(recorder, train, times):
    state = None
    for _ in range(3):
        with recorder(history=False) as rec:
            if state:
                rec.load_state_dict(state)
            for seconds in times:
                train(rec, 1, seconds)
            state = rec.state_dict()
        assert told(rec) == []


def test_the_pace_of_another_number_of_ranks_is_forgotten(recorder, train):
    quick, _ = saved_after(recorder, train, 500, 1)
    stored = json.loads(re.sub(r"(ranks\W+)1", r"\g<1>8", json.dumps(quick)))
    assert stored != quick
    assert saved_after(recorder, train, 400, 2, stored)[1] == {}


def test_a_slow_start_does_not_hide_a_later_slowdown(recorder, train):
    with recorder() as rec:
        train(rec, 200, 3)
        train(rec, 1800)
        train(rec, 400, 2)
        assert findings(rec)["slowed"].since_step == 2001


def test_a_slowdown_that_gets_far_worse_is_told_again(recorder, train):
    with recorder() as rec:
        train(rec, 300)
        train(rec, 3000, 1.5)
        train(rec, 500, 6)
    assert [text.split(", ")[1].split(" (")[0] for text in told(rec)] == [
        "a step takes 1.5s in place of 1s",
        "a step takes 6s in place of 1s",
    ]


def test_counts_that_come_now_and_then_or_late_hide_nothing(recorder, train):
    with recorder() as rec:
        for hundreds in range(30):
            seconds, late = 1 + (hundreds >= 10), {"tokens": 9000} if hundreds > 3 else {}
            train(rec, 99, seconds, **late)
            train(rec, 1, seconds, samples=3200, **late)
    [text] = told(rec)
    assert text.startswith("Since step 1001, a step takes 2s in place of 1s")


def test_a_larger_batch_is_compared_with_its_like(recorder, train):
    with recorder() as rec:
        train(rec, 1000, 0.5, samples=8)
        train(rec, 1000, 1, samples=32)
        train(rec, 400, 2, samples=32)
        assert "a step takes 2s in place of 1s" in findings(rec)["slowed"].message


def test_waiting_that_quicker_steps_bring_out_dates_from_them(recorder, clock):
    with recorder() as rec:
        feed(rec, clock, [0.2] * 1000, 1)
        feed(rec, clock, [0.2] * 1000, 0.2)
        assert abs(findings(rec)["input_bound"].since_step - 1001) < 50


def test_a_long_run_keeps_no_more_than_a_short_one():
    rule, sizes = Rule(), []
    for _ in range(2):
        for _ in range(300):
            rule.add(Stretch(steps=100, seconds=120))
        sizes.append(sum(len(part) for part in vars(rule).values() if hasattr(part, "append")))
    assert sizes[0] == sizes[1] > 0
