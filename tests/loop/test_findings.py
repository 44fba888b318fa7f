"""The findings of a real recorder, in its status, its events and its history."""

import math

import pytest

from trainmon.runs.find import find_history


def kinds(rec):
    return [finding.kind for finding in rec.status().findings]


def told(events):
    return [e.text for e in events if e.kind in ("finding", "recovery")]


def test_a_failed_save_shows_at_once_and_is_gone_after_a_good_one(recorder, train):
    causes = [OSError("disk full")] * 2

    def save(step):
        if causes:
            raise causes.pop()

    with recorder(save=save, save_every="5 steps") as rec:
        train(rec, 4)
        assert kinds(rec) == []
        train(rec, 1)
        [finding] = rec.status().findings
        assert (finding.kind, finding.since_step) == ("save_failing", 5)
        train(rec, 60)
        assert kinds(rec) == []
    assert "(OSError: disk full)" in finding.message
    again = "Saving again after the trouble that began at step 5"
    assert told(rec.status().events) == [finding.message, again]


def test_a_run_whose_last_save_failed_ends_with_the_finding(recorder, train):
    def save(step):
        raise OSError("disk full")

    with pytest.raises(OSError, match="disk full"), recorder(save=save, total_steps=3) as rec:
        train(rec, 3)
    [finding] = rec.status().findings
    stored = [e["text"] for e in find_history("test").events() if e["kind"] == "finding"]
    assert (finding.kind, len(stored)) == ("save_failing", 1)


def test_a_stall_opens_and_closes(recorder, train, clock):
    with recorder(stall_after="1m") as rec:
        train(rec, 3)
        clock.advance(61)
        assert kinds(rec) == ["stalled"]
        train(rec, 1)
        assert kinds(rec) == []


def test_a_run_that_will_not_fit_says_so_until_it_stops(recorder, train):
    with recorder(total_steps=1000, time_limit="10m") as rec:
        train(rec, 100)
        assert kinds(rec) == ["will_not_fit"]
        train(rec, 900)
    assert (rec.status().stop_reason, kinds(rec)) == ("time_limit", [])


def test_a_best_value_that_starts_infinite_is_no_finding(recorder, train):
    with recorder(total_steps=300) as rec:
        train(rec, 300, loss=1.0, best_val=math.inf)
    assert (kinds(rec), told(rec.status().events)) == ([], [])
