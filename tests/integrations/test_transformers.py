import json
import math
import pickle
import signal
import sys
import threading

import pytest

from tests.integrations.support import terminate, terminate_with_workers, warnings

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("frameworks")]


def scores(*values):
    values = iter(values)
    return lambda _: {"score": next(values)}


BEST = {"metric_for_best_model": "score", "load_best_model_at_end": True}


def test_picks_up_the_plan_and_the_numbers(hf, tmp_path, clock):
    job = hf.Job(
        tmp_path,
        {"clock": clock},
        num_train_epochs=2,
        gradient_accumulation_steps=4,
        include_num_input_tokens_seen="all",
        logging_strategy="steps",
        logging_steps=1,
    )
    job.look_after(1)
    job.look_after(4)
    status = job.train()

    assert job.statuses[1].total_steps == 6  # the two batches left over make a step
    assert (job.statuses[4].step, job.statuses[4].epoch) == (4, 1)
    assert (status.step, status.stop_reason, status.seconds_per_step) == (6, "completed", 1)
    assert (status.samples, status.tokens) == (40, 40 * hf.LENGTH)
    logged = job.trainer.state.log_history[-2]
    for name in ("loss", "learning_rate", "grad_norm"):
        assert status.scalars[name] == pytest.approx(logged[name])
    assert warnings(status) == []


def test_the_wait_for_data_is_a_phase(hf, tmp_path, clock):
    class Slow(list):
        def __getitem__(self, index):
            clock.advance(0.25)
            return super().__getitem__(index)

    status = hf.Job(tmp_path, {"clock": clock}, data=Slow(hf.examples(10))).train()
    assert (status.phase_seconds["data"], status.phase_seconds["compute"]) == (5, 10)


def test_timers_add_to_the_trainers_own_strategy(hf, tmp_path, clock):
    settings = {"clock": clock, "save_every": "3s", "log_every": "4 steps"}
    job = hf.Job(tmp_path, settings, save_strategy="steps", save_steps=5)
    status = job.train()

    assert job.saves == job.checkpoints() == [3, 5, 8, 10]
    assert job.logs == [4, 8]
    assert sum(status.counters.checkpoints.values()) == 4
    assert (status.phase_seconds["save"], status.seconds_per_step) == (20, 1)
    assert status.last_checkpoint.path == str(tmp_path / "checkpoint-10")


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


def test_the_eta_holds_the_trainers_own_saves_and_evaluations(hf, tmp_path, clock):
    own = {"eval_strategy": "steps", "eval_steps": 12, "save_strategy": "steps", "save_steps": 10}
    job = hf.Job(tmp_path, {"clock": clock}, max_steps=48, **own)
    job.look_after(15)
    status = job.train()

    assert job.statuses[15].eta_seconds == pytest.approx(33 + 3 * 30 + 4 * 5)
    assert (status.counters.evaluations, status.last_evaluation_seconds) == (4, 30)
    assert "eval_loss" in status.scalars


def test_every_route(hf, tmp_path, remote):
    job = hf.Job(tmp_path, {"serve": True}, gradient_accumulation_steps=2, num_train_epochs=9)
    api, seen = remote(job), {}
    job.at[1] = api.post("/checkpoint")
    job.at[2] = api.post("/evaluate")
    job.at[3] = lambda: api.send("PATCH", "/schedule", json={"log_every": "2 steps"})
    job.at[4] = api.collect
    job.at[5] = lambda: seen.update(metrics=api.send("GET", "/metrics").text)
    job.at[7] = api.post("/stop")
    status = job.train()

    assert [(o["state"], o["step"]) for o in api.outcomes] == [("done", 1), ("done", 2)]
    assert api.outcomes[0]["path"] == str(tmp_path / "checkpoint-1")
    assert 'name="eval_loss"' in seen["metrics"]
    assert (job.saves, job.evaluations, job.logs) == ([1, 7], [2], [4, 6])
    assert (status.stop_reason, job.trainer.state.global_step) == ("requested", 7)


def test_an_evaluation_with_no_data_fails_and_the_save_happens(hf, tmp_path, remote):
    job = hf.Job(tmp_path, {"serve": True, "save_every": "2 steps"}, evaluation=0, max_steps=4)
    api = remote(job)
    job.at[2], job.at[3] = api.post("/evaluate"), api.collect
    status = job.train()

    assert api.outcomes[0]["state"] == "failed"
    assert "no eval_dataset" in api.outcomes[0]["error"]
    assert (job.checkpoints(), status.stop_reason) == ([2, 4], "completed")


