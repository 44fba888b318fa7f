import csv
import pickle
import signal
import statistics
import sys
import threading
from pathlib import Path

import pytest

from tests.integrations.support import terminate, terminate_with_workers, warnings

pytestmark = [
    pytest.mark.slow,
    pytest.mark.xdist_group("frameworks"),
    pytest.mark.filterwarnings("ignore:::.*lightning.*"),  # its advice on workers and resuming
]


def test_picks_up_the_plan_and_the_numbers(pl, tmp_path, clock):
    job = pl.Job(tmp_path, {"clock": clock}, max_epochs=2, accumulate_grad_batches=4)
    for step in (1, 3, 4):
        job.look_after(step)
    job.at[3] = lambda: job.trainer.callback_metrics.update(matrix=pl.rows(1))
    status = job.train()

    assert job.statuses[1].total_steps == job.planned == 6
    assert job.statuses[1].seconds_per_step == 4
    assert job.statuses[1].scalars["loss"] == pytest.approx(statistics.mean(job.losses[:4]))
    assert job.statuses[3].scalars["loss"] == pytest.approx(statistics.mean(job.losses[8:10]))
    assert (job.statuses[4].step, job.statuses[4].epoch) == (4, 1)
    assert (status.step, status.stop_reason, status.samples) == (6, "completed", 40)
    assert (status.scalars["learning_rate"], status.scalars["train/size"]) == (0.01, 9)
    assert (job.checkpoints(), warnings(status)) == ([6], [])


def test_the_wait_for_data_is_a_phase(pl, tmp_path, clock):
    class Slow(list):
        def __getitem__(self, index):
            clock.advance(0.25)
            return super().__getitem__(index)

    status = pl.Job(tmp_path, {"clock": clock}, data=Slow(pl.rows(10))).train()
    assert (status.phase_seconds["data"], status.phase_seconds["compute"]) == (5, 10)


def test_works_with_pytorch_lightning(pl, tmp_path):
    import pytorch_lightning

    job = pl.Job(tmp_path, {"eval_every": "3 steps"}, evaluation=1, package=pytorch_lightning)
    job.at[4] = terminate
    assert (job.train().stop_reason, job.evaluations, job.checkpoints()) == ("signal", [3], [4])


def test_timers_add_to_lightnings_own_checkpoints(pl, tmp_path, clock):
    own = pl.ModelCheckpoint(every_n_train_steps=5)
    job = pl.Job(
        tmp_path, {"clock": clock, "save_every": "3s", "keep": 2}, callbacks=[own], max_steps=14
    )
    status = job.train()

    assert job.saves == [3, 5, 8, 10, 13, 14]
    assert job.checkpoints() == [13, 14]
    assert sum(status.counters.checkpoints.values()) == 6
    assert (status.phase_seconds["save"], status.seconds_per_step) == (30, 1)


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


def test_the_eta_holds_lightnings_own_saves_and_validations(pl, tmp_path, clock):
    own = [pl.ModelCheckpoint()]
    job = pl.Job(tmp_path, {"clock": clock}, evaluation=3, callbacks=own, max_epochs=5)
    job.look_after(15)
    job.train()
    assert job.statuses[15].eta_seconds == pytest.approx(35 + 4 * 30 + 4 * 5)


def test_every_route(pl, tmp_path, remote):
    job = pl.Job(tmp_path, {"serve": True}, evaluation=1, accumulate_grad_batches=2, max_epochs=9)
    api, seen = remote(job), {}
    job.at[1] = api.post("/checkpoint")
    job.at[2] = api.post("/evaluate")
    job.at[3] = lambda: api.send("PATCH", "/schedule", json={"save_every": "4 steps"})
    job.at[4] = api.collect
    job.at[5] = lambda: seen.update(metrics=api.send("GET", "/metrics").text)
    job.at[7] = api.post("/stop")
    status = job.train()

    assert [(o["state"], o["step"]) for o in api.outcomes] == [("done", 1), ("done", 2)]
    assert api.outcomes[0]["path"] == str(job.folder / "last-step=1.ckpt")
    assert 'name="score"' in seen["metrics"]
    assert (job.saves, job.evaluations) == ([1, 4, 7], [2, 5])
    assert (status.stop_reason, job.trainer.global_step) == ("requested", 7)


def test_an_evaluation_with_no_data_fails_and_training_goes_on(pl, tmp_path, remote):
    job = pl.Job(tmp_path, {"serve": True}, limit_val_batches=1.0)
    job.model.validation_step = None
    api = remote(job)
    job.at[2], job.at[3] = api.post("/evaluate"), api.collect
    status = job.train()

    assert api.outcomes[0]["state"] == "failed"
    assert "nothing to evaluate" in api.outcomes[0]["error"]
    assert (status.step, status.stop_reason) == (10, "completed")


def test_a_stop_overrides_min_epochs_and_does_not_validate(pl, tmp_path):
    job = pl.Job(tmp_path, {}, evaluation=1, min_epochs=3, min_steps=25, max_epochs=5)
    job.at[4] = job.recorder.request_stop
    job.train()
    assert (job.trainer.global_step, job.evaluations, job.checkpoints()) == (4, [], [4])


