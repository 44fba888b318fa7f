"""The guard under both frameworks. A job's `curve` scripts its loss."""

import math
import shutil
from pathlib import Path

import fsspec
import pytest
import torch

from tests.integrations.support import curve, is_before, since, terminate
from trainmon.integrations.lightning_folder import duplicate

pytestmark = [
    pytest.mark.slow,
    pytest.mark.xdist_group("frameworks"),
    pytest.mark.filterwarnings("ignore:::.*lightning.*"),  # its advice on workers and resuming
    pytest.mark.filterwarnings("ignore:Using ModelCheckpoint with manual optimization"),
]

NAN = curve(nan=range(5, 1000))
BLOW_UP = curve(high=range(135, 1000))  # the guard knows a run well enough after 120 steps


@pytest.fixture(params=["hf", "pl"])
def framework(request):
    return request.getfixturevalue(request.param)


def following(losses, job):
    job.curve = losses
    return job


def names(job):
    return sorted(path.name for path in job.folder.iterdir() if path.name != "_trainmon.json")


def resumed_step(framework, folder, path):
    """That of the checkpoint, which must have finite weights."""
    job = framework.job(folder / "elsewhere", {}, max_steps=1000)
    job.at = dict.fromkeys(range(1000), lambda: job.recorder.request_stop(save=False))
    job.train(**{job.RESUME: path})
    assert all(math.isfinite(sum(weights)) for weights in job.weights())
    return job.trained[0] - 1


def good_step(framework, folder, status):
    good = status.last_good_checkpoint
    assert resumed_step(framework, folder, good.path) == good.step
    return good.step


def saving_by(saver, framework, folder, steps, **settings):
    """Every ten steps, and keeps one."""
    if saver == "trainmon":
        return framework.job(
            folder, {"save_every": "10 steps", **settings}, keep=1, max_steps=steps
        )
    if saver == "framework":
        return framework.job(folder, settings, own_saves=10, keep=1, max_steps=steps)
    options = {
        "last": {"save_top_k": 0, "save_last": True},
        "link": {"save_last": "link"},
        "one name": {"filename": "model", "enable_version_counter": False},
        "best": {"monitor": "step", "mode": "max"},
        "background": {"save_last": True},
    }
    own = framework.ModelCheckpoint(every_n_train_steps=10, **options[saver])
    plugins = [framework.AsyncCheckpointIO()] if saver == "background" else None
    return framework.job(
        folder, settings, callbacks=[own], plugins=plugins, keep=1, max_steps=steps
    )


savers = pytest.mark.parametrize(
    ("framework", "saver"),
    [
        *((name, saver) for name in ("hf", "pl") for saver in ("trainmon", "framework")),
        *(("pl", saver) for saver in ("last", "link", "one name", "best", "background")),
    ],
    indirect=["framework"],
)


# A good checkpoint outlives a divergence.


@savers
def test_the_good_checkpoint_outlives_a_blow_up(framework, saver, tmp_path):
    status = following(BLOW_UP, saving_by(saver, framework, tmp_path, 170)).train()
    assert [finding.since_step for finding in status.findings if finding.kind == "diverged"] == [
        135
    ]
    assert good_step(framework, tmp_path, status) == 130


@savers
def test_it_outlives_a_resume_in_a_moved_folder_and_follows_a_stop(framework, saver, tmp_path):
    first = following(BLOW_UP, saving_by(saver, framework, tmp_path / "old", 170))
    first.at[142] = terminate
    first.train()
    folder = shutil.move(tmp_path / "old", tmp_path / "new")

    job = following(BLOW_UP, saving_by(saver, framework, folder, 170, on_divergence="stop"))
    status = job.carry_on()
    assert (job.trained[0], status.stop_reason, job.recorder.exit_code) == (143, "diverged", 1)
    assert status.step <= 151
    assert good_step(framework, tmp_path, status) == 130
    assert job.latest() == status.last_good_checkpoint.path

    cured = following(curve(), saving_by(saver, framework, folder, 170, on_divergence="stop"))
    assert (cured.carry_on().stop_reason, cured.trained[0]) == ("completed", 131)
    assert resumed_step(framework, tmp_path, cured.latest()) == 170
    assert not list(cured.folder.glob("good-*"))