@pytest.mark.parametrize("stop_at", [2, 3, 4])
def test_a_stopped_run_resumes_to_the_same_weights(hf, tmp_path, stop_at):
    args = {"num_train_epochs": 2, "gradient_accumulation_steps": 4}
    whole = hf.Job(tmp_path / "whole", **args)
    whole.train()
    first = hf.Job(tmp_path / "parts", {"eval_every": "1 step"}, **args)
    first.at[stop_at] = terminate
    stopped = first.train()
    second = hf.Job(tmp_path / "parts", {}, **args)
    status = second.train(resume_from_checkpoint=True)

    assert (stopped.step, stopped.stop_reason, first.recorder.exit_code) == (stop_at, "signal", 75)
    assert second.weights() == whole.weights()
    assert (status.run_id, status.restarts, status.samples) == (stopped.run_id, 1, 40)
    assert (status.step, status.epoch, status.counters.steps) == (6, 2, 6 - stop_at)
    assert warnings(status) == []


def test_a_checkpoint_from_before_trainmon_resumes(hf, tmp_path):
    args = {"num_train_epochs": 2, "save_strategy": "steps", "save_steps": 13}
    hf.Job(tmp_path, **args).train()
    job = hf.Job(tmp_path, {}, restore_callback_states_from_checkpoint=True, **args)
    job.look_after(14)
    status = job.train(resume_from_checkpoint=str(tmp_path / "checkpoint-13"))

    during = job.statuses[14]
    assert (during.epoch, during.total_steps, during.unsaved_steps) == (1, 20, 1)
    assert during.last_checkpoint.timestamp_seconds is None
    assert (status.step, status.counters.steps, warnings(status)) == (20, 7, [])
    saved = json.loads((tmp_path / "checkpoint-20/trainer_state.json").read_text())
    assert saved["stateful_callbacks"]["trainmon"]["run_id"] == status.run_id


def test_a_checkpoint_with_trainmons_state_resumes_without_trainmon(hf, tmp_path):
    hf.Job(tmp_path, {"total_steps": 4}).train()
    job = hf.Job(tmp_path, save_strategy="epoch")
    job.train(resume_from_checkpoint=True)
    assert job.checkpoints() == [4, 10]


def test_a_finished_run_that_is_run_again_takes_no_step(hf, tmp_path):
    hf.Job(tmp_path, {}, max_steps=4).train()
    job = hf.Job(tmp_path, {}, max_steps=4)
    status = job.train(resume_from_checkpoint=True)
    assert (status.step, status.stop_reason, job.saves) == (4, "completed", [])
    assert job.trainer.state.global_step == 4


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux shields loader workers")
def test_a_signal_that_also_reaches_the_loaders_workers(hf, tmp_path):
    job = hf.Job(tmp_path, {}, dataloader_num_workers=2, gradient_accumulation_steps=4)
    job.at[1] = terminate_with_workers
    assert (job.train().stop_reason, job.checkpoints()) == ("signal", [1])


def test_saves_and_stops_before_the_time_limit(hf, tmp_path, clock):
    job = hf.Job(
        tmp_path, {"clock": clock, "time_limit": "30s", "save_every": "5 steps"}, max_steps=99
    )
    status = job.train()
    assert (status.stop_reason, status.last_checkpoint.step) == ("time_limit", status.step)
    assert 20 <= clock() <= 30


def test_a_stop_in_mid_epoch_is_not_followed_by_the_epochs_actions(hf, tmp_path):
    job = hf.Job(tmp_path, {}, eval_strategy="epoch", save_strategy="epoch", num_train_epochs=2)
    job.at[13] = job.recorder.request_stop
    job.train()
    assert (job.evaluations, job.saves) == ([10], [10, 13])


def test_a_signal_cuts_an_evaluation_short(hf, tmp_path):
    job = hf.Job(tmp_path, {}, evaluation=500, eval_strategy="steps", eval_steps=4)
    job.at_evaluation_batch[2] = terminate
    status = job.train()

    assert job.evaluation_batches <= 3
    assert "eval_loss" not in status.scalars
    assert (job.evaluations, job.checkpoints(), status.stop_reason) == ([], [4], "signal")


def test_the_stops_checkpoint_survives_a_limit_of_one(hf, tmp_path):
    own = {"eval_strategy": "steps", "eval_steps": 2, "save_strategy": "steps", "save_steps": 2}
    job = hf.Job(tmp_path, {}, metrics=scores(9, 1), save_total_limit=1, **own, **BEST)
    job.at[5] = terminate
    job.train()
    assert job.checkpoints() == [2, 5]
    assert job.trainer.args.save_total_limit == 1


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


