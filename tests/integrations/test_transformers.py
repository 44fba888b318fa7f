"""What only the Trainer has. The rest is in test_contract.py."""

import math
import os
import pickle
import shutil
import signal

import numpy as np
import pytest

import trainmon
from tests.integrations.support import is_before, terminate, warnings

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("frameworks")]


def scores(*values):
    values = iter(values)
    return lambda _: {"score": next(values)}


BEST = {"metric_for_best_model": "score", "load_best_model_at_end": True}


def test_picks_up_the_numbers(hf, tmp_path, clock):
    job = hf.Job(
        tmp_path,
        {"clock": clock},
        num_train_epochs=2,
        gradient_accumulation_steps=4,
        include_num_input_tokens_seen="all",
        logging_strategy="steps",
        logging_steps=1,
    )
    status = job.train()

    assert (status.seconds_per_step, status.tokens) == (1, 40 * hf.LENGTH)
    logged = job.trainer.state.log_history[-2]
    assert status.scalars["loss"] == pytest.approx(logged["loss"], abs=1e-4)  # 4.57 rounds it
    for name in ("learning_rate", "grad_norm"):
        assert status.scalars[name] == pytest.approx(logged[name])
    assert warnings(status) == []


def test_timed_saves_and_logs_are_the_trainers_own(hf, tmp_path, clock):
    settings = {"clock": clock, "save_every": "3s", "log_every": "4 steps"}
    job = hf.job(tmp_path, settings, own_saves=5)
    job.train()
    assert (job.checkpoints(), job.logs) == ([3, 5, 8, 10], [4, 8])


def test_a_log_interval_set_over_http_reaches_the_trainers_logs(hf, tmp_path, remote):
    job = hf.job(tmp_path, {"serve": True}, max_steps=7)
    job.at[3] = lambda: remote(job).send("PATCH", "/schedule", json={"log_every": "2 steps"})
    job.train()
    assert job.logs == [4, 6]


def test_the_default_log_interval_leaves_the_trainers_logs_alone(hf, tmp_path, clock):
    job = hf.Job(tmp_path, {"clock": clock})
    job.at[2] = lambda: clock.advance(100)
    job.train()
    assert job.logs == []


def test_minutes(hf, tmp_path, clock):
    minutes = {"save_every_minutes": 1.5, "eval_every_minutes": 0.1, "log_every_minutes": "2"}
    job = hf.Job(tmp_path, {"clock": clock, "save_every": "1 epoch", **minutes})
    status = job.train()

    assert job.evaluations == [6]
    assert status.schedule == {
        "save_every": "1m30s, 1 epoch",
        "eval_every": "6s",
        "log_every": "2m",
    }


@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        ({"save_every_minutes": 0}, ValueError, "save_every_minutes must be a positive number"),
        ({"log_every_minutes": "5m"}, ValueError, "log_every_minutes must be a positive number"),
        ({"save_every": 15}, ValueError, "save_every: 15 has no unit"),
        ({"save_evry": "1m"}, TypeError, "did you mean save_every"),
        ({"save": print}, TypeError, "the framework does that itself"),
    ],
)
def test_bad_settings_fail_at_once(hf, settings, error, message):
    with pytest.raises(error, match=message):
        hf.TrainmonCallback(**settings)


def test_a_checkpoint_with_trainmons_state_resumes_without_trainmon(hf, tmp_path):
    hf.Job(tmp_path, {"total_steps": 4}).train()
    job = hf.Job(tmp_path, save_strategy="epoch")
    job.train(resume_from_checkpoint=True)
    assert job.checkpoints() == [4, 10]


def test_a_stop_in_mid_epoch_is_not_followed_by_the_epochs_actions(hf, tmp_path):
    job = hf.Job(tmp_path, {}, eval_strategy="epoch", save_strategy="epoch", num_train_epochs=2)
    job.at[13] = job.recorder.request_stop
    job.train()
    assert (job.evaluations, job.saves) == ([10], [10, 13])