@savers
def test_a_false_alarm_costs_one_checkpoint_until_it_has_passed(framework, saver, tmp_path):
    losses, seen = curve(high=range(135, 162)), {}
    for policy in ("off", "warn"):
        job = saving_by(saver, framework, tmp_path / policy, 190, on_divergence=policy)
        during = []
        job.at[158] = lambda job=job, during=during: during.extend(names(job))
        following(losses, job).train()
        seen[policy] = during, names(job), job.saves, job.weights()
    assert seen["warn"][1:] == seen["off"][1:]
    if saver != "background":  # whose files come and go in their own time
        assert len(seen["warn"][0]) == len(seen["off"][0]) + 1


@pytest.mark.parametrize("saver", ["trainmon", "framework"])
def test_a_spike_at_the_last_step_leaves_no_extra_file(framework, saver, tmp_path):
    seen = []
    for policy in ("off", "warn"):
        job = saving_by(saver, framework, tmp_path / policy, 140, on_divergence=policy)
        following(curve(high=[140]), job).train()
        seen.append(names(job))
    assert seen[0] == seen[1]


def test_a_step_that_ruins_the_weights_is_not_saved_though_its_loss_is_finite(framework, tmp_path):
    job = framework.job(tmp_path, {}, own_saves=2, keep=1)
    job.after_update(6, job.ruin_weights)
    status = job.train()
    assert job.saves == [2, 4]
    assert good_step(framework, tmp_path, status) == 4


def test_the_trainers_last_clean_up_leaves_the_good_checkpoint_beside_the_best(hf, tmp_path):
    args = {"own_saves": 10, "own_evaluations": 10, "keep": 1, "load_best_model_at_end": True}
    scores = iter(range(100))
    args |= {"metrics": lambda _: {"age": next(scores)}, "metric_for_best_model": "age"}
    job = following(BLOW_UP, hf.job(tmp_path, {}, max_steps=160, greater_is_better=False, **args))
    assert (job.train().stop_reason, job.checkpoints()) == ("completed", [10, 130, 160])


def test_lightning_copies_the_good_file_where_a_writer_of_yours_writes_in_place(pl, tmp_path):
    class InPlace(pl.TorchCheckpointIO):
        def save_checkpoint(self, checkpoint, path, storage_options=None):
            torch.save(checkpoint, path)

    saver = pl.ModelCheckpoint(every_n_train_steps=10, save_top_k=0, save_last=True)
    job = pl.job(tmp_path, {}, callbacks=[saver], plugins=[InPlace()], max_steps=160)
    assert good_step(pl, tmp_path, following(BLOW_UP, job).train()) == 130


@pytest.mark.parametrize("root", ["file://{}", "memory://{}"])
@pytest.mark.parametrize("part", ["", "/meta.pt"], ids=["file", "sharded"])
def test_a_checkpoint_that_can_not_be_linked_is_copied(tmp_path, root, part):
    source, target = (f"{root.format(tmp_path)}/{name}.ckpt" for name in ("last", "good"))
    with fsspec.open(source + part, "wb") as file:
        file.write(b"weights")
    duplicate(source, target, may_link=True)
    with fsspec.open(target + part) as file:
        assert file.read() == b"weights"


# Saves are held while the loss is not finite.


@pytest.mark.parametrize(("own_saves", "saves"), [(2, [2, 4]), ("epoch", [3])])
def test_the_frameworks_own_saves_are_held(framework, tmp_path, own_saves, saves):
    args = {"data": framework.rows(3), "epochs": 4, "keep": 1}
    job = following(NAN, framework.job(tmp_path, {}, own_saves=own_saves, **args))
    status = job.train()
    assert (job.saves, status.step) == (saves, 12)
    assert job.latest() == status.last_good_checkpoint.path
    assert good_step(framework, tmp_path, status) == saves[-1]