@pytest.mark.parametrize("stop_at", [2, 3, 4])
@pytest.mark.parametrize("plan", [{"max_epochs": 2}, {"max_steps": 6}], ids=str)
def test_a_stopped_run_resumes_with_the_rest_of_its_epoch(pl, tmp_path, stop_at, plan):
    def job(settings, folder):
        # All batches are alike, since Lightning reads the data from its start again.
        data, own = pl.rows(1).repeat(10, 1), [pl.ModelCheckpoint(save_last=True)]
        return pl.Job(folder, settings, data=data, callbacks=own, accumulate_grad_batches=4, **plan)

    whole = job(None, tmp_path / "whole")
    whole.train()
    first = job({}, tmp_path)
    first.at[stop_at] = terminate
    stopped = first.train()
    second = job({}, tmp_path)
    status = second.train(ckpt_path="last")

    assert (stopped.step, stopped.stop_reason, first.recorder.exit_code) == (stop_at, "signal", 75)
    assert second.weights() == whole.weights()
    assert (status.run_id, status.restarts, status.samples) == (stopped.run_id, 1, 40)
    assert (status.step, status.total_steps, status.counters.steps) == (6, 6, 6 - stop_at)
    assert warnings(status) == []


def test_a_checkpoint_from_before_trainmon_resumes(pl, tmp_path):
    own = pl.ModelCheckpoint(every_n_train_steps=13)
    pl.Job(tmp_path, callbacks=[own], max_epochs=2).train()
    job = pl.Job(tmp_path, {}, max_epochs=2)
    job.look_after(14)
    status = job.train(ckpt_path=own.best_model_path)

    during = job.statuses[14]
    assert (during.epoch, during.total_steps, during.unsaved_steps) == (1, 20, 1)
    assert (status.step, status.counters.steps, warnings(status)) == (20, 7, [])


def test_a_finished_run_that_is_run_again_takes_no_step(pl, tmp_path):
    first = pl.Job(tmp_path, {}).train()
    job = pl.Job(tmp_path, {})
    status = job.train(ckpt_path=first.last_checkpoint.path)
    assert (status.step, status.stop_reason, job.saves, job.losses) == (10, "completed", [], [])


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux shields loader workers")
def test_a_signal_that_also_reaches_the_loaders_workers(pl, tmp_path):
    job = pl.Job(tmp_path, {}, workers=2, accumulate_grad_batches=4)
    job.at[1] = terminate_with_workers
    assert (job.train().stop_reason, job.checkpoints()) == ("signal", [1])


def test_saves_and_stops_before_the_time_limit(pl, tmp_path, clock):
    settings = {"clock": clock, "time_limit": "30s", "save_every": "5 steps"}
    status = pl.Job(tmp_path, settings, max_steps=99).train()
    assert (status.stop_reason, status.last_checkpoint.step) == ("time_limit", status.step)
    assert 20 <= clock() <= 30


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
def test_a_signal_cuts_a_validation_short(pl, tmp_path, settings, args, step):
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


def test_a_failed_save_is_tried_again(pl, tmp_path, clock):
    job = pl.Job(tmp_path, {"clock": clock}, max_steps=14)
    job.recorder.request_checkpoint()
    job.block_save(1)
    status = job.train()
    assert (job.checkpoints(), status.counters.checkpoint_failures) == ([11, 14], 1)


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


def test_an_overstated_length(pl, tmp_path, clock):
    job = pl.Job(tmp_path, {"clock": clock}, data=pl.SizedStream(4, declares=20), max_epochs=5)
    job.look_after(2)
    job.look_after(13)
    status = job.train()

    assert (job.statuses[2].total_steps, job.statuses[13].total_steps) == (100, 20)
    assert job.statuses[13].eta_seconds == pytest.approx(7)
    [warning] = warnings(status)
    assert "declares 20 batches but yielded 4" in warning
    assert (status.stop_reason, job.checkpoints()) == ("completed", [20])


def test_a_stream_that_runs_out(pl, tmp_path):
    job = pl.Job(tmp_path, {}, data=pl.Stream(iter(pl.rows(10))), max_steps=100)
    status = job.train()

    [warning] = warnings(status)
    assert "the data ran out at step 10 of 100" in warning
    assert (status.stop_reason, job.checkpoints()) == ("data_exhausted", [10])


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


@pytest.mark.parametrize("hook", ["setup", "on_train_start", "on_validation_end", "on_fit_end"])
def test_an_exception_leaves_nothing_behind_and_a_second_call_works(pl, tmp_path, hook):
    job = pl.Job(tmp_path, {"serve": True}, evaluation=1)
    handler, threads = signal.getsignal(signal.SIGTERM), set(threading.enumerate())
    setattr(job.model, hook, lambda *args, **kwargs: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        job.train()

    failed = job.recorder.status()
    assert (failed.phase, failed.stop_reason) == ("ended", "error")
    assert signal.getsignal(signal.SIGTERM) is handler
    assert not [t for t in set(threading.enumerate()) - threads if t.name.startswith("trainmon")]
    assert "save_checkpoint" not in vars(job.trainer)

    delattr(job.model, hook)
    job.model.train()
    job.trainer.fit_loop.max_epochs = 2
    status = job.train()
    assert (status.name, status.stop_reason) == (failed.name, "completed")
    assert status.step == job.trainer.global_step > 0
    assert signal.getsignal(signal.SIGTERM) is handler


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


def test_a_version_without_a_private_hook_is_named(pl, tmp_path, monkeypatch):
    job = pl.Job(tmp_path, {})
    monkeypatch.delattr(type(job.trainer.fit_loop.epoch_loop), "_should_check_val_fx")
    with pytest.raises(RuntimeError, match=r"\._should_check_val_fx, which Lightning \d"):
        job.train()
    assert job.recorder.status().phase == "ended"


def test_keep_is_checked(pl):
    with pytest.raises(ValueError, match="keep must be at least 1"):
        pl.TrainmonCallback(keep=0)
