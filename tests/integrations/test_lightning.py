"""What only Lightning has. The rest is in test_contract.py."""

import csv
import pickle
import re
import shutil
import statistics
import threading
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch

from tests.integrations.support import is_before, is_killed, kill, since, terminate, warnings
from tests.support import eventually

pytestmark = [
    pytest.mark.slow,
    pytest.mark.xdist_group("frameworks"),
    pytest.mark.filterwarnings("ignore:::.*lightning.*"),  # its advice on workers and resuming
]


def test_picks_up_the_numbers(pl, tmp_path, clock):
    job = pl.Job(tmp_path, {"clock": clock}, max_epochs=2, accumulate_grad_batches=4)
    for step in (1, 3):
        job.look_after(step)
    job.at[3] = lambda: job.trainer.callback_metrics.update(matrix=pl.rows(1))
    status = job.train()

    assert job.statuses[1].total_steps == job.planned == 6
    assert job.statuses[1].seconds_per_step == 4
    assert job.statuses[1].scalars["loss"] == pytest.approx(statistics.mean(job.losses[:4]))
    assert job.statuses[3].scalars["loss"] == pytest.approx(statistics.mean(job.losses[8:10]))
    assert (status.scalars["learning_rate"], status.scalars["train/size"]) == (0.01, 9)
    assert warnings(status) == []


def test_works_with_pytorch_lightning(pl, tmp_path):
    import pytorch_lightning

    job = pl.Job(tmp_path, {"eval_every": "3 steps"}, evaluation=1, package=pytorch_lightning)
    job.at[4] = terminate
    assert (job.train().stop_reason, job.evaluations, job.checkpoints()) == ("signal", [3], [4])


def test_an_old_pytorch_lightning_matters_only_to_a_script_that_uses_it(pl, tmp_path, monkeypatch):
    import pytorch_lightning

    monkeypatch.setattr(pytorch_lightning, "__version__", "1.9.5")
    assert pl.Job(tmp_path, {}, max_steps=1).train().stop_reason == "completed"
    with pytest.raises(RuntimeError, match=r"pytorch-lightning 2\.5 or newer, but found 1\.9\.5"):
        pl.Job(tmp_path, {}, package=pytorch_lightning).train()


def test_keep_counts_only_trainmons_checkpoints(pl, tmp_path, clock):
    settings = {"clock": clock, "save_every": "3s", "keep": 2}
    job = pl.job(tmp_path, settings, own_saves=5, max_steps=14)
    job.train()
    assert job.checkpoints() == [13, 14]


def test_keep_spares_the_users_files_and_another_runs_of_the_same_step(pl, tmp_path):
    old = pl.Job(tmp_path, {"save_every": "1 step"}, max_steps=3)
    old.train()
    spared = {path: path.read_bytes() for path in old.folder.glob("*.ckpt")}
    pl.Job(tmp_path, {"keep": 1}, max_steps=2).train()
    shutil.copy(old.folder / "last-step=2-v1.ckpt", old.folder / "last-step=2-mine.ckpt")
    job = pl.Job(tmp_path, {"save_every": "1 step", "keep": 1}, max_steps=4)
    job.carry_on()

    assert {path: path.read_bytes() for path in spared} == spared
    left = {path.name for path in job.folder.glob("*.ckpt") if path not in spared}
    assert (job.trained, left) == ([3, 4], {"last-step=2-mine.ckpt", "last-step=4.ckpt"})


def versioned_job(pl, folder, stop, name="a", version=None):
    """Lightning's defaults: no `dirpath`, and a new version of the logger's for each fit."""
    args = {"logger": pl.CSVLogger(folder, version=version), "enable_checkpointing": True}
    job = pl.Job(folder, {"name": name, "keep": 1}, max_steps=99, **args)
    job.at[stop] = terminate
    return job


