"""What each release wrote opens whole, and a run goes on from it as if it had never stopped."""

import json
import os
import subprocess
import sys
import time
from contextlib import nullcontext

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp

import trainmon
from tests.compat import frameworks
from tests.compat.loops import BATCHES, EPOCHS, STATES, Loop
from tests.support import ROOT, eventually


def read(path):
    return json.loads(path.read_text())


def warnings(status):
    return [event.text for event in status.events if event.kind == "warning"]


def check_the_rest(loop, run_id):
    """Trains the resumed loop to its end."""
    undisturbed = Loop(accumulation=loop.accumulation)
    expected, status = undisturbed.train(), loop.train()
    assert sorted(loop.work) == sorted(undisturbed.work)
    assert (status.stop_reason, warnings(status)) == ("completed", [])
    assert (status.run_id, status.restarts) == (run_id, 1)
    assert (status.step, status.epoch) == (expected.step, EPOCHS)
    assert (status.samples, status.tokens) == (2 * EPOCHS * BATCHES, 16 * EPOCHS * BATCHES)
    return status


@pytest.mark.parametrize("name", STATES)
def test_a_state_resumes(stored, name):
    state = read(stored / f"states/{name}.json")
    loop = Loop(accumulation=STATES[name].get("accumulation", 1))
    loop.load_state_dict(state)
    status = loop.recorder.status()
    assert status.step == status.last_checkpoint.step == STATES[name]["step"]
    assert status.samples == state["recorder"]["samples"]
    check_the_rest(loop, state["recorder"]["run_id"])


def test_a_state_keeps_what_the_run_had_measured(stored):
    loop, statuses = Loop(save=lambda loop, step: None, epochs=40, save_every="50 steps"), []
    loop.recorder.load_state_dict(read(stored / "long-run.json"))
    loop.train(lambda: statuses.append(loop.recorder.status()))
    first, later = statuses[0], statuses[20]
    assert (first.step, first.total_steps, first.observed_epoch_batches) == (101, 200, BATCHES)
    # 79 steps, 32 evaluations, and two saves, whose cost this process has yet to see.
    assert later.eta_seconds == pytest.approx(79 + 32 * 3 + 2 * 2, abs=1)


@pytest.mark.filterwarnings("ignore:torch.distributed is ")
def test_a_distributed_checkpoint_that_holds_the_recorder_resumes(stored):
    """dcp loads the keys that a fresh state has, and fails on one that the release lacked."""
    loop = Loop()
    state = {"weights": torch.zeros(3), "recorder": loop.recorder}
    dcp.load(state, checkpoint_id=stored / "dcp")
    status = loop.recorder.status()
    assert (state["weights"].tolist(), status.step, status.samples) == ([0, 1, 2], 7, 14)
    loop.work = read(stored / "states/mid-epoch.json")["work"]  # of a run like it, at that step
    check_the_rest(loop, status.run_id)


def test_checkpoint_folders_are_found_in_their_order_and_pruned(stored):
    """The release saved steps 4, 8 and 12, rolled back to 6, and was killed in a save."""
    checkpoints = trainmon.Checkpoints(stored / "checkpoints", keep=3)
    assert checkpoints.latest().name == "step-00000006.2"
    loop, state = Loop(), read(checkpoints.latest() / "state.json")
    loop.load_state_dict(state)
    check_the_rest(loop, state["recorder"]["run_id"])

    path = checkpoints.save(15, lambda folder: (folder / "state.json").write_text("{}"))
    assert checkpoints.latest() == path
    names = sorted(each.name for each in checkpoints.folder.iterdir())
    assert names == ["step-00000006.2", "step-00000012", "step-00000015"]


@pytest.fixture
def runs(stored, monkeypatch):
    """The stored run directory, last written an hour ago by runs on another host."""
    folder = stored / "run-directory"
    for path in folder.rglob("*"):
        os.utime(path, (time.time() - 3600,) * 2)
    monkeypatch.setenv("TRAINMON_DIR", str(folder))
    return folder


