"""All of each release's public interface is still there. It may only grow."""

import re
from concurrent.futures import Future

import pytest

import trainmon
from tests.compat.interface import PARTS

# For each released setting, a value that it takes and one that it refuses.
SETTINGS = {
    "abort_on_stall": ("true", "perhaps"),
    "deadline_margin": ("5m", "soon"),
    "distinct_data": ("false", "perhaps"),
    "distributed": ("false", "perhaps"),
    "eval_every": ("500 steps", "often"),
    "flops_per_sample": ("6e9", "-1"),
    "flops_per_token": ("6e9", "-1"),
    "grace_period": ("2m", "soon"),
    "log_every": ("1 epoch", "often"),
    "mtbf": ("1d", "soon"),
    "name": ("a run", "n" * 201),
    "peak_flops": ("312e12", "-1"),
    "per_rank_metrics": ("true", "perhaps"),
    "port": ("8000", "65536"),
    "progress": ("false", "perhaps"),
    "requeue": ("true", "perhaps"),
    "save_every": ("15m, 1 epoch", "often"),
    "serve": ("false", "perhaps"),
    "signals": ("SIGTERM, USR2", "SIGKILL"),
    "stall_after": ("10m", "soon"),
    "time_limit": ("04:00:00", "soon"),
    "token": ("open-sesame", "two words"),
    "total_epochs": ("3", "-1"),
    "total_steps": ("1e5", "-1"),
    "window": ("50", "0"),
}


@pytest.mark.parametrize(
    "part",
    [pytest.param(name, marks=pytest.mark.slow) if name == "callbacks" else name for name in PARTS],
)
def test_nothing_is_gone(stored, part):
    released = (stored / f"interface/{part}.txt").read_text().splitlines()
    assert released
    assert sorted(set(released) - set(PARTS[part]())) == []


@pytest.mark.parametrize("name", SETTINGS)
def test_a_setting_is_read_from_its_argument_and_from_its_variable(name, monkeypatch):
    (good, bad), variable = SETTINGS[name], f"TRAINMON_{name.upper()}"
    trainmon.Recorder(**{name: good})
    with pytest.raises(ValueError, match=name):
        trainmon.Recorder(**{name: bad})
    monkeypatch.setenv(variable, good)
    trainmon.Recorder()
    monkeypatch.setenv(variable, bad)
    with pytest.raises(ValueError, match=variable):
        trainmon.Recorder()


def test_the_host_and_the_run_directory_are_read_from_their_variables(tmp_path, monkeypatch):
    monkeypatch.setenv("TRAINMON_HOST", "127.0.0.2")
    monkeypatch.setenv("TRAINMON_DIR", str(tmp_path))
    with trainmon.Recorder("here") as rec:
        assert re.fullmatch(r"http://127\.0\.0\.2:\d+", rec.url)
    assert (tmp_path / "runs/here/summary.json").exists()


def test_what_saving_yields_takes_a_path_and_a_future():
    written = Future()
    with trainmon.Recorder(serve=False) as rec:
        rec.step()
        with rec.saving() as saving:
            saving.path, saving.future = "/data/step-1", written
        assert rec.status().last_checkpoint is None
        written.set_result(None)
    assert rec.status().last_checkpoint.path == "/data/step-1"