def test_the_stops_checkpoint_survives_a_limit_of_one(hf, tmp_path):
    own = {"eval_strategy": "steps", "eval_steps": 2, "save_strategy": "steps", "save_steps": 2}
    job = hf.Job(tmp_path, {}, metrics=scores(9, 1), save_total_limit=1, **own, **BEST)
    job.at[5] = terminate
    job.train()
    assert job.checkpoints() == [2, 5]
    assert job.trainer.args.save_total_limit == 1


def test_the_limit_takes_the_partial_first_and_then_another_runs(hf, tmp_path):
    hf.Job(tmp_path, {"save_every": "8 steps"}).train()
    for name in ("checkpoint-50", "checkpoint-best"):
        (tmp_path / name).mkdir()
    job, left = hf.job(tmp_path, {}, own_saves=1, max_steps=5, keep=3), []
    for step in (2, 3, 4, 5):
        job.at[step] = lambda: left.append({p.name[11:] for p in tmp_path.glob("checkpoint-*")})
    job.train()
    assert left == [{"best", *steps.split()} for steps in ("1 8 10", "1 2 10", "1 2 3", "2 3 4")]


def test_a_copy_of_a_finished_run_keeps_its_own_best(hf, tmp_path):
    def job(folder):
        own = {"own_evaluations": 2, "own_saves": 2, "max_steps": 4, "keep": 1}
        return hf.job(tmp_path / folder, {}, metrics=scores(1, 9), **own, **BEST)

    job("first").train()
    shutil.copytree(tmp_path / "first", tmp_path / "copy")
    copy = job("copy")
    copy.carry_on()
    assert copy.checkpoints() == [4]
    assert copy.trainer.state.best_model_checkpoint == str(copy.checkpoint(4))


def test_a_checkpoint_that_lacks_any_part_is_passed_over(hf, tmp_path):
    job = hf.job(tmp_path, {}, own_saves=1, max_steps=2)
    job.train()
    names = "model.safetensors optimizer.pt scheduler.pt rng_state.pth trainer_state.json"
    for path in map(job.checkpoint(2).joinpath, names.split()):
        whole = path.read_bytes()
        for size in (len(whole) - 4, 0):
            os.truncate(path, size)
            assert job.latest() == str(job.checkpoint(1)), path
        path.unlink()
        assert job.latest() == str(job.checkpoint(1)), path
        path.write_bytes(whole)
    assert job.latest() == str(job.checkpoint(2))


def test_a_checkpoint_that_lacks_a_shard_or_a_ranks_part_is_passed_over(hf, tmp_path):
    job = hf.job(tmp_path, {}, own_saves=1, max_steps=3)
    job.train()
    (job.checkpoint(3) / "rng_state.pth").rename(job.checkpoint(3) / "rng_state_0.pth")
    (job.checkpoint(2) / "model.safetensors").unlink()
    job.model.save_pretrained(job.checkpoint(2), max_shard_size="2KB")
    assert job.latest() == str(job.checkpoint(2))
    min(job.checkpoint(2).glob("model-*")).unlink()
    assert job.latest() == str(job.checkpoint(1))


@pytest.mark.parametrize("can_rename", [True, False])
def test_a_second_save_of_a_step_keeps_the_users_files(hf, tmp_path, monkeypatch, can_rename):
    def refuse(*args):
        raise OSError("not supported")

    hf.job(tmp_path, {}, max_steps=2).train()
    job = hf.job(tmp_path, {}, max_steps=2)
    (job.checkpoint(2) / "notes.txt").touch()
    if not can_rename:
        monkeypatch.setattr("pathlib.Path.rename", refuse)
    assert job.train().run_id == job.stored_state(2)["run_id"]
    assert (job.checkpoint(2) / "notes.txt").exists()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["_trainmon.json", "checkpoint-2"]


