"""A Trainer or Lightning gets the callback from `trainmon run`."""

import signal
from importlib.metadata import version

import pytest

import trainmon
from tests.launcher.support import SCRIPTS, run_names, status_of, unwatched, watched, watching
from tests.support import eventually
from trainmon.integrations.versions import is_before

pytestmark = pytest.mark.slow
each_framework = pytest.mark.parametrize("name", ["with_transformers", "with_lightning"])


def edited(name, folder, before, lines):
    """A copy of that script, with `lines` inserted."""
    script = (SCRIPTS / f"{name}.py").read_text()
    (folder / f"{name}.py").write_text(script.replace(before, lines + before))
    return folder / f"{name}.py"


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
    own = "from trainmon.integrations.lightning import TrainmonCallback\n"
    own += "trainer.callbacks.append(TrainmonCallback('own'))\n"
    script = edited("with_lightning", tmp_path, "trainer.fit(", own)
    assert watched(script, tmp_path, 4).returncode == 0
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


TIED = "model.tied = torch.nn.Linear(4, 1)\nmodel.tied.weight = model.weight\n"
UNPICKLABLE = "Model.on_save_checkpoint = lambda self, stored: stored.update(hook=lambda: None)\n"


@pytest.mark.parametrize(
    ("name", "before", "lines", "processes"),
    [
        ("with_transformers", "arguments = ", TIED, 1),
        ("with_lightning", "trainer.fit(", UNPICKLABLE, 2),
    ],
    ids=["transformers", "lightning"],
)
def test_a_script_that_never_saves_completes_though_it_could_not(
    name, before, lines, processes, tmp_path
):
    done = watched(edited(name, tmp_path, before, lines), tmp_path / "out", 4, processes)
    assert (done.returncode, done.stdout.count("weights:")) == (0, processes), done.stderr
    assert done.stderr.count("the save of step 4 failed") == 1
    status = status_of(name)
    assert (status["stop_reason"], status["unsaved_steps"]) == ("completed", 4)


SIGNAL_TO_RANK_0 = """
import os, signal
def signal_rank_0(self):
    if self.global_rank == 0:
        os.kill(os.getpid(), signal.SIGTERM)
Model.on_train_start = signal_rank_0
"""


def test_lightning_fails_if_the_save_for_a_signal_does(tmp_path):
    script = edited("with_lightning", tmp_path, "trainer.fit(", SIGNAL_TO_RANK_0 + UNPICKLABLE)
    done = watched(script, tmp_path, 10**6)
    assert (done.returncode, status_of("with_lightning")["stop_reason"]) == (1, "error")


def test_lightning_does_not_kill_rank_0_for_the_other_ranks_exit_code(tmp_path):
    outlast = """
import atexit, threading
def outlast_the_observer():
    for thread in threading.enumerate():
        if thread.name == "child-process-observer":
            thread.join()
atexit.register(outlast_the_observer)
"""
    script = edited("with_lightning", tmp_path, "trainer.fit(", SIGNAL_TO_RANK_0 + outlast)
    done = watched(script, tmp_path, 10**6, 2)
    assert (done.returncode, "weights:" in done.stdout) == (75, False), done.stderr


def test_all_lightning_ranks_go_on_after_a_handled_signal_to_one(tmp_path):
    handler = "signal.signal(signal.SIGTERM, lambda *args: None)\n"
    script = edited("with_lightning", tmp_path, "trainer.fit(", SIGNAL_TO_RANK_0 + handler)
    done = watched(script, tmp_path, 10**6, 2)
    assert (done.returncode, done.stdout.count("weights:")) == (0, 2), done.stderr


def test_a_stop_in_lightnings_spawned_ranks_ends_the_script(tmp_path):
    spawning = """
if __name__ == "__main__":
    trainer = lightning.Trainer(
        default_root_dir=sys.argv[1], strategy="ddp_spawn", devices=2, accelerator="cpu"
    )
    trainer.fit(model, loader)
    print("weights:")
"""
    script = (SCRIPTS / "with_lightning.py").read_text().partition("trainer = ")[0]
    (tmp_path / "spawning.py").write_text(script + SIGNAL_TO_RANK_0 + spawning)
    done = watched("--resume", tmp_path / "spawning.py", tmp_path)
    assert (done.returncode, "weights:" in done.stdout) == (75, False), done.stderr
    assert "the script uses trainmon by itself" not in done.stderr


def test_a_lightning_fit_inside_a_fit_is_left_alone(tmp_path):
    probe = """
class Probe(lightning.Callback):
    def on_train_epoch_end(self, *args):
        quiet = {"logger": False, "enable_checkpointing": False, "accelerator": "cpu"}
        lightning.Trainer(default_root_dir=sys.argv[1], max_steps=3, **quiet).fit(Model(), loader)
trainer.callbacks.append(Probe())
"""
    done = watched(
        "--resume", edited("with_lightning", tmp_path, "trainer.fit(", probe), tmp_path, 8
    )
    assert (done.returncode, run_names()) == (0, ["with_lightning"]), done.stderr
    assert [path.name for path in tmp_path.rglob("*.ckpt")] == ["last-step=8.ckpt"]


def test_lightning_resumes_a_model_with_an_object_among_its_hyperparameters(tmp_path):
    lines = "model.hparams.activation = torch.nn.ReLU()\n"
    script = edited("with_lightning", tmp_path, "trainer.fit(", lines)
    for steps in (4, 6):
        done = watched("--resume", script, tmp_path, steps)
        assert done.returncode == 0, done.stderr
    assert status_of("with_lightning")["counters"]["steps"] == 2
    if not is_before(version("lightning"), "2.6"):  # before which it trusts every file
        as_another_user = "import os\nos.geteuid = lambda: os.getuid() + 1\n"
        script = edited("with_lightning", tmp_path, "trainer.fit(", lines + as_another_user)
        assert "Weights only load failed" in watched("--resume", script, tmp_path, 8).stderr


def test_a_lightning_fit_that_has_saved_by_itself_needs_no_room_for_a_second_copy(tmp_path):
    room_for_one = """
class RoomForOne(lightning.pytorch.plugins.io.TorchCheckpointIO):
    is_full = False
    def save_checkpoint(self, *args, **kwargs):
        if self.is_full:
            raise OSError(28, "No space left on device")
        self.is_full = True
        super().save_checkpoint(*args, **kwargs)
trainer = lightning.Trainer(
    default_root_dir=sys.argv[1], max_epochs=1, accelerator="cpu", plugins=[RoomForOne()]
)
"""
    done = watched(edited("with_lightning", tmp_path, "trainer.fit(", room_for_one), tmp_path, 4)
    assert (done.returncode, done.stdout.count("weights:")) == (0, 1), done.stderr
    assert "No space left on device" in done.stderr


def test_a_resumed_lightning_fit_may_be_tried_again_after_an_error(tmp_path):
    assert watched(SCRIPTS / "with_lightning.py", tmp_path, 4).returncode == 0
    failing_first = """
import contextlib, copy
broken = Model()
broken.training_step = lambda rows: 1 / 0
with contextlib.suppress(ZeroDivisionError):
    copy.deepcopy(trainer).fit(broken, loader)
"""
    script = edited("with_lightning", tmp_path, "trainer.fit(", failing_first)
    done = watched("--resume", script, tmp_path, 6)
    assert (done.returncode, "ZeroDivisionError" in done.stderr) == (0, True), done.stderr
    assert status_of("with_lightning")["counters"]["steps"] == 2
