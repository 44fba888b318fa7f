import errno
import json
import os
import random
import shutil
import stat
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import psutil
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from tests.runs import URL, a_status, age, change_owner
from tests.support import eventually
from trainmon.core.requests import Requests
from trainmon.core.status import Checkpoint
from trainmon.runtime.directory import layout
from trainmon.runtime.directory.layout import PublishedRun, RunDirectory
from trainmon.runtime.directory.rundir import RunFolder, write_stacks

RUN_ID = "ab" * 16


def start(name="gpt", **options):
    folder = RunFolder.claim(name, **options)
    folder.publish(a_status(name=folder.name), url=URL, token="secret")
    return folder


def state(folder):
    return PublishedRun.at(folder.path).state()


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def use_every_method(folder):
    folder.publish(a_status(), url=URL, token="secret")
    folder.serve_mailbox(Requests())
    folder.write_journal(RUN_ID, {"step": 1})
    folder.read_journal(RUN_ID)
    folder.close(a_status(phase="ended", stop_reason="completed"))


@pytest.mark.parametrize("umask", [0o000, 0o077])
def test_anyone_can_read_the_target_and_only_the_owner_the_token(tmp_path, monkeypatch, umask):
    monkeypatch.setenv("TRAINMON_DIR", str(tmp_path / "new"))
    before = os.umask(umask)
    try:
        folder = start()
    finally:
        os.umask(before)
    target = tmp_path / "new/targets/gpt.json"
    assert [mode(path) for path in (target, *target.parents[:2])] == [0o644, 0o755, 0o755]
    assert (mode(folder.token_path), mode(folder.path)) == (0o600, 0o700)
    assert json.loads(target.read_text())[0]["targets"] == ["127.0.0.1:18666"]
    written = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert [path for path in written if "secret" in path.read_text()] == [folder.token_path]


@pytest.mark.parametrize(
    ("reason", "outcome", "code"),
    [
        ("completed", "done", 0),
        ("requested", "done", 0),
        ("signal", "run me again", 75),
        ("error", "failed", 1),
    ],
)
def test_the_end_leaves_a_summary_and_no_token(run_dir, reason, outcome, code):
    folder = start()
    folder.close(
        a_status(
            phase="ended",
            stop_reason=reason,
            phase_seconds={"compute": 9.0},
            last_checkpoint=Checkpoint(7, "/ckpt"),
        )
    )
    folder.publish(a_status(), url=URL, token="secret")  # a late tick
    summary = json.loads((folder.path / "summary.json").read_text())
    assert (summary["format"], summary["outcome"], summary["exit_code"]) == (1, outcome, code)
    assert summary["phase_seconds"] == {"compute": 9.0}
    assert summary["last_checkpoint"]["path"] == "/ckpt"
    assert PublishedRun.at(folder.path).read("status.json")["status"]["phase"] == "ended"
    assert not folder.token_path.exists()
    RunDirectory().prune()
    assert len(list((run_dir / "targets").iterdir())) == 1  # Prometheus has yet to see the end
    folder.withdraw_target()
    assert list((run_dir / "targets").iterdir()) == []