def test_with_the_guard_off_nothing_is_held(framework, tmp_path):
    job = following(NAN, framework.job(tmp_path, {"on_divergence": "off"}, own_saves=4))
    job.train()
    assert job.saves == [4, 8, 10]


@pytest.mark.parametrize("own_saves", [4, "epoch"])
def test_the_next_step_makes_up_for_a_lone_overflow(framework, tmp_path, own_saves):
    job = framework.job(tmp_path, {}, data=framework.rows(4), epochs=2, own_saves=own_saves)
    status = following(curve(nan=[4]), job).train()
    assert (sorted(set(job.saves)), status.findings) == ([5, 8], ())


def test_it_does_so_only_once_the_accumulation_is_over(framework, tmp_path):
    job = framework.job(tmp_path, {}, accumulation=2, own_saves=2, max_steps=4)
    following(curve(nan=[2]), job).train()
    assert sorted(set(job.saves)) == [3, 4]


def test_a_lone_overflow_at_the_last_step_is_saved(framework, tmp_path):
    job = following(curve(nan=[10]), framework.job(tmp_path, {}, own_saves=5))
    job.train()
    assert resumed_step(framework, tmp_path, job.latest()) == 10


def test_a_few_overflows_at_the_end_lose_no_weights_that_are_finite(framework, tmp_path):
    job = following(curve(nan=[9, 10]), framework.job(tmp_path, {}, own_saves=5))
    status = job.train()
    assert "diverged" in status.last_checkpoint.path
    assert (status.last_checkpoint.step, status.findings) == (10, ())
    assert resumed_step(framework, tmp_path, job.latest()) == 5


def test_the_last_steps_score_counts_despite_a_lone_overflow(hf, tmp_path):
    scores = iter([1, 2])
    args = {"metrics": lambda _: {"score": next(scores)}, "metric_for_best_model": "score"}
    args |= {"save_strategy": "steps", "save_steps": 4, "load_best_model_at_end": True}
    job = following(curve(nan=[8]), hf.job(tmp_path, {}, own_evaluations=4, max_steps=8, **args))
    job.train()
    assert job.trainer.state.best_model_checkpoint == str(job.checkpoint(8))


@pytest.mark.parametrize("strategy", ["steps", "best"])
@pytest.mark.parametrize(("losses", "best"), [(NAN, 4), (curve(nan=[8]), 9)])
def test_the_trainers_best_model_is_one_that_was_saved(hf, tmp_path, strategy, losses, best):
    scores = iter([1, 2, 0])
    args = {"metrics": lambda _: {"score": next(scores)}, "metric_for_best_model": "score"}
    args |= {"save_strategy": strategy, "save_steps": 4, "load_best_model_at_end": True}
    job = following(losses, hf.job(tmp_path, {}, own_evaluations=4, max_steps=12, **args))
    job.at[best + 1] = lambda: job.statuses.update(weights=job.weights())
    job.train()
    assert job.checkpoint(best).exists()
    # Older Trainers note no best checkpoint under this strategy, also without trainmon.
    if strategy != "best" or not is_before("transformers", "5.4"):
        assert job.trainer.state.best_model_checkpoint == str(job.checkpoint(best))
        assert job.weights() == job.statuses["weights"]


@pytest.mark.parametrize(("losses", "best"), [(NAN, [4]), (curve(nan=[8]), [9, 12])])
def test_model_checkpoints_books_name_only_files_that_exist(pl, tmp_path, losses, best):
    saver = pl.ModelCheckpoint(None, "{step}", "score", mode="max", save_top_k=2, save_last=True)
    job = pl.job(tmp_path, {}, callbacks=[saver], evaluation=1, own_evaluations=4, max_steps=12)
    following(losses, job).train()
    paths = [str(job.folder / f"step={step}.ckpt") for step in best]
    assert (sorted(saver.best_k_models), saver.best_model_path) == (sorted(paths), paths[-1])
    assert all(Path(path).exists() for path in paths)
    assert resumed_step(pl, tmp_path, saver.last_model_path) == best[-1]