def test_a_failed_save_keeps_the_checkpoint_that_it_would_have_replaced(hf, tmp_path, monkeypatch):
    def fill_the_disk(*args):
        raise OSError("disk full")

    run_id = hf.job(tmp_path, {}, max_steps=2).train().run_id
    job = hf.job(tmp_path, {}, max_steps=2)
    monkeypatch.setattr(job.trainer, "_save_rng_state", fill_the_disk)
    with pytest.raises(OSError, match="disk full"):
        job.train()
    assert job.stored_state(2)["run_id"] == run_id


def test_saving_only_the_best_does_not_overrule_a_request(hf, tmp_path):
    own = {"eval_strategy": "steps", "eval_steps": 2, "save_strategy": "best", "max_steps": 6}
    job = hf.Job(tmp_path, {}, metrics=scores(9, 1, 10), metric_for_best_model="score", **own)
    job.at[4] = job.recorder.request_checkpoint
    status = job.train()
    assert job.saves == [2, 4, 6]
    assert sum(status.counters.checkpoints.values()) == 3


def test_a_requested_evaluation_that_scores_best_is_saved(hf, tmp_path):
    own = {"eval_strategy": "epoch", "save_strategy": "epoch"}
    job = hf.Job(tmp_path, {}, metrics=scores(9, 1), **own, **BEST)
    job.at[3] = job.recorder.request_evaluation
    job.train()
    assert job.trainer.state.best_model_checkpoint == str(tmp_path / "checkpoint-3")
    assert job.saves == [3, 10]


def test_the_last_epoch_can_be_the_best_though_its_step_was_saved_before(hf, tmp_path):
    own = {"eval_strategy": "epoch", "save_strategy": "epoch", "num_train_epochs": 2}
    job = hf.Job(tmp_path, {"save_every": "10 steps"}, metrics=scores(1, 9), **own, **BEST)
    job.train()
    assert job.trainer.state.best_model_checkpoint == str(tmp_path / "checkpoint-20")


def test_early_stopping_saves_the_last_weights_before_the_best_are_loaded(hf, tmp_path):
    from transformers import EarlyStoppingCallback

    own = {"eval_strategy": "steps", "eval_steps": 2, "save_strategy": "best"}
    job = hf.Job(tmp_path, {}, metrics=scores(9, 1), **own, **BEST)
    job.trainer.add_callback(EarlyStoppingCallback())
    status = job.train()

    best, last = (tmp_path / f"checkpoint-{step}/model.safetensors" for step in (2, 4))
    assert best.read_bytes() != last.read_bytes()
    assert (status.step, status.stop_reason, warnings(status)) == (4, "completed", [])


# Older Trainers note no best checkpoint under this strategy, and do not evaluate at step 7.
ONLY_THE_BEST = {"own_evaluations": 4, "save_strategy": "best", "max_steps": 7}


@pytest.mark.parametrize(
    "args",
    [
        {"own_evaluations": "epoch", "own_saves": "epoch", "epochs": 2},
        {"own_evaluations": "epoch", "own_saves": "epoch", "max_steps": 14, "eval_on_start": True},
        {"own_evaluations": 4, "own_saves": 4, "max_steps": 8, "save_total_limit": 1},
        *([] if is_before("transformers", "5.4") else [ONLY_THE_BEST]),
    ],
    ids=str,
)
def test_a_signal_in_the_last_evaluation_leaves_the_best_model_to_the_rerun(hf, tmp_path, args):
    def job(folder, *values):
        return hf.job(tmp_path / folder, {}, metrics=scores(*values), **args, **BEST)

    earlier = [1, 1] if "eval_on_start" in args else [1]
    whole = job("whole", *earlier, 9)
    steps = whole.train().step
    first = job("cut", *earlier)
    first.at_evaluation_batch[3 * len(earlier) + 1] = terminate
    assert (first.train().stop_reason, first.recorder.exit_code) == ("signal", 75)

    second = job("cut", 9)
    assert second.train(resume_from_checkpoint=True).stop_reason == "completed"
    assert (second.trained, second.evaluations) == ([], [steps])
    assert second.trainer.state.best_model_checkpoint == str(second.checkpoint(steps))
    assert second.weights() == whole.weights()