def test_with_no_dirpath_a_run_is_found_by_its_name_and_stays_in_its_folder(pl, tmp_path):
    trained = {"a": [], "b": []}
    for name, stop in (("a", 2), ("b", 5), ("a", 3), ("b", 6), ("a", 4)):
        job = versioned_job(pl, tmp_path, stop, name)
        job.carry_on()
        trained[name] += job.trained
    assert trained == {"a": [1, 2, 3, 4], "b": [1, 2, 3, 4, 5, 6]}
    left = {(path.parts[-3], path.stem) for path in tmp_path.rglob("last-step*")}
    assert left == {("version_0", "last-step=4"), ("version_1", "last-step=6")}

    new = versioned_job(pl, tmp_path, 2)
    new.at[1] = kill
    assert is_killed(new.train)
    assert versioned_job(pl, tmp_path, 2).latest() is None


def test_a_version_that_the_script_fixes_is_a_run_of_its_own(pl, tmp_path, caplog):
    path = versioned_job(pl, tmp_path, 2, version=1).train().last_checkpoint.path
    assert versioned_job(pl, tmp_path, 2, version=1).latest() == path
    assert versioned_job(pl, tmp_path, 2, version=2).latest() is None
    assert "version_1/checkpoints is another run's" in caplog.text


def test_with_no_dirpath_a_fit_from_before_trainmon_is_found(pl, tmp_path):
    for version, steps in ((9, 3), (10, 2)):
        logger = pl.CSVLogger(tmp_path, version=version)
        pl.Job(tmp_path, logger=logger, enable_checkpointing=True, max_steps=steps).train()
    assert "version_10" in versioned_job(pl, tmp_path, 2).latest()


def test_latest_covers_every_saver_but_no_weights_alone_and_no_later_export(pl, tmp_path):
    own = [
        pl.ModelCheckpoint(tmp_path / "weights", every_n_train_steps=3, save_weights_only=True),
        pl.ModelCheckpoint(tmp_path / "all", "{step}-{train/size}", every_n_train_steps=2),
    ]
    job, seen = pl.Job(tmp_path, {}, callbacks=own, max_steps=5), []
    job.at[4] = lambda: seen.append(job.latest())
    path = job.train().last_checkpoint.path
    job.trainer.save_checkpoint(tmp_path / "all/export.ckpt")
    assert (seen, job.latest()) == ([str(tmp_path / "all/step=2-train/size=1.0.ckpt")], path)


def test_latest_runs_no_code_from_a_checkpoint(pl, tmp_path):
    class Trap:
        def __reduce__(self):
            return shutil.copy, (__file__, str(tmp_path / "sprung"))

    job = pl.Job(tmp_path, {}, max_steps=1)
    job.model.on_save_checkpoint = lambda checkpoint: checkpoint.update(trap=Trap())
    job.train()
    assert (job.latest(), (tmp_path / "sprung").exists()) == (str(job.checkpoint(1)), False)


def test_a_folder_that_is_a_url_resumes_and_rotates(pl, tmp_path):
    for steps in (2, 3):
        own = pl.ModelCheckpoint(f"memory://{tmp_path.name}", save_top_k=0)
        job = pl.Job(tmp_path, {"keep": 1}, callbacks=[own], max_steps=steps)
        job.carry_on()
    left = [Path(path).name for path in own._fs.glob(f"{own.dirpath}/*.ckpt")]
    assert (job.trained, left) == ([3], ["last-step=3.ckpt"])


def test_a_format_that_latest_cannot_check_is_no_reason_to_start_afresh(pl, tmp_path):
    from lightning.pytorch.plugins import CheckpointIO

    class Pickling(CheckpointIO):
        load_checkpoint = remove_checkpoint = None

        def save_checkpoint(self, checkpoint, path, storage_options=None):
            Path(path).write_bytes(pickle.dumps(checkpoint))

    job = pl.Job(tmp_path, {}, plugins=[Pickling()], max_steps=1)
    job.carry_on()
    with pytest.raises(RuntimeError, match="can't tell whether"):
        job.latest()