def test_a_nan_loss_shows(hf, tmp_path):
    job = hf.Job(tmp_path, {}, max_steps=3, logging_strategy="steps", logging_steps=1)
    job.at[1] = lambda: job.trainer.model.lm_head.weight.data.fill_(math.nan)
    status = job.train()
    assert job.trainer.state.log_history[-2]["loss"] == 0
    assert math.isnan(status.scalars["loss"])


def test_a_failed_save_is_tried_again_and_leaves_no_folder(hf, tmp_path, clock):
    job = hf.Job(tmp_path, {"clock": clock}, max_steps=14)
    job.block_save(2)
    job.at[2] = job.recorder.request_checkpoint
    status = job.train()
    assert job.saves == job.checkpoints() == [12, 14]
    assert status.counters.checkpoint_failures == 1


def test_an_overstated_length(hf, tmp_path, clock):
    data = hf.SizedStream(7, declares=20)
    job = hf.Job(
        tmp_path, {"clock": clock}, data=data, num_train_epochs=5, gradient_accumulation_steps=2
    )
    job.look_after(2)
    job.look_after(13)
    status = job.train()

    assert (job.statuses[2].total_steps, job.statuses[13].total_steps) == (50, 20)
    assert job.statuses[13].eta_seconds == pytest.approx(7)
    [warning] = warnings(status)
    assert "declares 20 batches but yielded 7" in warning
    assert (status.stop_reason, job.checkpoints()) == ("completed", [20])


def test_an_overstated_length_that_falls_short_of_max_steps(hf, tmp_path):
    job = hf.Job(tmp_path, {}, data=hf.SizedStream(3, declares=10), max_steps=20)
    status = job.train()
    assert (status.stop_reason, job.checkpoints()) == ("data_exhausted", [6])


def test_an_understated_length_warns(hf, tmp_path):
    status = hf.Job(tmp_path, {}, data=hf.SizedStream(7, declares=5), num_train_epochs=2).train()
    [warning] = warnings(status)
    assert "declares 5 batches but has more" in warning


@pytest.mark.parametrize("dispatch", [True, False])
def test_a_stream_that_runs_out(hf, tmp_path, dispatch):
    config = {"dispatch_batches": dispatch}
    data = hf.Stream(iter(hf.examples(10)))
    job = hf.Job(tmp_path, {}, data=data, max_steps=100, accelerator_config=config)
    status = job.train()

    [warning] = warnings(status)
    assert "the data ran out at step 10 of 100" in warning
    assert (status.stop_reason, job.checkpoints()) == ("data_exhausted", [10])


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


@pytest.mark.parametrize(
    "hook", ["on_train_begin", "on_evaluate", "on_epoch_begin", "on_step_end", "on_train_end"]
)
def test_an_exception_leaves_nothing_behind_and_a_second_call_works(hf, tmp_path, hook):
    job = hf.Job(tmp_path, {"serve": True}, max_steps=2, eval_on_start=True)
    handler, threads = signal.getsignal(signal.SIGTERM), set(threading.enumerate())
    setattr(job.script, hook, lambda *args, **kwargs: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        job.train()

    failed = job.recorder.status()
    assert (failed.phase, failed.stop_reason) == ("ended", "error")
    assert signal.getsignal(signal.SIGTERM) is handler
    assert not [t for t in set(threading.enumerate()) - threads if t.name.startswith("trainmon")]
    assert "training_step" not in vars(job.trainer)

    delattr(job.script, hook)
    status = job.train()
    assert (status.name, status.step, status.stop_reason) == (failed.name, 2, "completed")


def test_added_later_and_idle_outside_training(hf, tmp_path):
    job = hf.Job(tmp_path, max_steps=2)
    callback = pickle.loads(pickle.dumps(hf.TrainmonCallback(serve=False)))
    job.trainer.add_callback(callback)
    job.trainer.evaluate()
    job.train()
    job.trainer.evaluate()
    assert (callback.recorder.status().counters.evaluations, job.checkpoints()) == (0, [2])


def test_a_version_without_a_private_hook_is_named(hf, tmp_path, monkeypatch):
    monkeypatch.delattr(hf.Trainer, "_save_checkpoint")
    job = hf.Job(tmp_path, {})
    with pytest.raises(
        RuntimeError, match=r"needs Trainer._save_checkpoint, which transformers \d"
    ):
        job.train()
    assert job.recorder.status().phase == "ended"