def test_model_checkpoint_writes_no_last_file_at_the_end_of_a_broken_run(pl, tmp_path):
    saver = pl.ModelCheckpoint(every_n_train_steps=8, save_last=True)
    job = following(NAN, pl.job(tmp_path, {}, callbacks=[saver]))
    job.train()
    assert names(job) == []


def test_a_requested_save_of_a_broken_run_is_no_place_to_resume(framework, tmp_path):
    def make():
        job = framework.job(tmp_path, {"save_every": "2 steps"}, own_saves=100, keep=1)
        return following(NAN, job)

    job = make()
    job.at[8] = job.recorder.request_checkpoint
    status = job.train()
    requested = Path(status.last_checkpoint.path)
    assert (status.last_checkpoint.step, requested.exists()) == (8, True)
    assert "diverged" in str(requested.relative_to(job.folder))
    assert job.latest() == status.last_good_checkpoint.path == str(job.checkpoint(4))

    again = make()
    again.train(**framework.FROM_THE_LATEST)
    assert again.trained[0] == 5


def test_the_scripts_own_saves_happen_and_are_no_place_to_resume(pl, tmp_path):
    job = following(NAN, pl.job(tmp_path, {}))
    mine, final = job.folder / "mine.ckpt", job.folder / "final.ckpt"

    def save(outputs, batch, index):
        if job.global_step % 4 == 0:
            job.trainer.save_checkpoint(mine)

    job.model.on_train_batch_end = save
    status = job.train()
    job.trainer.save_checkpoint(final)
    assert torch.load(mine)["global_step"] == 8
    assert job.latest() == status.last_good_checkpoint.path
    assert good_step(pl, tmp_path, status) == 4
    Path(job.latest()).unlink()
    assert job.latest() is None


@since("2.5.3")
def test_a_save_on_an_exception_does_not_cost_the_good_last_file(pl, tmp_path):
    options = {"save_top_k": 0, "save_last": True, "save_on_exception": True}
    saver = pl.ModelCheckpoint(every_n_train_steps=2, **options)
    job = following(NAN, pl.job(tmp_path, {}, callbacks=[saver]))
    job.at[8] = lambda: 1 / 0
    with pytest.raises(ZeroDivisionError):
        job.train()
    assert job.saves[-1] == 7
    assert job.latest() == job.recorder.status().last_good_checkpoint.path
    assert resumed_step(pl, tmp_path, job.latest()) == 4


# Stopping, and what is watched.


def test_a_stop_at_a_nan_leaves_the_good_checkpoint_as_the_latest(framework, tmp_path):
    job = framework.job(tmp_path, {"on_divergence": "stop"}, own_saves=2, keep=1, max_steps=40)
    status = following(NAN, job).train()
    assert (status.stop_reason, job.saves) == ("diverged", [2, 4])
    assert job.global_step == status.step <= 10
    assert resumed_step(framework, tmp_path, job.latest()) == 4


def test_rollback_is_refused_at_once(framework):
    with pytest.raises(ValueError, match=r"can't roll back.*Use 'stop'.*monitor\.latest"):
        framework.TrainmonCallback(on_divergence="rollback")


def test_the_trainer_can_watch_what_it_logs(hf, tmp_path):
    scores = iter([1.0, 1.0, *[math.nan] * 8])
    args = {"own_saves": 2, "own_evaluations": 2, "metrics": lambda _: {"score": next(scores)}}
    job = hf.job(tmp_path, {"watch": "eval_score", "on_divergence": "stop"}, max_steps=20, **args)
    assert (job.train().stop_reason, job.saves) == ("diverged", [2, 4])


def test_lightning_can_watch_what_manual_optimization_logs(pl, tmp_path):
    settings = {"watch": "critic", "on_divergence": "stop"}
    job = pl.job(tmp_path, settings, module=pl.Manual, own_saves=1, max_steps=40)
    assert (following(NAN, job).train().stop_reason, job.saves) == ("diverged", [1, 2, 3, 4])