def test_the_directory_is_fixed_at_the_claim(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TRAINMON_DIR", "relative")
    folder = RunFolder.claim("gpt")
    monkeypatch.chdir("/")
    folder.publish(a_status(), token="secret")
    assert (tmp_path / "relative/runs/gpt/token").read_text() == "secret\n"


@pytest.mark.skipif(sys.platform != "linux", reason="the default differs by system")
@pytest.mark.parametrize(("setting", "path"), [("~/x", "x"), (" ", ".local/state/trainmon")])
def test_the_directory_in_the_users_home(tmp_path, monkeypatch, setting, path):
    monkeypatch.delenv("XDG_STATE_HOME", raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("TRAINMON_DIR", setting)
    assert RunDirectory().path == tmp_path / path


@given(st.text(), st.text())
@example("gpt", "GPT")
@example("..", ".")
@example("a/b", "a-b")
@example("nul", "a.")
@example("x" * 5000, "\udc80")
def test_each_name_has_a_safe_folder_of_its_own(one, other):
    folder = layout.folder_name(one)
    assert Path("/runs", folder).resolve().parent == Path("/runs")
    assert folder.isascii()
    assert len(folder) <= 80
    assert (folder.lower() == layout.folder_name(other).lower()) == (one == other)
    assert layout.folder_name(folder) != folder or folder == one


@pytest.mark.parametrize("name", ["../../up", "", "ü\n\0\udc80", "x" * 5000], ids=range(4))
def test_any_text_is_a_name(run_dir, caplog, name):
    folder = start(name)
    assert folder.path.parent == run_dir / "runs"
    assert PublishedRun.at(folder.path).owner.name == name
    assert caplog.messages == []


def test_a_live_name_gets_a_suffix_and_an_ended_one_is_reused():
    first = start()
    assert [start().name, start().name] == ["gpt-2", "gpt-3"]
    first.close(a_status(phase="ended"))
    (first.path / ".half-written.tmp").touch()
    again = RunFolder.claim("gpt")
    assert (again.name, state(again)) == ("gpt", "live")
    assert [path.name for path in again.path.iterdir()] == ["claim-2.json"]


@pytest.mark.parametrize("was_used", [False, True])
def test_simultaneous_claims_get_different_names(was_used):
    def claim(name):
        barrier.wait()
        return RunFolder.claim(name).name

    barrier = threading.Barrier(6)
    for name in "abcde":
        if was_used:
            start(name).close(a_status(phase="ended"))
        with ThreadPoolExecutor(6) as pool:
            assert len(set(pool.map(claim, [name] * 6))) == 6


@pytest.mark.slow
def test_a_killed_run_loses_its_target_and_its_name(run_dir):
    script = "from tests.runtime.test_rundir import start; start(); print(flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script], **pipes) as child:
        child.stdout.readline()
        assert RunFolder.claim("gpt").name == "gpt-2"
        assert (run_dir / "targets/gpt.json").exists()
        child.kill()  # and not reaped: a zombie is dead too
        eventually(lambda: PublishedRun.at(run_dir / "runs/gpt").state() == "killed")
        RunFolder.claim("unrelated")
        assert not (run_dir / "targets/gpt.json").exists()
        folder = RunFolder.claim("gpt")
    assert folder.name == "gpt"
    assert not folder.token_path.exists()


def test_where_processes_cannot_be_seen_the_heartbeat_decides(monkeypatch):
    def hidden(pid):
        raise psutil.NoSuchProcess(pid)

    monkeypatch.setattr(psutil, "Process", hidden)
    assert [start().name, start().name] == ["gpt", "gpt-2"]


def test_a_deleted_working_directory_costs_one_warning(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("TRAINMON_DIR", "relative")
    monkeypatch.chdir(tmp_path)
    tmp_path.rmdir()
    use_every_method(RunFolder.claim("gpt"))
    assert len(caplog.messages) == 1


def test_a_reused_pid_is_not_the_run():
    folder = start()
    change_owner(folder.path, started_seconds=-100.0)
    assert state(folder) == "killed"


@pytest.mark.parametrize("where", [{"host": "node7"}, {"pid_space": "a container"}])
def test_elsewhere_the_heartbeat_decides(where):
    folder = start()
    change_owner(folder.path, **where, started_seconds=-100.0)
    age(folder.path, 30)
    assert RunFolder.claim("gpt").name == "gpt-2"
    age(folder.path, 61)
    assert state(folder) == "silent"
    assert RunFolder.claim("gpt").name == "gpt"


@pytest.mark.skipif(not psutil.LINUX, reason="only Linux moves start times with the clock")
@pytest.mark.parametrize("jump", [-7200, 7200])
def test_a_jump_of_the_wall_clock_frees_no_name(monkeypatch, jump):
    here, elsewhere = start("here"), start("elsewhere")
    change_owner(elsewhere.path, host="node7")
    now, boot = time.time(), psutil.boot_time()
    monkeypatch.setattr(time, "time", lambda: now + jump)
    monkeypatch.setattr(psutil._pslinux, "boot_time", lambda: boot + jump)
    monkeypatch.setattr(psutil._pslinux, "BOOT_TIME", boot + jump, raising=False)  # an older cache
    assert (state(here), state(elsewhere)) == ("live", "live")


def test_a_requeued_job_takes_its_name_back_and_the_old_process_keeps_out(monkeypatch, caplog):
    old = start(job_id="41")
    assert RunFolder.claim("gpt", job_id="41").name == "gpt-2"  # a second run in the same job
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    assert RunFolder.claim("gpt", job_id="42").name == "gpt-3"
    new = RunFolder.claim("gpt", job_id="41")
    new.publish(a_status(step=9), url=URL, token="new")
    use_every_method(old)
    assert (new.name, state(new), new.token_path.read_text()) == ("gpt", "live", "new\n")
    assert PublishedRun.at(new.path).read("status.json")["status"]["step"] == 9
    assert len(caplog.messages) == 1
    assert "another process has taken the name" in caplog.text


def test_a_damaged_claim_holds_the_name_only_for_a_while():
    folder = start()
    (folder.path / "claim-1.json").write_text("")
    assert RunFolder.claim("gpt").name == "gpt-2"
    age(folder.path, 61)
    assert RunFolder.claim("gpt").name == "gpt"


def test_a_vanished_directory_comes_back(run_dir):
    folder = start()
    before = set(run_dir.rglob("*"))
    shutil.rmtree(run_dir)
    folder.serve_mailbox(Requests())
    folder.publish(a_status(), url=URL, token="secret")
    assert set(run_dir.rglob("*")) == before
    assert state(folder) == "live"


def test_an_unusable_directory_costs_one_warning(tmp_path, monkeypatch, caplog):
    (tmp_path / "file").touch()
    monkeypatch.setenv("TRAINMON_DIR", str(tmp_path / "file/below"))
    folder = RunFolder.claim("gpt")
    use_every_method(folder)
    assert write_stacks(folder.path, 0, "stacks") is None
    assert folder.name == "gpt"
    assert len(caplog.messages) == 1


def test_a_full_disk_costs_one_warning_and_keeps_the_last_status(run_dir, monkeypatch, caplog):
    def full(descriptor, *args, **kwargs):
        os.close(descriptor)
        raise OSError(errno.ENOSPC, "No space left on device")

    folder = start()
    with monkeypatch.context() as patch:
        patch.setattr(os, "fdopen", full)
        use_every_method(folder)
    assert len(caplog.messages) == 1
    assert PublishedRun.at(folder.path).read("status.json")["status"]["name"] == "gpt"
    assert not folder.token_path.exists()
    assert list(run_dir.rglob("*.tmp")) == []


def test_another_users_directory_gets_no_token_and_is_not_believed(run_dir, monkeypatch, caplog):
    start("theirs")
    another_user = os.geteuid() + 1
    monkeypatch.setattr(os, "geteuid", lambda: another_user)
    assert not start().token_path.exists()
    assert "belongs to another user" in caplog.text
    assert RunDirectory().published() == []


def test_a_folder_left_open_is_closed(run_dir):
    (run_dir / "runs/gpt").mkdir(parents=True)
    (run_dir / "runs/gpt").chmod(0o777)
    assert mode(start().path) == 0o700


def test_a_journal_follows_the_run_id(run_dir):
    start("one").write_journal(RUN_ID, {"step": 5, "format": 7})
    other = start("other")
    assert other.read_journal(RUN_ID) == {"step": 5, "format": 7}
    assert other.read_journal("cd" * 16) is None
    for damaged in (b"{", b"[]", b"\xff", b'{"format": 2, "journal": {}}', b'{"format": 1}'):
        (run_dir / f"journals/{RUN_ID}.json").write_bytes(damaged)
        assert other.read_journal(RUN_ID) is None


def test_only_its_own_files_are_pruned_and_only_after_a_month(run_dir):
    ended, recent, live = start("ended"), start("recent"), start("live")
    for folder in (ended, recent):
        folder.close(replace(a_status(), phase="ended"))
    live.write_journal(RUN_ID, {})
    (run_dir / "journals/notes.json").touch()
    (run_dir / "runs/notes").mkdir()
    for path in (ended.path, live.path, run_dir / "journals"):
        age(path, 31 * 86400)
    age(recent.path, 29 * 86400)
    live.write_journal("cd" * 16, {})
    RunDirectory().prune()
    assert {path.name for path in (run_dir / "runs").iterdir()} == {"recent", "live", "notes"}
    assert {path.stem for path in (run_dir / "journals").iterdir()} == {"notes", "cd" * 16}


def test_a_start_prunes_every_stale_target_and_its_share_of_the_old_folders(run_dir):
    folders = [start(f"old-{number}") for number in range(50)]
    for folder in folders:
        change_owner(folder.path, started_seconds=-100.0)
        age(folder.path, 31 * 86400)
    random_state = random.getstate()
    start("new")
    assert [path.name for path in (run_dir / "targets").iterdir()] == ["new.json"]
    assert sum(not folder.path.exists() for folder in folders) in (31, 32)
    assert random.getstate() == random_state


def test_pruning_leaves_what_others_keep_in_a_runs_folder(run_dir):
    folder = start()
    folder.close(replace(a_status(), phase="ended"))
    write_stacks(folder.path, 0, "stacks")
    (folder.path / "step-100.pt").touch()
    age(folder.path, 31 * 86400)
    RunDirectory().prune()
    assert [path.name for path in folder.path.iterdir()] == ["step-100.pt"]


def test_unfinished_runs_are_those_with_no_summary_or_a_fresh_one():
    age(start("frozen").path, 1000)
    for name, seconds in (("just", 5), ("long", 100)):
        folder = start(name)
        folder.close(replace(a_status(), phase="ended"))
        age(folder.path, seconds)
    for seconds, names in ((0, ["frozen"]), (60, ["frozen", "just"])):
        found = RunDirectory().unfinished(ended_within_seconds=seconds)
        assert [run.owner.name for run in found] == names


def test_each_rank_has_its_own_stacks_file(run_dir):
    paths = [write_stacks(run_dir / "runs/gpt", rank, f"rank {rank}") for rank in (0, 1)]
    assert [path.read_text() for path in paths] == ["rank 0", "rank 1"]