def command(*words):
    result = subprocess.run(
        [sys.executable, "-m", "trainmon", *words], cwd=ROOT, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


def is_part_of(part, whole):
    if isinstance(part, dict):
        return all(key in whole and is_part_of(part[key], whole[key]) for key in part)
    if isinstance(part, list):
        return len(part) == len(whole) and all(map(is_part_of, part, whole))
    return part == whole


@pytest.mark.slow
def test_the_command_shows_all_that_a_run_directory_holds(runs):
    listed = {run["name"]: run for run in json.loads(command("list", "--json"))}
    assert {name: (run["state"], run["stop_reason"]) for name, run in listed.items()} == {
        "completed": ("ended", "completed"),
        "Preempted Run": ("ended", "signal"),
        "failed": ("ended", "error"),
        "killed": ("silent", None),
    }
    for path in runs.glob("runs/*/status.json"):
        published = read(path)["status"]
        assert is_part_of(published, listed[published["name"]])
    assert json.loads(command("status", "Preempted Run", "--json")) == listed["Preempted Run"]
    assert "/data/step-7" in command("status", "killed")


def test_a_killed_run_takes_its_name_back_and_counts_what_it_lost(stored, runs):
    loop, state = Loop("killed"), read(stored / "killed-run.json")
    loop.load_state_dict(state)
    status = check_the_rest(loop, state["recorder"]["run_id"])
    assert (status.name, status.redone_steps) == ("killed", 3)

    released, today = (read(runs / f"runs/{name}/summary.json") for name in ("completed", "killed"))
    assert released.keys() <= today.keys()
    assert (today["format"], today["outcome"], today["exit_code"]) == (1, released["outcome"], 0)
    assert not (runs / "runs/killed/token").exists()


def test_a_command_that_the_first_release_leaves_in_the_run_directory_is_obeyed(run_dir):
    folder = run_dir / "runs/live"

    def step_and_read_the_reply():
        rec.step()
        path = folder / "replies/1-a.json"
        return path.exists() and (reply := read(path))["state"] == "done" and reply

    with trainmon.Recorder("live", serve=False) as rec:
        process_id = eventually(lambda: [read(path) for path in folder.glob("status.json")])
        letter = {"format": 1, "process_id": process_id[0]["process_id"], "action": "schedule"}
        (folder / "commands").mkdir(0o700, exist_ok=True)
        (folder / "draft").write_text(
            json.dumps(letter | {"save": True, "changes": {"log_every": "2h"}})
        )
        (folder / "draft").rename(folder / "commands/1-a.json")
        reply = eventually(step_and_read_the_reply)
    assert rec.status().schedule["log_every"] == "2h"
    assert reply.keys() >= {"format", "id", "action", "state", "step", "path", "error"}


@pytest.mark.slow
@pytest.mark.xdist_group("frameworks")
@pytest.mark.filterwarnings("ignore:::.*lightning.*")  # its advice on workers and resuming
@pytest.mark.parametrize(
    ("train", "checkpoint"),
    [
        (frameworks.train_with_transformers, "transformers/checkpoint-7"),
        (frameworks.train_with_lightning, "lightning/checkpoints/last-step=7.ckpt"),
    ],
    ids=["transformers", "lightning"],
)
def test_a_frameworks_checkpoint_resumes(stored, tmp_path, train, checkpoint):
    _, undisturbed = train(tmp_path / "undisturbed")
    # The Trainer pickled its random state under NumPy 2, whose name for this NumPy 1 lacks.
    rebuild = np.zeros(0).__reduce__()[0], "numpy._core.multiarray._reconstruct"
    is_trainer = train is frameworks.train_with_transformers
    with torch.serialization.safe_globals([rebuild]) if is_trainer else nullcontext():
        status, weights = train(tmp_path / "resumed", checkpoint=stored / checkpoint)

    assert weights == pytest.approx(undisturbed, rel=1e-5)  # begun by another build of torch
    assert (status.stop_reason, warnings(status)) == ("completed", [])
    assert (status.step, status.epoch, status.samples) == (frameworks.STEPS, 2, 20)
    assert (status.restarts, status.counters.steps) == (1, frameworks.STEPS - frameworks.STOP_STEP)
