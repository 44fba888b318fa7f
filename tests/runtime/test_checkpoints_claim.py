"""What a run does before its first step: check the folder, and keep other runs out of it."""

import errno
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest

from tests.support import eventually
from trainmon.runtime.checkpoints import claim, folder_of

RUN = """
import os, socket, sys
from trainmon.runtime.checkpoints import claim, folder_of

folder, host = folder_of(sys.argv[1]), sys.argv[2]
socket.gethostname = lambda: host
claim.BEAT_SECONDS = 0.05
print("ready", flush=True)
input()
try:
    with folder.claimed():
        print("claimed", flush=True)
        for order in map(str.strip, sys.stdin):
            if order == "start a worker":
                ends = os.pipe()
                if (pid := os.fork()) == 0:
                    os.read(ends[0], 1)
                print(pid, flush=True)
            elif order == "let a child exit":
                if os.fork() == 0:
                    sys.exit()
                print(os.wait()[1], flush=True)
            elif order == "save":
                print(folder.save(1, lambda to: (to / "w").touch(), alone=True, scalars=None))
except RuntimeError as error:
    print(error, flush=True)
"""

pytestmark = pytest.mark.skipif(not hasattr(os, "fork"), reason="forks and sends signals")


@pytest.fixture
def folder(tmp_path):
    return folder_of(tmp_path / "new" / "check [points]")


@pytest.fixture
def launch(folder):
    """Starts a run in another process, which claims the folder at the first line that it gets."""
    with ExitStack() as stack:

        def start(host=None):
            command = [sys.executable, "-c", RUN, folder.path, host or socket.gethostname()]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            run = stack.enter_context(subprocess.Popen(command, text=True, bufsize=1, **pipes))
            stack.callback(run.kill)
            assert run.stdout.readline() == "ready\n"
            return run

        yield start


@pytest.fixture
def hold(launch):
    def start(host=None):
        run = launch(host)
        assert ask(run, "go") == "claimed"
        return run

    return start


@pytest.fixture
def no_waiting(monkeypatch):
    """A run announces that it waits for a heartbeat."""
    monkeypatch.setattr(claim.logger, "warning", lambda *words: pytest.fail("it waited"))


def ask(run, order):
    run.stdin.write(f"{order}\n")
    return run.stdout.readline().strip()


def holders(folder):
    claims = [path for path in folder.path.glob(".trainmon-claim-*") if not path.suffix]
    return [json.loads(path.read_text())["pid"] for path in claims]


def write(path):
    (path / "weights").touch()


def test_many_ranks_check_the_folder_at_once_and_leave_nothing(folder):
    together = threading.Barrier(8)

    def check(rank):
        together.wait()
        folder.check_writable()

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(check, range(8)))
    assert list(folder.path.iterdir()) == []


@pytest.mark.parametrize("below", ["", "deeper/down"])
def test_a_file_in_the_way_is_named(tmp_path, below):
    (tmp_path / "out").touch()
    with pytest.raises(NotADirectoryError, match="is a file, not a folder") as raised:
        folder_of(tmp_path / "out" / below).check_writable()
    assert f"checkpoints in {tmp_path / 'out' / below}:" in str(raised.value)


@pytest.mark.parametrize(
    ("owner", "call", "code"),
    [(Path, "mkdir", errno.EROFS), (Path, "open", errno.EACCES), (os, "fsync", errno.EDQUOT)],
)
def test_an_unwritable_folder_is_named_with_the_cause(tmp_path, monkeypatch, owner, call, code):
    def refuse(*arguments, **options):
        raise OSError(code, os.strerror(code))

    with monkeypatch.context() as patch:
        patch.setattr(owner, call, refuse)
        with pytest.raises(OSError, match=os.strerror(code)) as raised:
            folder_of(tmp_path).check_writable()
    assert (raised.value.errno, str(tmp_path) in str(raised.value)) == (code, True)
    assert list(tmp_path.iterdir()) == []


def test_a_second_run_in_one_process_is_refused_by_any_path(folder, tmp_path, no_waiting):
    (tmp_path / "link").symlink_to(folder.path)
    with folder.claimed():
        for second in (folder, folder_of(tmp_path / "link")):
            with pytest.raises(RuntimeError, match=f"pid {os.getpid()} on"), second.claimed():
                pass
        assert holders(folder) == [os.getpid()]


def test_an_error_in_the_run_frees_the_folder(folder):
    threads = set(threading.enumerate())
    with suppress(KeyboardInterrupt), folder.claimed():
        raise KeyboardInterrupt
    assert list(folder.path.iterdir()) == []
    assert set(threading.enumerate()) <= threads


def test_a_run_claims_again_a_folder_that_was_deleted_under_it(folder):
    with folder.claimed():
        shutil.rmtree(folder.path)
        folder.save(1, write, alone=True, scalars=None)
        assert holders(folder) == [os.getpid()]


