"""The command against run folders alone: finding a run, and showing it."""

import json
import os
import subprocess
import sys
import time

import pytest

from tests.runs import a_status, age, change_owner
from tests.server.findings import STALL
from tests.support import free_port
from trainmon.core.status import Checkpoint, Event, Ranks, RankStatus, Status
from trainmon.runs.decode import decode
from trainmon.runtime.directory import layout
from trainmon.runtime.directory.rundir import RunFolder
from trainmon.version import __version__

SLOWEST = RankStatus(3, "node2", lag_seconds=0.2, data_wait_seconds=0.1)
EVERYTHING = {
    "job_id": "41",
    "step": 250,
    "total_steps": 1000,
    "progress_ratio": 0.25,
    "scalars": {"loss": 2.5, "norm": float("inf")},
    "seconds_per_step": 0.5,
    "samples_per_second": 64.0,
    "mfu_ratio": 0.41,
    "eta_seconds": 375.0,
    "eta_low_seconds": 350.0,
    "eta_high_seconds": 420.0,
    "deadline_seconds": 400.0,
    "finishes_before_deadline": False,
    "elapsed_seconds": 125.0,
    "phase_seconds": {"compute": 100.0, "data": 25.0},
    "schedule": {"save_every": "15m", "eval_every": None},
    "last_checkpoint": Checkpoint(200, "/ckpt/200"),
    "unsaved_steps": 50,
    "restarts": 1,
    "redone_steps": 7,
    "downtime_seconds": 90.0,
    "goodput_ratio": 0.8,
    "world_size": 4,
    "ranks": Ranks(SLOWEST, 0.0, 0.0, 0.1, (SLOWEST,)),
    "events": (Event("warning", 9, 0.0, "the disk is slow"),),
}


def publish(name="gpt", url=None, **fields):
    folder = RunFolder.claim(name)
    folder.publish(a_status(name=name, **fields), url=url)
    return folder


def end(name="gpt", stop_reason="completed", **fields):
    folder = publish(name)
    folder.close(a_status(name=name, phase="ended", stop_reason=stop_reason, **fields))
    return folder


def kill(name="gpt", **fields):
    change_owner(publish(name, **fields).path, started_seconds=-100.0)


def test_version(trainmon):
    assert trainmon("--version").out == f"trainmon {__version__}\n"


@pytest.fixture
def in_utc(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "UTC")
        time.tzset()
        yield
    time.tzset()


@pytest.mark.usefixtures("in_utc")
def test_list_gives_the_finish_time_and_the_checkpoint(trainmon):
    publish(**EVERYTHING, timestamp_seconds=float(2**32))
    end("损失", "requested", last_checkpoint=Checkpoint(9), timestamp_seconds=float(2**32))
    assert trainmon("list").out.splitlines() == [
        "NAME  STATE     STEP            ETA                          HOST   SEEN      CHECKPOINT",
        "gpt   training  250/1000 (25%)  6m 15s, at 2106-02-07 06:34  node1  just now  /ckpt/200",
        "损失  stopped   0                                            node1  just now  step 9",
    ]


@pytest.mark.usefixtures("in_utc")
def test_status_shows_all_that_is_known(trainmon):
    publish(**EVERYTHING, timestamp_seconds=float(2**32))
    assert trainmon("status").out.splitlines() == [
        "gpt  training",
        "progress    ━━━━━━━───────────────────────  step 250/1000 (25%)",
        "ETA         6m 15s (5m 50s to 7m 00s), at 2106-02-07 06:34",
        "deadline    in 6m 40s",
        "scalars     loss 2.5, norm inf",
        "speed       500ms/step, 64 samples/s, MFU 41%",
        "checkpoint  step 200, /ckpt/200, 50 unsaved steps",
        "schedule    save 15m; eval off",
        "time        2m 05s: compute 1m 40s (80%), data 25s (20%)",
        "restarts    1, 7 steps redone, down for 1m 30s, goodput 80%",
        "ranks       4, slowest is 3 on node2, 200ms a step behind",
        "warning     step 9: the disk is slow",
        "where       node1, job 41",
        "id          00000000000000000000000000000000",
        "events      1970-01-01 00:00  step 9: the disk is slow",
    ]