def test_a_folder_that_latest_could_not_know_of_is_refused(pl, tmp_path):
    job = pl.Job(tmp_path, {}, enable_checkpointing=True)
    job.model.configure_callbacks = lambda: pl.ModelCheckpoint(tmp_path / "elsewhere")
    with pytest.raises(RuntimeError, match="looked in another folder"):
        job.carry_on()


def test_weights_alone_are_no_checkpoint(pl, tmp_path, clock):
    own = pl.ModelCheckpoint(every_n_train_steps=5, save_weights_only=True)
    job = pl.Job(tmp_path, {"clock": clock}, callbacks=[own])
    job.look_after(6)
    status = job.train()
    assert job.statuses[6].last_checkpoint is None
    assert (job.checkpoints(), status.seconds_per_step) == ([10], 1)


def test_timed_logs_reach_lightnings_loggers(pl, tmp_path):
    logger = pl.CSVLogger(tmp_path)
    pl.Job(tmp_path, {"log_every": "2 steps"}, logger=logger, log_every_n_steps=5).train()
    with (tmp_path / "lightning_logs/version_0/metrics.csv").open() as file:
        assert [int(row["step"]) + 1 for row in csv.DictReader(file)] == [2, 4, 5, 6, 8, 10]


def test_epoch_intervals_and_the_sanity_check(pl, tmp_path):
    settings = {"eval_every": "1 epoch", "save_every": "1 epoch"}
    args = {"check_val_every_n_epoch": 2, "num_sanity_val_steps": 1}
    job = pl.Job(tmp_path, settings, evaluation=1, max_epochs=3, **args)
    status = job.train()
    assert (job.evaluations, job.saves) == ([0, 10, 20, 30], [10, 20, 30])
    assert status.counters.evaluations == 3


def test_a_stop_overrides_min_epochs_and_does_not_validate(pl, tmp_path):
    job = pl.Job(tmp_path, {}, evaluation=1, min_epochs=3, min_steps=25, max_epochs=5)
    job.at[4] = job.recorder.request_stop
    job.train()
    assert (job.trainer.global_step, job.evaluations, job.checkpoints()) == (4, [], [4])


def test_a_validation_that_is_cut_amid_accumulation_runs_after_the_next_step(pl, tmp_path):
    def job():
        own = [pl.ModelCheckpoint(monitor="score")]
        return pl.job(
            tmp_path, {}, evaluation=3, accumulation=2, val_check_interval=3, callbacks=own
        )

    first = job()
    first.at_evaluation_batch[2] = terminate
    assert (first.train().stop_reason, first.saves, first.evaluations) == ("signal", [2], [])
    second = job()
    second.train(ckpt_path="last")
    assert (second.evaluations, len(first.losses + second.losses)) == ([2, 3, 4], 10)


@pytest.mark.parametrize("plan", [{"max_epochs": 2}, {"max_steps": 14}], ids=str)
def test_monitors_see_only_whole_validations_and_the_last_can_be_the_best(pl, tmp_path, plan):
    class Stepwise(pl.Scripted):
        def validation_step(self, batch, index):
            self.job.in_evaluation_batch()
            self.log("score", self.global_step - 100.0 * index, on_step=True, on_epoch=True)

    def job():
        own = [
            pl.ModelCheckpoint(monitor="score", mode="max"),
            pl.EarlyStopping("score", mode="max"),
        ]
        every = (
            {"val_check_interval": 7, "check_val_every_n_epoch": None}
            if "max_steps" in plan
            else {}
        )
        return pl.Job(
            tmp_path, {}, evaluation=3, module=Stepwise, callbacks=own, **plan, **every
        ), *own

    first, saver, stopper = job()
    first.at_evaluation_batch[5] = terminate
    stopped = first.train()
    [score] = first.scores
    assert stopped.stop_reason == "signal"
    assert saver.best_model_score == stopper.best_score == stopped.scalars["score"] == score
    assert first.trainer.callback_metrics["score"] == score

    second, saver, stopper = job()
    assert second.train(ckpt_path="last").stop_reason == "completed"
    assert saver.best_model_score == stopper.best_score == stopped.step - 100
    assert second.epoch_ends == [(1, stopped.step)]


