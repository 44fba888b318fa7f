"""A Trainer or Lightning gets the callback from `trainmon run`."""

import signal

import pytest

import trainmon
from tests.launcher.support import SCRIPTS, run_names, status_of, unwatched, watched, watching
from tests.support import eventually

pytestmark = pytest.mark.slow
each_framework = pytest.mark.parametrize("name", ["with_transformers", "with_lightning"])


@each_framework
def test_it_trains_as_without_and_goes_by_the_frameworks_plan(name, tmp_path):
    script = SCRIPTS / f"{name}.py"
    plain = unwatched(script, tmp_path / "plain", 10)
    ours = watched("--total-steps", 3, script, tmp_path / "ours", 10)
    assert ours.returncode == 0, ours.stderr
    assert ours.stdout.split("weights:")[1] == plain.stdout.split("weights:")[1]
    assert len(ours.stdout.splitlines()) == len(plain.stdout.splitlines())
    status = status_of(name)
    assert (status["step"], status["total_steps"], status["unsaved_steps"]) == (10, 10, 0)
    assert run_names() == [name]


@each_framework
def test_a_signal_saves_and_exits_and_the_next_run_resumes(name, tmp_path):
    command = "--resume", SCRIPTS / f"{name}.py", tmp_path
    with watching(*command, 10**6) as job:
        eventually(lambda: status_of(name).get("step"), seconds=200)
        job.send_signal(signal.SIGTERM)
        assert "weights:" not in job.communicate(timeout=60)[0]
    stopped = status_of(name)
    assert (job.returncode, stopped["stop_reason"], stopped["unsaved_steps"]) == (75, "signal", 0)

    assert watched(*command, stopped["step"] + 3).returncode == 0
    assert status_of(name)["counters"]["steps"] == 3
    assert len(trainmon.history(name)["loss"]) == stopped["step"] + 3


def test_the_ranks_that_lightning_starts_get_it_too(tmp_path):
    done = watched(SCRIPTS / "with_lightning.py", tmp_path, 6, 2)
    assert done.returncode == 0, done.stderr
    assert (status_of("with_lightning")["step"], status_of("with_lightning")["world_size"]) == (
        6,
        2,
    )


def test_a_lightning_script_with_its_own_callback_is_left_alone(tmp_path):
    script = (SCRIPTS / "with_lightning.py").read_text()
    own = "from trainmon.integrations.lightning import TrainmonCallback\n"
    own += "trainer.callbacks.append(TrainmonCallback('own'))\n"
    (tmp_path / "own.py").write_text(script.replace("trainer.fit(", own + "trainer.fit("))
    assert watched(tmp_path / "own.py", tmp_path, 4).returncode == 0
    assert run_names() == ["own"]


def test_lightning_without_the_callback_is_watched_as_a_plain_loop(tmp_path):
    done = watched(SCRIPTS / "with_lightning.py", tmp_path, 8, TRAINMON_ON_DIVERGENCE="rollback")
    assert "watching this as a plain loop, without the callback: on_divergence" in done.stderr
    status = status_of("with_lightning")
    assert (done.returncode, status["step"], status["can_save"]) == (0, 8, False)


def test_a_second_lightning_model_is_never_resumed_from_the_first(tmp_path):
    script = (SCRIPTS / "with_lightning.py").read_text()
    (tmp_path / "folds.py").write_text(script * 2)
    done = watched("--resume", tmp_path / "folds.py", tmp_path, 4)
    assert (done.returncode, done.stdout.count("weights:")) == (1, 1)
    assert "Give each training a folder of its own" in done.stderr
