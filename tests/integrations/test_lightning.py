"""What only Lightning has. The rest is in test_contract.py."""

import csv
import pickle
import statistics
from pathlib import Path

import pytest

from tests.integrations.support import terminate, warnings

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


def test_keep_counts_only_trainmons_checkpoints(pl, tmp_path, clock):
    settings = {"clock": clock, "save_every": "3s", "keep": 2}
    job = pl.job(tmp_path, settings, own_saves=5, max_steps=14)
    job.train()
    assert job.checkpoints() == [13, 14]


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


def test_timed_validation_changes_no_result(pl, tmp_path):
    args = {"evaluation": 2, "max_epochs": 2, "accumulate_grad_batches": 2}
    plain = pl.Job(tmp_path, **args)
    plain.train()
    job = pl.Job(tmp_path, {"eval_every": "2 steps"}, num_sanity_val_steps=0, **args)
    status = job.train()

    assert job.evaluations == [2, 4, 5, 6, 8, 10]
    assert (job.weights(), job.draws) == (plain.weights(), plain.draws)
    assert (status.counters.evaluations, status.scalars["score"]) == (6, 10)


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


@pytest.mark.parametrize(
    ("settings", "args", "step"),
    [
        ({"eval_every": "4 steps"}, {}, 4),
        ({}, {"val_check_interval": 4}, 4),
        ({}, {}, 10),
        ({}, {"val_check_interval": 3, "accumulate_grad_batches": 2}, 2),
    ],
    ids=["trainmon's", "in mid-epoch", "at the epoch's end", "amid accumulation"],
)
def test_a_run_resumes_wherever_a_signal_cut_its_validation(pl, tmp_path, settings, args, step):
    def job(evaluation):
        own = [pl.ModelCheckpoint(monitor="score")]
        return pl.Job(
            tmp_path, settings, evaluation=evaluation, callbacks=own, max_epochs=2, **args
        )

    first = job(500)
    first.at_evaluation_batch[2] = terminate
    status = first.train()

    assert (first.evaluation_batches, first.evaluations) == (2, [])
    assert "score" not in status.scalars
    assert (first.saves, first.checkpoints(), status.stop_reason) == ([step], [step], "signal")
    assert first.model.training

    second = job(2)
    second.train(ckpt_path="last")
    assert len(first.losses) + len(second.losses) == 20
    assert second.evaluation_batches == 2 * len(second.evaluations)


def test_lightnings_validation_timer_becomes_trainmons(pl, tmp_path, clock):
    job = pl.Job(tmp_path, {"clock": clock}, evaluation=1, val_check_interval={"seconds": 4})
    assert job.train().schedule["eval_every"] == "4s"
    assert job.evaluations == [4, 8]


def test_early_stopping_completes_the_run(pl, tmp_path):
    own = [pl.EarlyStopping("score", patience=1)]
    job = pl.Job(tmp_path, {}, evaluation=1, val_check_interval=3, callbacks=own, max_epochs=5)
    status = job.train()
    assert (status.stop_reason, job.checkpoints(), warnings(status)) == ("completed", [6], [])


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


def test_an_empty_validation_loader_is_no_evaluation(pl, tmp_path):
    job = pl.Job(tmp_path, {"eval_every": "2 steps"}, limit_val_batches=1.0)
    job.trainer.fit(job.model, pl.DataLoader(pl.rows(4), 2), pl.DataLoader([]))
    assert job.recorder.status().counters.evaluations == 0


def test_two_optimizers_count_as_lightning_counts_them(pl, tmp_path, clock):
    import torch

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


def test_a_search_for_the_learning_rate_is_no_part_of_the_run(pl, tmp_path):
    from lightning.pytorch.callbacks import LearningRateFinder

    finder = LearningRateFinder(num_training_steps=5, update_attr=False)
    status = pl.Job(tmp_path, {}, callbacks=[finder]).train()
    assert (status.counters.steps, status.stop_reason, warnings(status)) == (10, "completed", [])


def test_keep_is_checked(pl):
    with pytest.raises(ValueError, match="keep must be at least 1"):
        pl.TrainmonCallback(keep=0)