def test_a_copy_of_a_live_runs_folder_is_free(folder, tmp_path, monkeypatch):
    monkeypatch.setattr(claim, "SILENCE_SECONDS", 0)
    monkeypatch.setattr(claim, "BEAT_SECONDS", 600)
    with folder.claimed():
        copy = folder_of(shutil.copytree(folder.path, tmp_path / "copy"))
        with copy.claimed():
            pass
    assert list(copy.path.iterdir()) == []


@pytest.mark.parametrize("damage", [b"", b"[]", b"{}", b"\xff"])
def test_a_damaged_claim_is_outwaited(folder, monkeypatch, damage):
    monkeypatch.setattr(claim, "SILENCE_SECONDS", 0)
    folder.check_writable()
    (folder.path / ".trainmon-claim-0").write_bytes(damage)
    with folder.claimed():
        assert holders(folder) == [os.getpid()]


def test_a_claim_that_this_process_could_not_remove_does_not_lock_it_out(folder, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(claim, "_remove", lambda path: None)
        with folder.claimed():
            pass
    with folder.claimed():
        assert holders(folder) == [os.getpid()]


@pytest.mark.slow
@pytest.mark.parametrize("host", [socket.gethostname(), "elsewhere"], ids=["here", "elsewhere"])
def test_a_live_run_is_named_and_leaves_nothing_at_its_end(folder, hold, monkeypatch, host):
    monkeypatch.setattr(claim, "SILENCE_SECONDS", 600)
    run = hold(host)
    with pytest.raises(RuntimeError) as raised, folder.claimed():
        pass
    assert f"{folder.path} is in use by another run (pid {run.pid} on {host})" in str(raised.value)
    run.stdin.close()
    assert (run.wait(), list(folder.path.iterdir())) == (0, [])


@pytest.mark.slow
def test_a_suspended_run_on_this_host_keeps_its_folder(folder, hold, no_waiting):
    run = hold()
    run.send_signal(signal.SIGSTOP)
    with pytest.raises(RuntimeError, match=f"pid {run.pid}"), folder.claimed():
        pass


@pytest.mark.slow
def test_a_forked_child_does_not_release_it(folder, hold):
    run = hold()
    assert ask(run, "let a child exit") == "0"
    assert holders(folder) == [run.pid]


@pytest.mark.slow
def test_after_sigkill_the_folder_is_free_at_once_though_workers_live(folder, hold, no_waiting):
    run = hold()
    worker = int(ask(run, "start a worker"))
    try:
        run.kill()
        run.wait()
        with folder.claimed():
            assert holders(folder) == [os.getpid()]
    finally:
        os.kill(worker, signal.SIGKILL)


@pytest.mark.slow
def test_a_run_that_died_elsewhere_is_outwaited(folder, hold, monkeypatch):
    monkeypatch.setattr(claim, "SILENCE_SECONDS", 0.3)
    run = hold("elsewhere")
    eventually(lambda: len(list(folder.path.iterdir())) > 1)  # it has left a beat too
    run.kill()
    run.wait()
    with folder.claimed():
        assert holders(folder) == [os.getpid()]
    assert list(folder.path.iterdir()) == []


@pytest.mark.slow
def test_a_requeued_job_does_not_wait(folder, hold, monkeypatch, no_waiting):
    monkeypatch.setenv("SLURM_JOB_ID", "41")
    run = hold("elsewhere")
    run.kill()
    run.wait()
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    with folder.claimed():
        assert holders(folder) == [os.getpid()]


@pytest.mark.slow
def test_a_frozen_run_that_was_taken_for_dead_saves_no_more(folder, hold, monkeypatch):
    monkeypatch.setattr(claim, "SILENCE_SECONDS", 0)
    run = hold("elsewhere")
    run.send_signal(signal.SIGSTOP)
    os.waitpid(run.pid, os.WUNTRACED)
    with folder.claimed():
        run.send_signal(signal.SIGCONT)
        assert f"(pid {os.getpid()} on {socket.gethostname()}) has taken over" in ask(run, "save")
        assert (folder.latest(), holders(folder)) == (None, [os.getpid()])


@pytest.mark.slow
def test_of_runs_that_start_together_exactly_one_gets_the_folder(launch):
    runs = [launch(host) for host in (None, None, "one", "another")]
    for run in runs:
        run.stdin.write("go\n")
    answers = [run.stdout.readline() for run in runs]
    assert answers.count("claimed\n") == 1
    assert sum("is in use by" in answer for answer in answers) == 3


def test_two_claims_that_cross_do_not_both_stand(folder, monkeypatch):
    both_saw_it_free, write_claim, waited = threading.Barrier(2), claim._Claim._write, set()

    def write_together(self):
        if self not in waited:
            waited.add(self)
            both_saw_it_free.wait(60)
        write_claim(self)

    monkeypatch.setattr(claim._Claim, "_write", write_together)
    with ExitStack() as stack, ThreadPoolExecutor(2) as pool:
        tries = [pool.submit(stack.enter_context, folder.claimed()) for _ in range(2)]
        assert {type(each.exception()) for each in tries} == {type(None), claim.InUseError}