@pytest.mark.parametrize("every", [2, "epoch"])
def test_patience_and_the_plateau_scheduler_count_a_cut_evaluation_once(hf, tmp_path, every):
    from transformers import EarlyStoppingCallback

    def job(folder):
        plateau = {"patience": 0, "factor": 0.5}
        args = {"lr_scheduler_type": "reduce_lr_on_plateau", "lr_scheduler_kwargs": plateau}
        args |= {"own_evaluations": every, "own_saves": every, "epochs": 9}
        args |= {"restore_callback_states_from_checkpoint": True, **BEST}
        job = hf.resumable_job(tmp_path / folder, {}, metrics=lambda _: {"score": 1}, **args)
        job.trainer.add_callback(EarlyStoppingCallback(3))
        return job

    whole = job("whole")
    whole.train()
    for batch in (5, 11):  # the second evaluation, and the one that ends training
        first = job(str(batch))
        first.at_evaluation_batch[batch] = terminate
        first.train()
        second = job(str(batch))
        assert second.train(resume_from_checkpoint=True).stop_reason == "completed"
        assert first.evaluations + second.evaluations == whole.evaluations
        assert second.scores[-1] == whole.scores[-1]


def test_a_signal_as_training_stops_early_asks_for_no_rerun(hf, tmp_path):
    from transformers import EarlyStoppingCallback

    def metrics(_):
        if job.global_step == 4:
            terminate()
        return {"score": 1}

    job = hf.job(tmp_path, {}, metrics=metrics, own_evaluations=2, own_saves=2, **BEST)
    job.trainer.add_callback(EarlyStoppingCallback())
    assert (job.train().stop_reason, job.global_step) == ("completed", 4)


def test_a_nan_loss_shows(hf, tmp_path):
    job = hf.Job(tmp_path, {}, max_steps=3, logging_strategy="steps", logging_steps=1)
    job.at[1] = lambda: job.trainer.model.lm_head.weight.data.fill_(math.nan)
    status = job.train()
    assert job.trainer.state.log_history[-2]["loss"] == 0
    assert math.isnan(status.scalars["loss"])


def test_an_overstated_length_that_falls_short_of_max_steps(hf, tmp_path):
    job = hf.Job(tmp_path, {}, data=hf.SizedStream(3, declares=10), max_steps=20)
    status = job.train()
    assert (status.stop_reason, job.checkpoints()) == ("data_exhausted", [6])


def test_an_understated_length_warns(hf, tmp_path):
    status = hf.Job(tmp_path, {}, data=hf.SizedStream(7, declares=5), num_train_epochs=2).train()
    [warning] = warnings(status)
    assert "declares 5 batches but has more" in warning


def test_a_resumed_epoch_is_cut_at_the_declared_length_too(hf, tmp_path):
    args = {"data": hf.SizedStream(9, declares=5), "num_train_epochs": 2}
    whole = hf.Job(tmp_path / "whole", {}, **args)
    whole.train()
    hf.Job(tmp_path / "cut", {"total_steps": 2}, **args).train()
    resumed = hf.Job(tmp_path / "cut", {}, **args)
    resumed.carry_on()
    assert (resumed.trained, resumed.weights()) == (whole.trained[2:], whole.weights())


def test_a_stream_that_starts_afresh_resumes(hf, tmp_path):
    args = {"data": hf.Stream(hf.examples(4)), "max_steps": 12}
    hf.Job(tmp_path, {"total_steps": 6}, **args).train()
    status = hf.Job(tmp_path, {}, **args).train(resume_from_checkpoint=True)
    assert (status.step, status.stop_reason, warnings(status)) == (12, "completed", [])
    assert status.observed_epoch_batches == 4