@pytest.mark.parametrize("step", [2, 3, 6])
def test_a_resume_from_lightnings_own_checkpoint_finishes_its_batch(pl, tmp_path, step):
    def job(folder):
        own = [pl.ModelCheckpoint(every_n_train_steps=1, save_top_k=-1)]
        args = {"max_steps": 6, "val_check_interval": 4, "callbacks": own}
        return pl.resumable_job(folder, {"eval_every": "3 steps"}, **args)

    whole = job(tmp_path)
    whole.train()
    resumed = job(tmp_path)
    resumed.resume_from_own(step)
    resumed.train()
    assert resumed.evaluations == [at for at in whole.evaluations if at >= step]
    assert resumed.epoch_ends == [end for end in whole.epoch_ends if end[1] >= step]
    assert resumed.model.lr_schedulers()[0].last_epoch == 6


@pytest.mark.parametrize("step", [5, 10])
def test_a_stop_at_a_step_that_lightning_has_saved_is_found_as_the_last(pl, tmp_path, step):
    first = pl.job(tmp_path, {}, own_saves=5, epochs=2)
    first.at[step] = terminate
    assert first.train().last_checkpoint.path == str(first.checkpoint(step))
    second = pl.job(tmp_path, {}, own_saves=5, epochs=2)
    second.train(ckpt_path="last")
    assert second.trained[0] == step + 1


def test_a_checkpoint_that_the_script_writes_after_a_stop_resumes_alike(pl, tmp_path):
    whole = pl.resumable_job(tmp_path / "whole", {}, epochs=2)
    whole.train()
    first = pl.resumable_job(tmp_path, {}, epochs=2)
    first.at_evaluation_batch[2] = terminate
    first.train()
    first.trainer.save_checkpoint(tmp_path / "after.ckpt")
    second = pl.resumable_job(tmp_path, {}, epochs=2)
    second.train(ckpt_path=tmp_path / "after.ckpt")
    assert (second.evaluations, second.weights()) == (whole.evaluations, whole.weights())


def test_a_fit_that_is_given_more_steps_carries_on_in_its_epoch(pl, tmp_path):
    ends = []
    for steps, stop_at in ((2, None), (8, 3), (8, 4), (8, None)):
        job = pl.resumable_job(tmp_path, {}, max_steps=steps)
        job.at[stop_at] = terminate
        job.train(ckpt_path="last")
        ends += job.epoch_ends
    assert ends == [(0, 2), (0, 3), (1, 6), (2, 8)]


def test_an_added_validation_leaves_a_generator_that_the_loaders_share(pl, tmp_path):
    def losses(settings):
        job = pl.Job(tmp_path, settings, evaluation=2, max_epochs=2)
        shuffled = {"shuffle": True, "generator": torch.Generator().manual_seed(0)}
        job.loader, job.validation = (pl.DataLoader(pl.rows(n), 2, **shuffled) for n in (10, 2))
        job.train()
        return job.losses

    assert losses({"eval_every": "3 steps"}) == losses(None)


def test_a_loader_that_was_started_for_the_schedule_gets_its_state(pl, tmp_path):
    """`Scripted` reads estimated_stepping_batches, as OneCycleLR needs."""

    def job(folder):
        return pl.job(tmp_path / folder, {}, own_saves=99, epochs=2, loader=pl.StatefulDataLoader)

    whole, first, second = job("whole"), job("upset"), job("upset")
    whole.train()
    first.at[4] = terminate
    first.train()
    second.train(ckpt_path="last")
    assert first.losses + second.losses == whole.losses


