from dataclasses import replace

import pytest

from tests.runs import a_status
from trainmon.core.events import Found, Recovered
from trainmon.core.findings import Findings, findings_from_figures
from trainmon.core.saves import Failure
from trainmon.core.status import Finding, Ranks, RankStatus

FULL_DISK = Failure(90, "OSError: full")
STALLED = {"stalled": True, "timestamp_seconds": 1000.0, "last_progress_timestamp_seconds": 880.0}
OVERDUE = {"save_interval_seconds": 600.0, "unsaved_seconds": 1261.0, "unsaved_steps": 70}
SHORT = {"finishes_before_deadline": False, "eta_high_seconds": 420.0, "deadline_seconds": 400.0}


def lagging(lag_seconds=0.21, data_wait_seconds=0.1, **device):
    ranks = Ranks(RankStatus(3, "node9", lag_seconds, data_wait_seconds, **device), 0.1, 0.1, 0.1)
    return {"ranks": ranks, "seconds_per_step": 1.0}


class Watched:
    """A run that takes a step a second, and is looked at after each."""

    def __init__(self):
        self.findings, self.now, self.news = Findings(), 100, []

    def spend(self, seconds, failure=None, **fields):
        for _ in range(seconds):
            self.now += 1
            status = a_status(**{"step": self.now} | fields)
            for event in self.findings.examine(status, failure, self.now):
                self.news.append((self.now, type(event), event.finding.since_step))
        return [finding.kind for finding in self.findings.open]


@pytest.fixture
def run():
    return Watched()


@pytest.mark.parametrize(
    ("fields", "kind", "message"),
    [
        (
            STALLED,
            "stalled",
            "There has been no progress for 2m 00s in the phase 'compute' after step 7; "
            "`trainmon stacks` shows where the run is stuck.",
        ),
        (
            {"stop_reason": "stalled"},
            "stalled",
            "The run made no progress after step 7; "
            "the files stacks-rank-N.txt in its folder show where it was stuck.",
        ),
        (
            OVERDUE,
            "save_failing",
            "A save is due every 10m 00s, but no checkpoint has the last 70 steps (21m 01s); "
            "`trainmon checkpoint` tries one and says why it fails.",
        ),
        (
            lagging(),
            "straggler",
            "Rank 3 on node9 is 210ms behind in each step of 1s; "
            "look at what else runs on that host.",
        ),
        (
            lagging(data_wait_seconds=0.31),
            "straggler",
            "Rank 3 on node9 is 210ms behind in each step of 1s; look at its loader and its disk.",
        ),
        (
            lagging(data_wait_seconds=0.9, device_starved_seconds=0.0),
            "straggler",
            "Rank 3 on node9 is 210ms behind in each step of 1s; "
            "look at what else runs on that host.",
        ),
        (
            lagging(device_lag_seconds=0.21, device_throttle_reasons=("hw_slowdown",)),
            "straggler",
            "Rank 3 on node9 is 210ms behind in each step of 1s; "
            "look at its GPU, which is slower than the others and throttled (hw_slowdown).",
        ),
        (
            SHORT,
            "will_not_fit",
            "The run may need 7m 00s more, and has 6m 40s for that and its last save; "
            "raise its time limit, or plan to run it again.",
        ),
    ],
)
def test_a_finding_gives_its_evidence_and_what_to_try(run, fields, kind, message):
    run.spend(11, step=7, **fields)
    assert run.findings.open == (Finding(kind, 7, message),)
    assert findings_from_figures(a_status(step=7, **fields)) == run.findings.open


@pytest.mark.parametrize(
    "fields",
    [
        OVERDUE | {"unsaved_seconds": 1260.0},
        OVERDUE | {"save_interval_seconds": None},
        lagging(0.2),
        SHORT | {"finishes_before_deadline": None},
        SHORT | lagging() | {"stop_reason": "time_limit"},
    ],
)
def test_a_figure_within_its_limit_is_no_finding(run, fields):
    assert (run.spend(100, **fields), run.news) == ([], [])
    assert findings_from_figures(a_status(**fields)) == ()


