"""The shipped batch scripts, on a real Slurm."""

import json
import os
import re
import sys
import time
from pathlib import Path

import pytest

from tests.demo_support import ENDLESS, command, latest, status, steps_in, weights_in
from tests.slurm import TRACKINGS, running_cluster
from tests.support import ROOT, eventually, free_port

pytestmark = pytest.mark.slow

# `trainmon`, at a second a step until it is requeued. So on any machine the run outlasts one
# minute, and it leaves the cores to other tests meanwhile.
PACED_TRAINMON = f"""#!{sys.executable}
import os, time
from torch.optim.optimizer import register_optimizer_step_post_hook
from trainmon.cli.main import main

if "SLURM_RESTART_COUNT" not in os.environ:
    register_optimizer_step_post_hook(lambda *_: time.sleep(1))
main()
"""


@pytest.fixture
def cluster(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("PATH", f"{tmp_path}:{Path(sys.executable).parent}:{os.environ['PATH']}")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "trainmon").write_text(PACED_TRAINMON)
    (tmp_path / "trainmon").chmod(0o755)
    with running_cluster() as cluster:
        yield cluster
    for log in tmp_path.glob("*.out"):
        print(log.read_text())


def wait_until_past(step):
    def has_passed():
        time.sleep(0.5)
        return any(run["step"] > step for run in json.loads(command("list", "--json")))

    eventually(has_passed, seconds=150)


def test_a_one_minute_job_saves_in_time_requeues_and_ends_with_the_same_weights(cluster, tmp_path):
    options = ["--steps=60", "--save-every=1h"]
    job = cluster.submit("--time=1", ROOT / "deploy/slurm/train.sbatch", *options, cwd=tmp_path)
    cluster.wait_for(job, "RUNNING")
    limit = int(cluster.field(job, "EndTime"))
    assert cluster.wait_for(job, "PENDING", "FAILED", "TIMEOUT", "COMPLETED") == "PENDING"

    first = status()
    assert first["stop_reason"] == "time_limit"
    assert 0 < first["step"] == steps_in(latest("trainmon-demo")) < 60
    assert first["last_checkpoint"]["timestamp_seconds"] < limit

    cluster.run("scontrol", "update", f"JobId={job}", "TimeLimit=5")  # ample on busy cores too
    cluster.release(job)
    command("demo", *options, "--name=other", "--output=straight", "--workers=0")
    assert cluster.wait_for(job, "FAILED", "TIMEOUT", "COMPLETED") == "COMPLETED"
    assert cluster.field(job, "RestartCnt") == "1"
    assert weights_in(latest("trainmon-demo")) == weights_in(latest("straight"))


def test_scancel_saves_and_does_not_requeue(cluster, tmp_path):
    script = ROOT / "deploy/slurm/train.sbatch"
    job = cluster.submit(script, ENDLESS, "--save-every=1h", cwd=tmp_path)
    wait_until_past(0)
    cluster.run("scancel", job)
    assert cluster.wait_for(job, "PENDING", "CANCELLED") == "CANCELLED"
    assert status()["stop_reason"] == "signal"
    assert steps_in(latest("trainmon-demo")) == status()["step"]


def test_the_torchrun_script_requeues_after_a_signal_and_saves_at_scancel(cluster, tmp_path):
    job = cluster.submit(
        "--nodes=1",
        ROOT / "deploy/slurm/torchrun.sbatch",
        *[ENDLESS, "--save-every=1h", "--workers=1"],
        cwd=tmp_path,
        env={"RANKS_PER_NODE": "2", "HEAD_ADDRESS": "127.0.0.1", "HEAD_PORT": str(free_port())},
    )
    wait_until_past(0)
    cluster.run("scancel", "--signal=TERM", job)  # a warning: the job itself stays RUNNING
    assert cluster.wait_for(job, "PENDING", "FAILED", "COMPLETED") == "PENDING"
    first = status()
    assert (first["world_size"], first["stop_reason"]) == (2, "signal")
    assert steps_in(latest("trainmon-demo")) == first["step"]

    cluster.release(job)
    wait_until_past(first["step"])
    cluster.run("scancel", job)
    assert cluster.wait_for(job, "PENDING", "CANCELLED") == "CANCELLED"
    assert steps_in(latest("trainmon-demo")) == status()["step"] > first["step"]


# Takes its time over the save that SIGTERM asks for, as a real one does.
SLOW_SAVER = """
import pathlib, signal, sys, time
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
pathlib.Path("started").touch()
signal.sigwait([signal.SIGTERM])
time.sleep(3)
pathlib.Path("saved").touch()
sys.exit(75)
"""


@pytest.mark.parametrize("tracking", TRACKINGS)
def test_each_ending_that_the_manual_advises_lets_the_save_finish(tmp_path, monkeypatch, tracking):
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    blocks = re.findall(r"```sh\n(.*?)```", (ROOT / "docs/preemption.md").read_text(), re.DOTALL)
    folders = {tmp_path / str(n): block for n, block in enumerate(blocks) if "train.py" in block}
    with running_cluster(tracking) as cluster:
        for folder, ending in folders.items():
            folder.mkdir()
            (folder / "train.py").write_text(SLOW_SAVER)
            (folder / "job.sh").write_text(f"#!/bin/bash\n{ending}")
            cluster.submit("job.sh", cwd=folder)
            eventually((folder / "started").exists)
        cluster.clear()
    assert [(folder / "saved").exists() for folder in folders] == [True, True]


def test_the_torchrun_script_lets_slurm_decide_how_long_a_save_may_take(cluster, tmp_path):
    (tmp_path / "torchrun").write_text("#!/bin/sh\necho $TORCH_ELASTIC_SHUTDOWN_TIMEOUT > waits\n")
    (tmp_path / "torchrun").chmod(0o755)
    job = cluster.submit("--nodes=1", ROOT / "deploy/slurm/torchrun.sbatch", cwd=tmp_path)
    assert cluster.wait_for(job, "FAILED", "COMPLETED") == "COMPLETED"
    assert (tmp_path / "waits").read_text() == "3600\n"