@pytest.mark.parametrize("upset", ["step", "cut", "failure"])
@pytest.mark.parametrize("owner", [pytest.param("callback", marks=since("2.6")), "module"])
def test_a_moving_average_never_takes_the_place_of_the_weights(pl, tmp_path, owner, upset):
    from lightning.pytorch import callbacks

    def job(folder):
        own = [callbacks.WeightAveraging()] if owner == "callback" else []
        args = {"callbacks": [*own, pl.ModelCheckpoint(save_last=True)], "epochs": 2}
        module = pl.Scripted if own else pl.Averaging
        parts = {"module": module, "loader": pl.StatefulDataLoader, "evaluation": 3}
        return pl.job(tmp_path / folder, {}, **parts, **args)

    whole, first, second = job("whole"), job("upset"), job("upset")
    whole.train()
    if upset == "step":
        first.at[4] = terminate
    elif upset == "cut":
        first.at_evaluation_batch[2] = terminate
    else:
        first.at[4] = lambda: first.recorder.request_evaluation()
        first.at_evaluation_batch[2] = lambda: 1 / 0
    first.train()
    second.train(ckpt_path="last")
    assert (first.losses + second.losses) == whole.losses
    assert (first.scores + second.scores) == whole.scores


def test_an_added_validation_keeps_gradients_that_are_accumulated_by_hand(pl, tmp_path):
    class ByHand(pl.Scripted):
        automatic_optimization = False

        def training_step(self, batch, index):
            self.manual_backward(super().training_step(batch, index))
            for optimizer in self.optimizers()[: 1 + index % 2]:
                optimizer.step()
                optimizer.zero_grad()

        def configure_optimizers(self):
            return [torch.optim.SGD([p]) for p in self.parameters()]

    def weights(settings):
        job = pl.Job(tmp_path, settings, module=ByHand, evaluation=1)
        job.train()
        return job.weights()

    assert weights({"eval_every": "4 steps"}) == weights(None)


@pytest.mark.parametrize("step", [3, 6])
def test_a_resume_from_lightnings_own_checkpoint_finishes_its_epoch(pl, tmp_path, step):
    def job():
        own = [pl.ModelCheckpoint(save_top_k=-1)]
        return pl.resumable_job(tmp_path, {}, epochs=3, callbacks=own)

    whole, resumed = job(), job()
    whole.train()
    resumed.resume_from_own(step)
    resumed.train()
    assert resumed.weights() == whole.weights()


def test_a_background_save_counts_once_it_is_complete(pl, tmp_path):
    may_write = threading.Event()

    class Slow(pl.TorchCheckpointIO):
        def save_checkpoint(self, *args, **kwargs):
            assert may_write.wait(60)
            super().save_checkpoint(*args, **kwargs)

    job = pl.Job(tmp_path, {}, plugins=[pl.AsyncCheckpointIO(Slow())])
    job.at[2] = job.recorder.request_checkpoint
    job.look_after(4)
    job.at[6] = may_write.set
    job.at[7] = lambda: eventually(lambda: job.recorder.status().last_checkpoint)
    job.look_after(7)
    status = job.train()

    assert (job.statuses[4].last_checkpoint, job.statuses[7].last_checkpoint.step) == (None, 2)
    assert (status.last_checkpoint.step, job.checkpoints()) == (10, [2, 10])


def test_a_background_writer_that_copies_no_tensors_gets_a_warning(pl, tmp_path):
    status = pl.Job(tmp_path, {}, plugins=[pl.AsyncCheckpointIO()], max_steps=1).train()
    expected = [True] if is_before("lightning", "2.5.4") else []
    assert ["may mix steps" in text for text in warnings(status)] == expected


