"""What is told, and when, on a fake clock."""

from dataclasses import replace

import pytest

from tests.runs import URL, a_status
from trainmon.core.events import Ended, Found, Recovered, RolledBack, Stamped, Started
from trainmon.core.status import Checkpoint, Counters, Finding
from trainmon.notifying.news import SPACING_SECONDS, VERDICT_SECONDS, News

GOOD = Checkpoint(300, "out/step-300")
DIVERGED = Finding("diverged", 310, "The loss has been NaN since step 310.")
STALLED = Finding("stalled", 400, "There has been no progress.")
FAILING = Finding("save_failing", 350, "Saves have failed.")
TOO_LONG = Finding("will_not_fit", 20, "The run may need more.")
ROLLED_BACK = RolledBack(310, 400, GOOD, tries_left=2)


class Story:
    def __init__(self, comes_back=False, **fields):
        known = {"step": 400, "total_steps": 900, "counters": Counters(steps=400), "job_id": "77"}
        self.status = a_status(**known | fields)
        self.news, self.now = News(lambda status: comes_back), 0.0

    def messages(self, *events, after=0.0, **fields):
        self.now += after
        self.status = replace(self.status, **fields)
        happened = [Stamped(event, self.status.step, 0.0) for event in events]
        return self.news.messages(happened, self.status, self.now)

    def titles(self, *events, **changes):
        return [message.title for message in self.messages(*events, **changes)]


def test_a_finding_says_which_run_where_when_and_what_to_do():
    story = Story(last_checkpoint=GOOD, unsaved_steps=100)
    assert story.titles(Started("node1", URL, URL)) == []
    [message] = story.messages(Found(STALLED))
    assert (message.level, message.title) == ("failure", "gpt stalled at step 400")
    assert message.lines == [
        "There has been no progress.",
        "Last checkpoint: step 300, out/step-300, 100 unsaved steps",
        "Run: gpt on node1 (Slurm job 77), at step 400/900",
        f"Page: {URL} or trainmon open gpt",
    ]
    assert story.titles(after=10 * SPACING_SECONDS) == []


def test_a_finding_that_comes_and_goes_is_told_once_in_the_spacing():
    story = Story()
    flapping = [story.titles(Found(STALLED)) + story.titles(Recovered(STALLED), after=30)]
    flapping += [story.titles(Found(STALLED)) + story.titles(Recovered(STALLED), after=30)]
    assert flapping == [["gpt stalled at step 400"], []]
    assert story.titles(after=SPACING_SECONDS) == []


def test_the_limit_delays_a_finding_that_stays_open_and_holds_back_nothing_else():
    story = Story()
    story.titles(Found(STALLED))
    assert story.titles(Recovered(STALLED), Found(STALLED), Found(FAILING)) == [
        "gpt is failing to save at step 350"
    ]
    assert story.titles(after=SPACING_SECONDS - 1) == []
    [message] = story.messages(after=1, findings=(replace(STALLED, message="For 20m now."),))
    assert message.lines[0] == "For 20m now."
    [crash] = story.messages(Ended(), stop_reason="error", error="OSError: disk full")
    assert (crash.level, crash.title) == ("failure", "gpt raised an error at step 400")
    assert "OSError: disk full" in crash.lines
    assert story.titles(Ended()) == []


def test_a_run_that_completes_with_nan_says_that_it_diverged():
    story = Story(findings=(DIVERGED,), last_good_checkpoint=GOOD, last_checkpoint=Checkpoint(390))
    assert story.titles(Found(DIVERGED)) == []
    assert story.titles(after=VERDICT_SECONDS) == ["gpt diverged at step 310"]
    [end] = story.messages(Ended(), step=900, stop_reason="completed")
    assert (end.level, end.title) == ("failure", "gpt diverged at step 310")
    assert end.lines[1:3] == [
        DIVERGED.message,
        "Last good checkpoint: step 300, out/step-300",
    ]


