"""The account of all runs, which the command and the ui share."""

import shutil
import time

import pytest

from tests.runs import a_status, age, change_owner
from tests.server.findings import STALL
from trainmon import Recorder
from trainmon.core.requests import Requests
from trainmon.runs.account import Account, all_runs, run_by_key
from trainmon.runs.delivery import send
from trainmon.runs.errors import CommandError
from trainmon.runtime.directory.rundir import RunFolder
from trainmon.runtime.history.attempts import all_histories


def publish(name, **fields):
    folder = RunFolder.claim(name)
    folder.publish(a_status(name=name, **fields))
    return folder


def train(name):
    with Recorder(name, serve=False) as rec:
        rec.step()


def states(runs):
    return {seen.status.name: seen.state for seen in runs}


def test_only_a_run_on_its_way_promises_a_finish_time():
    fields = {"eta_seconds": 60.0, "timestamp_seconds": 1000.0}
    publish("well", **fields)
    publish("stuck", stalled=True, findings=(STALL,), **fields)
    publish("last", stop_reason="signal", phase="save", **fields)
    age(publish("frozen", **fields).path, 100)
    change_owner(publish("shot", **fields).path, started_seconds=-100.0)
    assert {s.status.name: (s.condition, s.finish_timestamp_seconds) for s in all_runs()} == {
        "well": ("training", 1060.0),
        "stuck": ("stalled in compute", None),
        "last": ("saving", None),
        "frozen": ("silent", None),
        "shot": ("killed", None),
    }


def test_an_account_follows_each_change_and_reads_nothing_else_again(run_dir):
    account, live = Account(), publish("live")
    train("gpt")
    before = account.runs()
    assert account.runs()[1].status is before[1].status
    change_owner(live.path, started_seconds=-100.0)
    assert states(account.runs()) == {"live": "killed", "gpt": "ended"}
    train("gpt")
    assert account.runs() == all_runs()
    assert len(account.runs()) == 3
    shutil.rmtree(run_dir / "history")
    assert [seen.history for seen in account.runs()] == [None, None]


def test_a_history_without_an_end_or_a_folder_was_killed(run_dir):
    train("gpt")
    shutil.rmtree(run_dir / "runs")
    (all_histories()[0].latest.path / "status.json").unlink()
    (seen,) = all_runs()
    assert (seen.state, seen.status.name, seen.ending) == ("killed", "gpt", "was killed")
    assert seen.status.timestamp_seconds <= time.time()


def test_each_key_leads_to_its_row_and_other_text_to_none():
    train("gpt"), train("gpt"), publish("bare"), publish("same id")
    runs = all_runs()
    assert [run_by_key(seen.key).read() for seen in runs] == runs
    assert len({seen.key for seen in runs}) == 4
    for text in ("", "gpt", "../runs", "0" * 32, "0" * 32 + ".1", runs[0].key + "\n"):
        assert run_by_key(text) is None


def test_a_command_is_sent_without_waiting_and_followed():
    folder, requests = publish("gpt"), Requests()
    run = run_by_key(all_runs()[0].key)
    answered, unanswered = send(run, "evaluate", {}), send(run, "checkpoint", {})
    assert answered.request() is None
    folder.serve_mailbox(requests)
    assert (answered.request().state, answered.withdraw()) == ("pending", False)
    requests.finish(requests.start("evaluate:request", 7), scores={"loss": 0.5})
    folder.serve_mailbox(requests)
    change_owner(folder.path, started_seconds=-100.0)
    assert (answered.request().step, answered.request().scores) == (7, {"loss": 0.5})
    with pytest.raises(CommandError, match="and gave no answer"):
        unanswered.request()