def test_lightnings_last_file_stays_until_the_next_is_written_in_the_background(pl, tmp_path):
    may_write, seen = threading.Event(), []

    class Slow(pl.TorchCheckpointIO):
        def save_checkpoint(self, checkpoint, *args, **kwargs):
            assert checkpoint["global_step"] == 2 or may_write.wait(60)
            super().save_checkpoint(checkpoint, *args, **kwargs)

    job = pl.job(tmp_path, {}, own_saves=2, max_steps=5, plugins=[pl.AsyncCheckpointIO(Slow())])
    job.at[5] = lambda: (seen.append(job.latest()), may_write.set())
    job.train()
    assert seen == [str(job.folder / "epoch=0-step=2.ckpt")]
    assert [path.name for path in job.folder.glob("epoch=*")] == ["epoch=0-step=4.ckpt"]


@pytest.mark.parametrize("step", [2, 10])
def test_a_background_save_that_fails_is_a_failure(pl, tmp_path, step):
    class Failing(pl.TorchCheckpointIO):
        def save_checkpoint(self, checkpoint, *args, **kwargs):
            if checkpoint["global_step"] == step:
                raise RuntimeError("the bucket is gone")
            super().save_checkpoint(checkpoint, *args, **kwargs)

    job = pl.Job(tmp_path, {}, plugins=[pl.AsyncCheckpointIO(Failing())])
    job.at[2] = job.recorder.request_checkpoint
    with pytest.raises(RuntimeError, match="bucket") if step == 10 else nullcontext():
        job.train()

    status = job.recorder.status()
    assert status.stop_reason == ("error" if step == 10 else "completed")
    assert job.checkpoints() == [status.last_checkpoint.step] == [12 - step]
    assert status.counters.checkpoint_failures


def test_a_data_module_that_collates_in_a_spawned_worker(pl, tmp_path):
    callback = pl.TrainmonCallback(serve=False, log=lambda status: None)
    trainer = pl.bare_trainer(tmp_path, callbacks=[callback], max_steps=2)
    trainer.fit(pl.Picklable(), datamodule=pl.SpawningData())
    status = callback.recorder.status()
    assert (status.step, status.stop_reason) == (2, "completed")


@since("2.6")
def test_lightnings_validation_timer_becomes_trainmons(pl, tmp_path, clock):
    job = pl.Job(tmp_path, {"clock": clock}, evaluation=1, val_check_interval={"seconds": 4})
    assert job.train().schedule["eval_every"] == "4s"
    assert job.evaluations == [4, 8]


def test_early_stopping_completes_the_run(pl, tmp_path):
    own = [pl.EarlyStopping("score", patience=1)]
    job = pl.Job(tmp_path, {}, evaluation=1, val_check_interval=3, callbacks=own, max_epochs=5)
    status = job.train()
    assert (status.stop_reason, job.checkpoints(), warnings(status)) == ("completed", [6], [])


@since("2.5.2")
def test_a_save_that_lightning_drops_in_silence_is_a_failure(pl, tmp_path, monkeypatch):
    def refuse(*args, **kwargs):
        raise PermissionError("read-only")

    monkeypatch.setattr("fsspec.implementations.local.LocalFileOpener.commit", refuse)
    with pytest.raises(OSError, match="Lightning wrote no"):
        pl.Job(tmp_path, {}, max_steps=2).train()


def test_a_failed_save_leaves_no_file_for_a_resume_to_choose(pl, tmp_path, monkeypatch):
    def fill_the_disk(file):
        Path(file.path).touch()
        raise OSError("disk full")

    monkeypatch.setattr("fsspec.implementations.local.LocalFileOpener.commit", fill_the_disk)
    with pytest.raises(OSError, match="disk full"):
        pl.Job(tmp_path, {}, max_steps=2).train()
    assert list(tmp_path.rglob("*.ckpt")) == []


def test_a_failed_save_keeps_the_checkpoint_that_it_would_have_replaced(pl, tmp_path, monkeypatch):
    def fill_the_disk(file):
        raise OSError("disk full")

    first = pl.Job(tmp_path, {}, evaluation=3)
    first.at_evaluation_batch[2] = terminate
    first.train()
    second = pl.Job(tmp_path, {}, evaluation=3)
    second.resume_from(10)
    monkeypatch.setattr("fsspec.implementations.local.LocalFileOpener.commit", fill_the_disk)
    with pytest.raises(OSError, match="disk full"):
        second.train()
    assert second.checkpoints() == [10]