def test_the_gravest_comes_first(run):
    run.spend(11, **SHORT, **lagging())
    run.findings.report("diverged", "It blew up.", 5, run.now)
    kinds = run.spend(1, FULL_DISK, **SHORT, **lagging(), **STALLED)
    assert kinds == ["diverged", "stalled", "save_failing", "straggler", "will_not_fit"]


def test_a_report_is_news_once_however_it_is_reworded():
    findings, first = Findings(), Finding("diverged", 5, "It blew up.")
    later = replace(first, message="It is NaN.")
    assert findings.report("diverged", None, 0, 0.0) == []
    assert findings.report("diverged", first.message, 5, 1.0) == [Found(first)]
    assert findings.report("diverged", later.message, 5, 2.0) == []
    assert findings.open == (later,)
    assert findings.report("diverged", None, 9, 3.0) == [Recovered(later)]
    assert findings.open == ()


def test_a_failed_save_is_news_at_once_and_so_is_the_next_good_one(run):
    assert run.spend(3, FULL_DISK) == ["save_failing"]
    assert run.spend(1) == []
    assert run.news == [(101, Found, 90), (104, Recovered, 90)]


def test_a_late_save_shows_at_once_and_is_news_only_if_it_stays_away(run):
    assert run.spend(60, **OVERDUE) == ["save_failing"]
    run.spend(1)
    assert run.news == []
    run.spend(61, **OVERDUE)
    run.spend(1)
    assert run.news == [(222, Found, 162), (223, Recovered, 162)]


def test_a_lag_has_to_last(run):
    assert run.spend(10, **lagging()) == run.spend(1) == run.spend(10, **lagging()) == []
    assert run.spend(1, **lagging()) == ["straggler"]


def test_a_figure_that_wavers_at_its_limit_is_one_incident(run):
    run.spend(61, **SHORT)
    for _ in range(5):
        assert (run.spend(30), run.spend(30, **SHORT)) == ([], ["will_not_fit"])
    run.spend(61)
    assert run.news == [(161, Found, 101), (522, Recovered, 101)]


def test_a_stop_ends_what_is_about_the_steps_to_come_and_is_no_recovery(run):
    run.spend(100, **SHORT, **lagging())
    assert run.spend(100, **SHORT, **lagging(), stop_reason="signal") == []
    assert [kind for _, kind, _ in run.news] == [Found, Found]


def test_an_abort_does_not_wait_for_a_look_that_never_comes(run):
    run.spend(1, stop_reason="stalled")
    assert run.news == [(101, Found, 101)]


def test_a_stall_that_ends_in_an_error_stays(run):
    run.spend(5, **STALLED)
    assert run.spend(5, stop_reason="error") == ["stalled"]
    assert run.news == [(102, Found, 101)]


def test_saves_that_the_guard_holds_back_are_not_late_but_can_fail(run):
    run.findings.report("diverged", "It is NaN.", 5, run.now)
    assert run.spend(100, **OVERDUE) == ["diverged"]
    assert run.spend(1, FULL_DISK, **OVERDUE) == ["diverged", "save_failing"]


def test_a_divergence_does_not_mend_saves_that_were_late_before(run):
    run.spend(100, **OVERDUE)
    run.findings.report("diverged", "It is NaN.", 5, run.now)
    assert run.spend(100, **OVERDUE) == ["diverged", "save_failing"]


def test_no_finding_lies_ahead_of_a_run_that_was_rolled_back(run):
    run.spend(5, **SHORT)
    run.spend(1, **SHORT, step=40)
    assert run.findings.open[0].since_step == 40


@pytest.mark.parametrize(("failure", "fields"), [(FULL_DISK, {}), (None, OVERDUE)])
def test_a_run_that_stops_suggests_no_command_that_needs_it_live(run, failure, fields):
    run.spend(1, failure, **fields, stop_reason="requested")
    assert "trainmon checkpoint" not in run.findings.open[0].message
    assert [kind for _, kind, _ in run.news] == [Found]
