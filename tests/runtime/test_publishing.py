"""What a live recorder keeps in the run directory."""

import signal
import subprocess
import sys

import pytest

from tests.support import eventually
from trainmon import Recorder
from trainmon.runtime.directory.layout import STATUS, PublishedRun


def published(run_dir):
    return PublishedRun.at(run_dir / "runs/job").read(STATUS)["status"]


@pytest.mark.slow
def test_a_save_is_published_before_the_loop_goes_on(run_dir):
    script = """
import os, trainmon
from trainmon.loop import publisher
publisher.PUBLISH_SECONDS = publisher.SAVE_SECONDS = 600
with trainmon.Recorder("job", serve=False, save=str, save_every="3 steps") as rec:
    for _ in range(6):
        rec.step()
    os.kill(os.getpid(), 9)
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == -signal.SIGKILL
    assert published(run_dir)["last_checkpoint"]["step"] == 6


def test_frequent_log_lines_do_not_hold_the_heartbeat_back(run_dir, monkeypatch):
    monkeypatch.setattr("trainmon.loop.publisher.PUBLISH_SECONDS", 1.0)

    def step_and_look():
        rec.step()
        return published(run_dir)["step"]

    with Recorder("job", serve=False, progress=False, log_every="1 step") as rec:
        assert eventually(step_and_look, seconds=20) > 0


def test_time_in_a_step_that_never_ends_is_not_published_as_goodput(run_dir, monkeypatch, clock):
    monkeypatch.setattr("trainmon.loop.publisher.PUBLISH_SECONDS", 0.01)
    with Recorder("job", serve=False, clock=clock) as rec:
        for _ in range(6):
            clock.advance(1)
            rec.step()
        clock.advance(20)
        eventually(lambda: published(run_dir)["elapsed_seconds"] == 26)
        assert published(run_dir)["goodput_ratio"] == pytest.approx(6 / 26)