def test_an_empty_validation_loader_is_no_evaluation(pl, tmp_path):
    job = pl.Job(tmp_path, {"eval_every": "2 steps"}, limit_val_batches=1.0)
    job.trainer.fit(job.model, pl.DataLoader(pl.rows(4), 2), pl.DataLoader([]))
    assert job.recorder.status().counters.evaluations == 0


def test_two_optimizers_count_as_lightning_counts_them(pl, tmp_path, clock):
    job = pl.Job(tmp_path, {"clock": clock}, max_epochs=4)
    model = job.model

    def training_step(batch, batch_idx):
        loss = pl.Scripted.training_step(model, batch, batch_idx)
        model.manual_backward(loss)
        for optimizer in model.optimizers():
            optimizer.step()
            optimizer.zero_grad()

    model.automatic_optimization, model.training_step = False, training_step
    model.configure_optimizers = lambda: [torch.optim.SGD([p]) for p in model.parameters()]
    job.look_after(50)
    job.at[61] = terminate
    status = job.train()

    assert job.statuses[50].total_steps == 80
    assert job.statuses[50].eta_seconds == pytest.approx(15, rel=0.1)
    assert (status.step, status.last_checkpoint.step, job.checkpoints()) == (62, 62, [62])


def test_idle_outside_a_fit_and_fit_for_spawning(pl, tmp_path):
    job = pl.Job(tmp_path, {}, evaluation=1)
    job.recorder.status()
    assert pickle.loads(pickle.dumps(job.callback)).recorder.status().step == 0
    job.trainer.validate(job.model, job.validation, verbose=False)
    path = job.train().last_checkpoint.path
    job.trainer.validate(job.model, job.validation, ckpt_path=path, verbose=False)
    assert job.recorder.status().counters.evaluations == 1
    assert pickle.loads(pickle.dumps(job.callback)).recorder.status().step == 0


# Before 2.5.3, Lightning's search uses up batches of the epoch that follows it.
SEARCH_TAKES = is_before("lightning", "2.5.3")


def short_passes(status):
    """The lengths that the warnings name. Any other warning raises."""
    return [int(re.search(r"but yielded (\d+)", text)[1]) for text in warnings(status)]


def test_a_search_for_the_learning_rate_is_no_part_of_the_run(pl, tmp_path):
    from lightning.pytorch.callbacks import LearningRateFinder

    finder = LearningRateFinder(num_training_steps=5, update_attr=False)
    status = pl.Job(tmp_path, {}, callbacks=[finder]).train()
    assert (status.counters.steps, status.stop_reason) == (5 if SEARCH_TAKES else 10, "completed")
    assert short_passes(status) == ([5] if SEARCH_TAKES else [])


def test_nor_is_a_search_before_each_epoch(pl, tmp_path):
    from lightning.pytorch.callbacks import LearningRateFinder

    class EachEpoch(LearningRateFinder):
        def on_train_epoch_start(self, trainer, pl_module):
            self.lr_find(trainer, pl_module)

    def job(settings):
        finder = EachEpoch(num_training_steps=3, update_attr=False)
        return pl.Job(tmp_path, settings, callbacks=[finder], max_epochs=2)

    bare, watched = job(None), job({})
    bare.train()
    status = watched.train()
    assert (watched.weights(), status.step) == (bare.weights(), bare.global_step)
    assert sum(status.counters.checkpoints.values()) == 1
    assert bool(short_passes(status)) == SEARCH_TAKES


def test_keep_is_checked(pl):
    with pytest.raises(ValueError, match="keep must be at least 1"):
        pl.TrainmonCallback(keep=0)
