import json
import os

import pytest

from trainmon.core.requests import Requests
from trainmon.runtime.directory import mailbox
from trainmon.runtime.directory.mailbox import Letter, Mailbox


@pytest.fixture
def requests():
    return Requests()


@pytest.fixture
def serve(tmp_path, requests):
    box = Mailbox(tmp_path, "me")
    return lambda: box.serve(requests)


@pytest.fixture
def send(tmp_path):
    def send(action, to="me", **parameters):
        return Letter.send(tmp_path, to, action, parameters)

    return send


def test_a_command_is_submitted_once_and_its_reply_follows_it(send, serve, requests):
    letter = send("checkpoint")
    serve()
    serve()
    assert letter.reply()["state"] == "pending"
    assert not letter.withdraw()
    (taken,) = requests.start("save:request", 12)
    requests.finish([taken], path="/ckpt/12")
    serve()
    assert [letter.reply()[key] for key in ("state", "step", "path")] == ["done", 12, "/ckpt/12"]


@pytest.mark.parametrize(("save", "intent"), [(True, "stop:requested"), (False, "stop:unsaved")])
def test_a_stop_says_whether_to_save(send, serve, requests, save, intent):
    send("stop", save=save)
    serve()
    assert requests.intents() == {intent}


def test_the_later_change_of_schedule_wins(send, serve, requests):
    send("schedule", save_every="1m", eval_every="off")
    send("schedule", save_every="auto")
    serve()
    changes = requests.parameters(requests.start("schedule", 1))
    assert changes == {"save_every": "auto", "eval_every": "off"}


def test_commands_for_another_process_or_withdrawn_are_not_obeyed(send, serve, requests):
    send("stop", to="the process before the requeue")
    assert send("stop").withdraw()
    serve()
    assert requests.intents() == set()


def test_another_users_command_is_not_obeyed(send, serve, requests, monkeypatch):
    send("stop")
    another_user = os.geteuid() + 1
    monkeypatch.setattr(os, "geteuid", lambda: another_user)
    serve()
    assert requests.intents() == set()


@pytest.mark.parametrize(
    ("action", "changes", "error"),
    [
        ("dance", {}, "no command 'dance'"),
        ("schedule", {"window": "5m"}, "window: no such parameter"),
        ("schedule", {"log_every": "5"}, "has no unit"),
    ],
)
def test_a_bad_command_fails_with_the_reason(send, serve, requests, action, changes, error):
    letter = send(action, **changes)
    serve()
    assert letter.reply()["state"] == "failed"
    assert error in letter.reply()["error"]
    assert requests.intents() == set()


def test_a_damaged_file_holds_up_no_other(tmp_path, send, serve, requests):
    send("evaluate")
    (tmp_path / "commands/0.json").write_text("{")
    serve()
    assert requests.intents() == {"evaluate:request"}


def test_the_end_of_the_run_answers_open_and_late_commands(send, serve, requests):
    early = send("checkpoint")
    serve()
    requests.close("it ended first")
    late = send("checkpoint")
    serve()
    assert [x.reply()["error"] for x in (early, late)] == ["it ended first", "the run has ended"]


def test_a_reply_that_could_not_be_written_is_tried_again(tmp_path, send, serve, requests):
    letter = send("stop")
    (tmp_path / "replies").touch()
    with pytest.raises(FileExistsError):
        serve()
    (tmp_path / "replies").unlink()
    serve()
    assert letter.reply()["state"] == "pending"
    assert len(requests.start("stop:requested", 1)) == 1


def test_replies_do_not_pile_up(send, serve, requests, monkeypatch):
    monkeypatch.setattr(mailbox, "MAX_REMEMBERED", 2)
    requests.close("ended")
    letters = [send("checkpoint") for _ in range(4)]
    serve()
    assert [letter.reply() is not None for letter in letters] == [False, False, True, True]


@pytest.mark.parametrize(
    ("action", "parameters", "stored", "intents"),
    [
        ("checkpoint", {}, {"save": True, "changes": {}}, {"save:request"}),
        ("stop", {"save": False}, {"save": False, "changes": {}}, {"stop:unsaved"}),
        (
            "schedule",
            {"log_every": "5m"},
            {"save": True, "changes": {"log_every": "5m"}},
            {"schedule"},
        ),
    ],
)
def test_the_file_is_what_every_version_writes_and_reads(
    tmp_path, send, serve, requests, action, parameters, stored, intents
):
    path = tmp_path / "commands" / send(action, **parameters).file_name
    assert json.loads(path.read_text()) == {
        "format": 1,
        "process_id": "me",
        "action": action,
        **stored,
    }
    serve()
    assert requests.intents() == intents
