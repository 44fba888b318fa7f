"""What `trainmon ui --notify` reports, on a fake clock."""

import pytest

from tests.runs import age, change_owner
from tests.ui.support import Published
from trainmon.ui.losses import REQUEUE_SECONDS, RESTART_SECONDS, SPACING_SECONDS, Losses


@pytest.fixture
def messages():
    return []


@pytest.fixture
def look(clock, messages):
    """Of a ui that started an hour ago. It returns the new titles."""
    losses = Losses(messages.append, clock)
    clock.advance(3600)

    def look(after=SPACING_SECONDS):
        clock.advance(after)
        count = len(messages)
        losses.look()
        return [message.title for message in messages[count:]]

    return look


def quiet(run, seconds):
    age(run.folder.path, seconds)
    return run


def elsewhere(run):
    change_owner(run.folder.path, host="another-node")
    return run


def test_a_killed_run_is_reported_once(look, messages):
    run = quiet(Published("gpt", step=12).kill(), RESTART_SECONDS / 2)
    assert look() == []
    quiet(run, RESTART_SECONDS + 1)
    assert look() == ["gpt was killed after step 12"]
    assert "Run: gpt on node1, at step 12" in messages[0].lines
    assert look() == []


@pytest.mark.parametrize(
    ("lose", "title"),
    [
        (elsewhere, "gpt went silent after step 0"),
        (lambda run: run, "gpt went silent after step 0"),
        (lambda run: run.change(job_id="77").kill(), "gpt was killed after step 0"),
    ],
    ids=["on another host", "frozen", "under Slurm"],
)
def test_a_run_that_a_scheduler_may_bring_back_has_longer(look, lose, title):
    run = quiet(lose(Published("gpt")), REQUEUE_SECONDS - 100)
    assert look() == []
    quiet(run, REQUEUE_SECONDS + 1)
    assert look() == [title]


def test_runs_that_are_live_have_ended_or_died_long_ago_are_not_reported(look):
    Published("live")
    quiet(Published("failed").end("error").kill(), REQUEUE_SECONDS + 1)
    quiet(Published("old").kill(), 2 * 3600)
    assert look() + look(after=86400) == []


def test_a_ui_that_starts_again_does_not_repeat_itself(look, clock):
    quiet(Published("gpt").kill(), RESTART_SECONDS + 1)
    assert len(look()) == 1
    repeated = []
    Losses(repeated.append, clock).look()
    assert repeated == []


def test_a_run_that_is_back_is_not_reported(look):
    quiet(Published("gpt").kill(), RESTART_SECONDS + 1)
    Published("gpt")
    assert look() == []


@pytest.mark.parametrize("has_ended", [False, True])
def test_nor_is_one_that_came_back_while_its_name_was_still_taken(look, has_ended):
    first = elsewhere(Published("gpt"))
    second = Published("gpt").change(name="gpt-2", run_id=first.status.run_id, restarts=1)
    assert second.folder.name == "gpt-2"
    if has_ended:
        second.end()
    quiet(first, REQUEUE_SECONDS + 1)
    assert look() == []


def test_many_losses_share_a_message_and_wait_for_their_turn(look, messages):
    quiet(Published("first").kill(), RESTART_SECONDS + 1)
    assert len(look()) == 1
    for number in range(12):
        quiet(Published(f"task{number}").kill(), RESTART_SECONDS + 1)
    assert look(after=SPACING_SECONDS - 1) == []
    assert look(after=1) == ["12 runs were killed or went silent"]
    assert messages[1].lines[0] == "task0 was killed after step 0 on node1."
    assert messages[1].lines[10] == "And 2 more runs."