def test_an_empty_eval_dataset_and_saving_only_the_model_are_named(hf, tmp_path):
    job = hf.Job(tmp_path, {"eval_every": "1 step"}, max_steps=2, save_only_model=True)
    job.trainer.eval_dataset = []
    status = job.train()
    assert status.counters.evaluations == 0
    assert "loses the optimizer" in warnings(status)[0]


def test_no_data_at_all(hf, tmp_path):
    with pytest.raises(ValueError, match="the first pass over the data yielded nothing"):
        hf.Job(tmp_path, {}, data=hf.Stream([]), max_steps=5).train()


@pytest.mark.parametrize("error", [MemoryError, KeyboardInterrupt])
def test_an_exception_in_the_trainers_own_part_of_a_step_ends_the_run(hf, tmp_path, error):
    def fail(*args):
        raise error

    job, handler = hf.Job(tmp_path, {}), signal.getsignal(signal.SIGTERM)
    job.at[3] = lambda: job.trainer.optimizer.optimizer.register_step_pre_hook(fail)
    with pytest.raises(error):
        job.train()

    status = job.recorder.status()
    assert (status.phase, status.stop_reason, status.step) == ("ended", "error", 2)
    named = "see its traceback" if is_before("transformers", "5.3") else error.__name__
    assert named in status.error
    assert signal.getsignal(signal.SIGTERM) is handler


@pytest.mark.parametrize("method", ["training_step", "_load_best_model"])
def test_an_exception_in_a_method_of_the_trainer_is_named(hf, tmp_path, method):
    job = hf.job(
        tmp_path, {}, metrics=scores(1), own_evaluations=2, own_saves=2, max_steps=2, **BEST
    )
    setattr(job.trainer, method, lambda *args: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        job.train()
    assert "ZeroDivisionError" in job.recorder.status().error


def test_a_callback_that_cuts_an_epoch_short_is_no_error(hf, tmp_path):
    job = hf.job(tmp_path, {}, epochs=2, accumulation=2)
    job.after_update(2, lambda: setattr(job.trainer.control, "should_epoch_stop", True))
    status = job.train()
    assert (status.stop_reason, status.step, job.checkpoints()) == ("completed", 7, [7])


def test_a_loop_that_does_not_show_where_it_resumes_is_named(hf, tmp_path, monkeypatch):
    def loop(self, batch_size, args, **kwargs):
        self.callback_handler.on_train_begin(args, self.state, self.control)

    monkeypatch.setattr("transformers.trainer.Trainer._inner_training_loop", loop)
    job = hf.Job(tmp_path, {})
    with pytest.raises(RuntimeError, match=r"needs the variable epochs_trained.*Upgrade trainmon"):
        job.train()
    assert job.recorder.status().phase == "ended"


def test_the_callback_pickles_during_a_run(hf, tmp_path):
    job, copies = hf.Job(tmp_path, {"log": lambda status: None}), []
    job.at[2] = lambda: copies.append(pickle.loads(pickle.dumps(job.callback)))
    job.train()
    assert copies[0].recorder.status().step == 0


def test_added_later_and_idle_outside_training(hf, tmp_path):
    job = hf.Job(tmp_path, max_steps=2)
    callback = pickle.loads(pickle.dumps(hf.TrainmonCallback(serve=False)))
    job.trainer.add_callback(callback)
    job.trainer.evaluate()
    job.train()
    job.trainer.evaluate()
    assert (callback.recorder.status().counters.evaluations, job.checkpoints()) == (0, [2])


def test_what_the_trainer_logs_stands_at_its_step(hf, tmp_path):
    job = hf.job(tmp_path, {}, logging_strategy="steps", logging_steps=4)
    history = trainmon.history(job.train().run_id)
    assert history["step"][np.isfinite(history["grad_norm"])].tolist() == [4, 8]
