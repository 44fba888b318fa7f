"""The image's entry point as process 1 of a real PID namespace. No image is built."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import psutil
import pytest

from tests.deploy.shipped import CONTAINER
from tests.support import ROOT, eventually, missing, program
from trainmon import Checkpoints
from trainmon.core.status import RUN_ME_AGAIN

pytestmark = pytest.mark.slow

DOCKERFILE = (ROOT / "Dockerfile").read_text()
ENTRYPOINT = json.loads(re.search(r"^ENTRYPOINT (.*)", DOCKERFILE, re.M)[1])

TRAINER = """
import pathlib, sys, time, trainmon

def save(step):
    time.sleep(0.5)  # long enough to be cut short if the container ended with its shell
    pathlib.Path("saved").write_text(str(step))

with trainmon.Recorder("demo", save=save, serve=False) as rec:
    while not rec.step().stop:
        time.sleep(0.01)
sys.exit(rec.exit_code)
"""


def preempt(arguments, folder, run_dir):
    """Signals only process 1, as a container runtime does. Returns its exit code and summary."""
    program(ENTRYPOINT[0])
    isolated = [program("unshare"), "--map-current-user", "--pid", "--kill-child", "--mount-proc"]
    if subprocess.run([*isolated, "true"]).returncode:
        missing("user and PID namespaces")
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    status = run_dir / "runs/demo/status.json"

    def is_training():
        assert runtime.poll() is None
        return status.exists() and json.loads(status.read_text())["status"]["step"]

    with psutil.Popen([*isolated, *ENTRYPOINT, *arguments], cwd=folder, env=environment) as runtime:
        try:
            eventually(is_training, 150)
            [process_1] = runtime.children()
            process_1.terminate()
            code = runtime.wait(60)
        finally:
            if runtime.is_running():
                runtime.kill()
    return code, json.loads((run_dir / "runs/demo/summary.json").read_text())


def test_the_job_saves_on_sigterm_and_asks_to_be_run_again(tmp_path, run_dir):
    assert "command" not in CONTAINER
    arguments = [each.replace("/data", str(tmp_path)) for each in CONTAINER["args"]]
    code, summary = preempt(arguments, tmp_path, run_dir)
    assert (code, summary["stop_reason"]) == (RUN_ME_AGAIN, "signal")
    assert summary["last_checkpoint"]["step"] == summary["step"]
    assert summary["last_checkpoint"]["path"] == str(Checkpoints(tmp_path / "checkpoints").latest())


@pytest.mark.parametrize("script", ["echo start; exec {}", "trap : TERM; {}; exit $?"])
def test_a_trainer_behind_a_shell_saves_too(script, tmp_path, run_dir):
    trainer = shlex.join([sys.executable, "-c", TRAINER])
    code, summary = preempt(["sh", "-c", script.format(trainer)], tmp_path, run_dir)
    assert code == RUN_ME_AGAIN
    assert (tmp_path / "saved").read_text() == str(summary["step"])


def test_the_build_context_is_enough_to_build_the_package(tmp_path):
    allowed = re.findall(r"^!(.+)", (ROOT / ".dockerignore").read_text(), re.M)
    for name in allowed:
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, tmp_path / name)
    assert set(re.findall(r"/src/(\S+)", DOCKERFILE)) <= set(allowed)
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel"], cwd=tmp_path, check=True
    )
    [wheel] = tmp_path.glob("dist/*.whl")
    with zipfile.ZipFile(wheel) as archive:
        assert {"trainmon/cli/demo.py", "trainmon/server/static/index.html"} <= {
            *archive.namelist()
        }