def test_json_is_strict_and_has_every_field(trainmon):
    publish(**EVERYTHING, timestamp_seconds=1.0)
    shown = json.loads(trainmon("status", "--json").out, parse_constant=pytest.fail)
    status = a_status(**EVERYTHING, timestamp_seconds=1.0)
    released = json.loads(json.dumps({"state": "live", "url": None, **status.to_json()}))
    assert {key: shown[key] for key in released} == released
    assert decode(Status, {**shown, "from_a_newer_version": 1}).ranks == status.ranks


def test_list_tells_how_each_run_stands_and_prunes_targets(trainmon, run_dir):
    end("finished", timestamp_seconds=2.0)
    end("preempted", "signal", timestamp_seconds=3.0)
    publish("stuck", stalled=True, findings=(STALL,), phase="data")
    far = publish("far", timestamp_seconds=1.0)
    change_owner(far.path, host="node7")
    age(far.path, 100)
    kill("shot", url=f"http://127.0.0.1:{free_port()}", timestamp_seconds=4.0, eta_seconds=77.0)
    assert (run_dir / "targets/shot.json").exists()
    table = trainmon("list").out
    assert [(line[:9].strip(), line[11:26].strip()) for line in table.splitlines()[1:]] == [
        ("stuck", "stalled in data"),
        ("shot", "killed"),
        ("preempted", "run me again"),
        ("finished", "done"),
        ("far", "silent"),
    ]
    assert "1m 17s" not in table  # a dead run has no ETA
    states = [run["state"] for run in json.loads(trainmon("list", "--json").out)]
    assert states == ["live", "killed", "ended", "ended", "silent"]
    assert not (run_dir / "targets/shot.json").exists()


def test_an_empty_directory(trainmon, refusal, run_dir):
    assert trainmon("list").out == f"no runs in {run_dir}\n"
    assert trainmon("list", "--json").out == "[]\n"
    assert refusal("status").startswith(f"there is no live run in {run_dir}")


def test_the_one_live_run_is_meant_and_of_two_neither(trainmon, refusal):
    end("old")
    publish("a")
    assert trainmon("status").out.startswith("a  training")
    publish("b")
    assert refusal("stop") == "2 runs are live, so name one: 'a', 'b'"
    assert refusal("stop", "c").endswith("live: 'a', 'b'")


@pytest.mark.usefixtures("in_utc")
def test_with_no_live_run_status_shows_the_last_and_commands_refuse(trainmon, refusal):
    age(end("earlier").path, 100)
    end("later", "error", error="OutOfMemoryError", step=5, timestamp_seconds=60.0)
    assert trainmon("status").out.splitlines()[:4] == [
        "later  failed",
        "progress    step 5",
        "ended       raised an error at 1970-01-01 00:01",
        "error       OutOfMemoryError",
    ]
    assert refusal("checkpoint").startswith("there is no live run")
    assert refusal("checkpoint", "later") == "later has ended: it raised an error at step 5"


@pytest.mark.parametrize("arguments", [[], ["gpt"], ["--json"], ["gpt", "--json"]])
def test_the_shortcut_for_status_agrees_with_the_full_parser(trainmon, arguments):
    end(timestamp_seconds=float(2**32))
    assert trainmon("status", *arguments) == trainmon("status", *arguments, "--")
    assert trainmon("status", *arguments, "--help").out.startswith("Usage")
    assert trainmon("status", *arguments, "a", "b").code == 2


@pytest.mark.parametrize("arguments", [[], ["--all"], ["--json"], ["--json", "--all"]])
def test_the_shortcut_for_list_agrees_with_the_full_parser(trainmon, arguments):
    end(timestamp_seconds=float(2**32))
    assert trainmon("list", *arguments) == trainmon("list", *arguments, "--")
    assert trainmon("list", *arguments, "gpt").code == 2


def test_watch_at_a_terminal_draws_the_card_and_gives_the_cursor_back(trainmon, monkeypatch):
    end(**EVERYTHING)
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    shown = trainmon("watch").out
    assert "step 250/1000 (25%)" in shown
    assert shown.rfind("\x1b[?25h") > shown.rfind("\x1b[?25l") >= 0


@pytest.mark.slow
@pytest.mark.parametrize("command", ["status", "list"])
def test_a_narrow_encoding_or_a_closed_pipe_gives_no_traceback(command):
    publish("损失", progress_ratio=0.5)
    options = {"env": {**os.environ, "PYTHONIOENCODING": "ascii"}, "stderr": subprocess.PIPE}
    python = [sys.executable, "-m", "trainmon", command]
    assert rb"\u635f" in subprocess.check_output(python, **options)
    reader, writer = os.pipe()
    os.close(reader)
    assert subprocess.run(python, stdout=writer, **options).stderr == b""
    os.close(writer)


