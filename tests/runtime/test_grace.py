import pytest
import torch

from trainmon import Recorder
from trainmon.runtime.grace import grace_in_force
from trainmon.runtime.slurm import SlurmJob

VARIABLE = "TORCH_ELASTIC_SHUTDOWN_TIMEOUT"


def job_with(kill_wait):
    job = SlurmJob("7")
    job.grace_seconds = kill_wait
    return job


@pytest.mark.parametrize(
    ("declared", "job", "seconds"),
    [
        (None, None, 30),
        (None, job_with(None), 30),
        (None, job_with(120), 120),
        (600, job_with(120), 600),
    ],
)
def test_without_torchrun_it_is_the_users_or_else_slurms(monkeypatch, declared, job, seconds):
    monkeypatch.setenv(VARIABLE, "5")
    assert grace_in_force(declared, job).seconds == seconds


@pytest.mark.parametrize(
    ("version", "variable", "declared", "kill_wait", "seconds", "remedy"),
    [
        ("2.13.0+cpu", "", None, 120, 30, VARIABLE),
        ("2.13.0+cpu", "", 120, None, 30, VARIABLE),
        ("2.12.0a0+git1", "90", None, 120, 90, VARIABLE),
        ("2.13.0", "90", None, None, 90, VARIABLE),
        ("2.13.0", "3600", None, 120, 120, "grace_period"),
        ("2.11.0", "3600", None, 120, 30, "before PyTorch 2.12"),
        ("2.4.1", "3600", None, 10, 10, "grace_period"),
    ],
)
def test_under_torchrun_the_shorter_period_counts(
    monkeypatch, version, variable, declared, kill_wait, seconds, remedy
):
    monkeypatch.setattr(torch, "__version__", version)
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "none")
    monkeypatch.setenv(VARIABLE, variable)
    grace = grace_in_force(declared, job_with(kill_wait))
    assert (grace.seconds, remedy in grace.remedy) == (seconds, True)


def test_a_save_that_torchrun_would_cut_short_warns(monkeypatch, caplog, clock):
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "none")
    monkeypatch.delenv(VARIABLE, raising=False)
    settings = {"grace_period": "120s", "save_every": "2 steps", "serve": False, "clock": clock}
    with Recorder(save=lambda step: clock.advance(60), **settings) as rec:
        for _ in range(5):
            rec.step()
    [warning] = [record.getMessage() for record in caplog.records if record.levelname == "WARNING"]
    assert "30s grace period" in warning
    assert "That is torchrun's" in warning


def test_the_installed_torchrun_waits_as_long_as_is_assumed(monkeypatch):
    from torch.distributed.launcher.api import LaunchConfig

    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "none")
    monkeypatch.setenv(VARIABLE, "90")
    waits = getattr(LaunchConfig(1, 1, 1), "shutdown_timeout", 30)
    assert grace_in_force(None, None).seconds == waits