@pytest.mark.parametrize("finding", [DIVERGED, STALLED])
def test_a_finding_that_ends_the_run_is_one_message(finding):
    story = Story(findings=(finding,), stop_reason=finding.kind)
    assert story.titles(Found(finding)) + story.titles(after=60) == []
    [end] = story.messages(Ended())
    assert finding.message in end.lines


def test_a_rollback_is_one_message():
    story = Story()
    assert story.titles(Found(DIVERGED)) == []
    [message] = story.messages(ROLLED_BACK, after=VERDICT_SECONDS - 1)
    assert message.title == "gpt diverged at step 310 and was rolled back"
    assert "from step 400 to step 300, and trains on" in message.body
    assert story.titles(after=SPACING_SECONDS) == []


def test_a_slow_rollback_is_one_message_too_and_the_next_is_told():
    story = Story()
    story.titles(Found(DIVERGED))
    assert story.titles(after=VERDICT_SECONDS) == ["gpt diverged at step 310"]
    assert story.titles(ROLLED_BACK) + story.titles(after=SPACING_SECONDS) == []
    assert len(story.titles(Found(DIVERGED), ROLLED_BACK)) == 1


def test_the_end_does_not_hide_a_rollback_just_before_it():
    assert Story().titles(Found(DIVERGED), ROLLED_BACK, Ended(), stop_reason="completed") == [
        "gpt diverged at step 310 and was rolled back",
        "gpt completed at step 400",
    ]


@pytest.mark.parametrize(("steps_here", "count"), [(0, 0), (5, 1)])
def test_a_divergence_that_came_with_the_checkpoint_is_not_told_again(steps_here, count):
    story = Story(restarts=1, counters=Counters(steps=steps_here))
    assert len(story.titles(Found(DIVERGED)) + story.titles(after=60)) == count


@pytest.mark.parametrize(
    ("fields", "count"), [({}, 1), ({"comes_back": True}, 0), ({"restarts": 1}, 0)]
)
def test_not_fitting_is_news_once_and_only_where_nobody_requeues(fields, count):
    assert len(Story(**fields).titles(Found(TOO_LONG))) == count


@pytest.mark.parametrize("reason", ["time_limit", "signal"])
def test_run_me_again_is_news_unless_the_run_comes_back(reason):
    assert Story(comes_back=True).titles(Ended(), stop_reason=reason) == []
    [end] = Story().messages(Ended(), stop_reason=reason)
    assert (end.level, "Run it again" in end.body) == ("warning", True)


def test_a_requeue_does_not_hide_a_finding_just_before_it():
    told = Story(comes_back=True).titles(Found(DIVERGED), Ended(), stop_reason="signal")
    assert told == ["gpt diverged at step 310"]


@pytest.mark.parametrize(
    ("reason", "counters", "count"),
    [
        ("completed", Counters(), 0),
        ("data_exhausted", Counters(), 0),
        ("completed", Counters(evaluations=1), 1),
        ("completed", Counters(steps=1), 1),
        ("error", Counters(), 1),
    ],
)
def test_a_resumed_run_with_nothing_to_do_is_no_news(reason, counters, count):
    assert len(Story(restarts=1, counters=counters).titles(Ended(), stop_reason=reason)) == count


def test_waiting_for_data_is_told_unless_it_is_known_already():
    slowed, waiting = Finding("slowed", 300, "Slow."), Finding("input_bound", 300, "Waiting.")
    [message] = Story().messages(Found(waiting))
    assert (message.level, message.title) == ("warning", "gpt began to wait for data at step 300")
    assert Story(restarts=1, counters=Counters(steps=101)).titles(Found(waiting)) == []
    assert len(Story(restarts=1).titles(Found(waiting))) == 1
    assert len(Story(findings=(replace(slowed, since_step=20),)).titles(Found(waiting))) == 1
    both = Story(findings=(slowed, waiting)).titles(Found(slowed), Found(waiting))
    assert both == ["gpt slowed down at step 300"]