def test_a_run_that_lingers_after_its_end_shows_as_ended(trainmon):
    publish(phase="ended", stop_reason="completed")
    assert trainmon("status").out.startswith("gpt  done\n")


def test_a_killed_run(trainmon, refusal):
    kill(step=8, eta_seconds=77.0)
    assert "ETA" not in trainmon("status").out + trainmon("watch", "gpt").out
    assert trainmon("status", "gpt").out.startswith("gpt  killed\n")
    assert refusal("stop", "gpt") == "gpt was killed"
    assert refusal("watch", "gpt") == "gpt is gone, and did not end in order"


@pytest.mark.parametrize("typed", ["My Run", " my run ", layout.folder_name("My Run")])
def test_names_as_people_type_them(trainmon, typed):
    publish("My Run")
    publish("other")
    assert trainmon("status", typed).out.startswith("My Run  training")


def test_names_that_differ_only_in_case(trainmon, refusal):
    publish("Gpt")
    publish("GPT")
    assert trainmon("status", "GPT").out.startswith("GPT ")
    assert "could be any of" in refusal("status", "gpt")


@pytest.mark.parametrize("command", ["list", "status", "watch", "stacks"])
def test_users_text_stays_text(trainmon, command):
    odd = "[bold]:smile:\x1b]0;x\x07\n\udc80[/"
    end(odd, host=odd, scalars={odd: 1}, error=odd, last_checkpoint=Checkpoint(1, odd))
    result = trainmon(command, *([] if command == "list" else [odd]))
    assert r"[bold]:smile:\x1b]0;x\x07\n\udc80[/" in result.out + result.err
    assert (result.out + result.err).replace("\n", "").isprintable()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["schedule", "--save-every", "500"], "--save-every: 500 has no unit"),
        (["schedule", "--save-every", ""], "--save-every is empty"),
        (["schedule", "--log-every", "auto"], "--log-every: only save_every"),
        (["stop", "--timeout", "60"], "--timeout: 60 has no unit"),
        (["stop", "--timeout", "soon"], "--timeout: can't read 'soon'"),
        (["status", "http://"], "can't read the address"),
        (["status", "localhost:99999"], "can't read the address"),
        (["stacks"], "gpt serves no HTTP"),
    ],
)
def test_mistakes_get_one_clear_line(refusal, arguments, message):
    publish()
    assert refusal(*arguments).startswith(message)


def test_a_command_that_a_frozen_run_never_takes_is_withdrawn(refusal):
    folder = publish()
    assert refusal("stop", "--timeout", "1ms").endswith("it was withdrawn")
    assert list((folder.path / "commands").iterdir()) == []


def test_a_newer_runs_status_opens_and_a_damaged_one_does_not():
    status = a_status(**EVERYTHING)
    data = json.loads(json.dumps(status.to_json()))
    assert decode(Status, data) == status
    assert decode(Status, data | {"phase": "profile"}).phase == "profile"
    damages = [{"step": "many"}, {"scalars": []}, {"events": [{}]}, {"eta_seconds": [1]}]
    for damaged in [None, [], {}, *(data | damage for damage in damages)]:
        assert decode(Status, damaged) is None


@pytest.mark.parametrize("name", ["claim-1.json", "status.json", "address.json", "token"])
@pytest.mark.parametrize("make", [os.mkfifo, os.mkdir, lambda path: path.symlink_to("/dev/zero")])
def test_what_is_no_regular_file_counts_as_missing(trainmon, name, make):
    path = publish("odd", url=f"http://127.0.0.1:{free_port()}").path / name
    path.unlink(missing_ok=True)
    make(path)
    publish()
    listed = {run["name"] for run in json.loads(trainmon("list", "--json").out)}
    assert listed == ({"gpt", "odd"} if name in ("address.json", "token") else {"gpt"})


def test_the_run_directory_may_be_quoted(trainmon, monkeypatch, run_dir):
    publish()
    monkeypatch.setenv("TRAINMON_DIR", f'"{run_dir}"')
    assert trainmon("status").out.startswith("gpt  training")
