"""Writes what a release leaves on its users' disks, and records its public interface.

Usage, in a checkout of the release: python -m tests.compat.store

The result is the folder tests/compat/stored/VERSION. Commit it, and never write it again.
"""

import json
import multiprocessing
import os
import shutil
import signal
import socket
import tempfile
from pathlib import Path
from unittest import mock

import torch
import torch.distributed.checkpoint as dcp

import trainmon
from tests.compat import frameworks, interface, scripts
from tests.compat.loops import STATES, Loop
from tests.support import eventually

STORED = Path(__file__).with_name("stored").absolute()


def write_json(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(data, indent=1) + "\n")


def save_at(wanted, write):
    def save(loop, step):
        loop.now += 2
        if step == wanted:
            write(loop)
        return f"/data/step-{step}"

    return save


def write_state(name, step, **settings):
    def write(loop):
        write_json(Path(f"states/{name}.json"), loop.state_dict())

    Loop(save=save_at(step, write), **settings).train()


def write_long_run():
    """Long enough to have measured its pace: steps of 1 s, evaluations of 3 s and saves of 2 s."""

    def write(loop):
        write_json(Path("long-run.json"), loop.recorder.state_dict())

    Loop(save=save_at(100, write), epochs=40, save_every="50 steps").train()


def write_distributed_checkpoint():
    def write(loop):
        dcp.save({"weights": torch.arange(3.0), "recorder": loop.recorder}, checkpoint_id="dcp")

    Loop(save=save_at(7, write), save_every="7 steps").train()


def write_checkpoints():
    """Steps 4, 8 and 12, a rollback to step 6, and a save that was killed."""
    checkpoints = trainmon.Checkpoints("checkpoints", keep=None)

    def save(loop, step):
        if step in (4, 8, 12):
            checkpoints.save(step, lambda to: write_json(to / "state.json", loop.state_dict()))

    def write_twice(loop):
        for _ in range(2):
            checkpoints.save(6, lambda to: write_json(to / "state.json", loop.state_dict()))

    def write_half(folder):
        (folder / "state.json").write_text("{")
        os.kill(os.getpid(), signal.SIGKILL)

    Loop(save=save, save_every="4 steps").train()
    Loop(save=save_at(6, write_twice), save_every="6 steps").train()
    in_a_child(lambda: checkpoints.save(99, write_half))


def write_run_directory():
    """Runs that completed, were preempted, failed, and were killed 3 steps after a save."""
    folder = Path("run-directory").absolute()

    def run(name, step, action):
        def write(loop):
            if name == "killed":
                write_json(Path("killed-run.json"), loop.state_dict())

        def after_step():
            if loop.recorder.status().step == step:
                action()

        loop = Loop(name, save_at(7, write), save_every="7 steps", serve=True, port=0, token="t")
        loop.train(after_step)

    def die_once_published():
        paths = [folder / "runs/killed/status.json", folder / "journals"]
        eventually(lambda: '"step": 10' in paths[0].read_text())
        eventually(lambda: any('"step": 10' in p.read_text() for p in paths[1].glob("*.json")))
        os.kill(os.getpid(), signal.SIGKILL)

    with mock.patch.dict(os.environ, TRAINMON_DIR=str(folder)):
        in_a_child(lambda: run("completed", None, None))
        in_a_child(lambda: run("Preempted Run", 8, lambda: signal.raise_signal(signal.SIGTERM)))
        in_a_child(lambda: run("failed", 9, lambda: 1 / 0))
        in_a_child(lambda: run("killed", 10, die_once_published))
    for claim in folder.glob("runs/*/claim-*.json"):  # which name this machine's boot
        claim.write_text(json.dumps(json.loads(claim.read_text()) | {"pid_space": "boot"}) + "\n")


def write_frameworks_checkpoints():
    frameworks.train_with_transformers("transformers", stop=True)
    frameworks.train_with_lightning("lightning", stop=True)


def write_scripts_checkpoints():
    scripts.run_demo("demo", scripts.STOP_STEP)
    scripts.run_plain_example("plain-example", scripts.STOP_STEP)


def write_interface():
    Path("interface").mkdir()
    for name, describe in interface.PARTS.items():
        Path(f"interface/{name}.txt").write_text("\n".join(sorted(set(describe()))) + "\n")


def in_a_child(function):
    child = multiprocessing.get_context("fork").Process(target=function)
    child.start()
    child.join()


def main():
    with (
        tempfile.TemporaryDirectory() as folder,
        tempfile.TemporaryDirectory() as unwanted_runs,
        mock.patch.dict(os.environ, TRAINMON_DIR=unwanted_runs),
        mock.patch.object(socket, "gethostname", return_value="node1"),
    ):
        os.chdir(folder)
        for name, settings in STATES.items():
            write_state(name, **settings)
        write_long_run()
        write_checkpoints()
        write_run_directory()
        write_distributed_checkpoint()
        write_frameworks_checkpoints()
        write_scripts_checkpoints()
        write_interface()
        for path in filter(Path.is_file, Path().rglob("*")):
            assert folder.encode() not in path.read_bytes(), f"{path} names this machine's folders"
        shutil.copytree(folder, STORED / trainmon.__version__)


if __name__ == "__main__":
    main()
