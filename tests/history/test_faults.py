"""A disk that is full, hung or emptied, and a process that is killed."""

import errno
import shutil
import signal
import subprocess
import sys
import threading
import tracemalloc

import pytest

import trainmon
from tests.support import ROOT, eventually
from trainmon.loop import extensions, outputs
from trainmon.runs.find import find_history
from trainmon.runtime.directory import files
from trainmon.runtime.history import backlog
from trainmon.runtime.history.reading import curves


class Disk:
    def __init__(self, append):
        self._append, self.is_full, self.answers = append, False, threading.Event()
        self.answers.set()

    def append(self, path, data):
        self.answers.wait()
        if self.is_full:
            self._append(path, data[: len(data) // 2] if path.suffix == ".arrows" else b"")
            raise OSError(errno.ENOSPC, "No space left on device")
        self._append(path, data)


@pytest.fixture
def disk(monkeypatch):
    disk = Disk(files.append)
    monkeypatch.setattr(files, "append", disk.append)
    for module in (backlog, extensions):
        monkeypatch.setattr(module, "MAX_BACKLOG_BYTES", 200_000)
    yield disk
    disk.answers.set()


def train(rec, steps):
    """Ends with a write, or a try at one."""
    for step in range(rec.status().step + 1, rec.status().step + steps + 1):
        rec.step(loss=float(step))
    rec._run.hurry_history(0.1 if steps > 100 else 60)


def test_a_disk_that_is_full_for_a_while_loses_nothing(recorder, disk, warnings):
    with recorder() as rec:
        for disk.is_full in (False, True, True, False):
            train(rec, 10)
    assert trainmon.history("test")["loss"].tolist() == list(range(1, 41))
    (warning,) = warnings()
    assert "No space left on device" in warning


@pytest.mark.parametrize("fault", ["full", "hung"])
@pytest.mark.slow
def test_a_lasting_fault_costs_a_warning_and_a_marked_gap_but_no_memory(
    recorder, disk, warnings, monkeypatch, fault
):
    monkeypatch.setattr(outputs, "HUNG_SECONDS", 0.5)
    with recorder(log_every="off") as rec:
        train(rec, 10)
        disk.is_full = fault == "full"
        if fault == "hung":
            disk.answers.clear()
        train(rec, 30_000)
        tracemalloc.start()
        train(rec, 50_000)
        grown, _ = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        eventually(warnings)
        monkeypatch.setattr(outputs, "HUNG_SECONDS", 60)
        disk.is_full = False
        disk.answers.set()
        eventually(lambda: any(e["kind"] == "gap" for e in find_history("test").events()))
        train(rec, 10)
    assert grown < 300_000  # to keep those steps would take 800,000
    assert (len(warnings()), rec.status().step) == (1, 80_020)

    found, history = find_history("test"), trainmon.history("test")
    (gap,) = [(e["step"], e["last_step"]) for e in found.events() if e["kind"] == "gap"]
    kept = history["step"][history["loss"] == history["step"]].tolist()
    assert kept == [step for step in range(1, 80_021) if not gap[0] <= step <= gap[1]]
    ((first, last),) = curves(found)["gaps"]
    assert gap[0] <= first < last == gap[1] == 80_010


def test_a_loop_that_outruns_the_heartbeat_leaves_no_gap(recorder, disk, monkeypatch):
    monkeypatch.setattr(extensions, "CATCH_UP_SECONDS", 60)
    with recorder() as rec:
        for step in range(1, 100_001):
            rec.step(loss=float(step))
    assert trainmon.history("test")["loss"].tolist() == list(range(1, 100_001))


def test_a_history_that_is_deleted_comes_back(recorder, run_dir):
    with recorder() as rec:
        train(rec, 5)
        eventually(lambda: shutil.rmtree(run_dir / "history", True) or not any(run_dir.glob("h*")))
        train(rec, 5)
    assert trainmon.history("test")["loss"].tolist() == [6, 7, 8, 9, 10]
    gaps = [(e["step"], e["last_step"]) for e in find_history("test").events() if "last_step" in e]
    assert gaps == [(1, 5)]


def test_a_pyarrow_that_does_not_load_costs_a_warning(recorder, monkeypatch, warnings):
    monkeypatch.setitem(sys.modules, "trainmon.loop.history", None)
    with recorder() as rec:
        train(rec, 3)
    assert (rec.status().step, ["without a history" in w for w in warnings()]) == (3, [True])


SCRIPT = """
import json, os, pathlib, signal, sys, time, trainmon
checkpoint, kill_at = pathlib.Path(sys.argv[1]), int(sys.argv[2])

def save(step):
    checkpoint.write_text(json.dumps(rec.state_dict()))
    if step == kill_at:
        os.kill(os.getpid(), signal.SIGKILL)

rec = trainmon.Recorder("killed", total_steps=300, save=save, save_every="100 steps", serve=False)
if checkpoint.exists():
    rec.load_state_dict(json.loads(checkpoint.read_text()))
with rec:
    for done in rec.steps():
        rec.step(loss=done + 1, attempt=kill_at)
        if done + 1 == kill_at:
            time.sleep(600)
"""


@pytest.mark.slow
def test_kills_leave_one_row_a_step(tmp_path):
    def start(kill_at):
        command = [sys.executable, "-c", SCRIPT, tmp_path / "checkpoint", str(kill_at)]
        return subprocess.Popen(command, cwd=ROOT)

    assert start(100).wait() == -signal.SIGKILL  # the moment that its checkpoint is complete
    process = start(250)
    try:  # with no further step, save or reader to prompt the write
        eventually(lambda: len(trainmon.history("killed")["step"]) == 250)
    finally:
        process.kill()
        process.wait()
    assert start(0).wait() == 0

    history = trainmon.history("killed")
    assert history["step"].tolist() == history["loss"].tolist() == list(range(1, 301))
    assert history["attempt"].tolist() == [100] * 100 + [250] * 100 + [0] * 100
