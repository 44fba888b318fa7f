"""What every framework's callback promises. `framework` is its support module."""

import signal
import sys
import threading

import pytest

from tests.integrations.support import terminate, terminate_with_workers, warnings

pytestmark = [
    pytest.mark.slow,
    pytest.mark.xdist_group("frameworks"),
    pytest.mark.filterwarnings("ignore:::.*lightning.*"),  # its advice on workers and resuming
]


@pytest.fixture(params=["hf", "pl"])
def framework(request):
    return request.getfixturevalue(request.param)


def cases(names, *rows):
    """Parameters that differ by framework. Each row begins with the framework."""
    return pytest.mark.parametrize(("framework", *names), rows, indirect=["framework"], ids=str)


def test_picks_up_the_plan(framework, tmp_path):
    job = framework.job(tmp_path, {}, epochs=2, accumulation=4)
    job.look_after(1)
    job.look_after(4)
    status = job.train()

    assert job.statuses[1].total_steps == 6  # the two batches left over make a step
    assert (job.statuses[4].step, job.statuses[4].epoch) == (4, 1)
    assert (status.step, status.stop_reason, status.samples) == (6, "completed", 40)
    assert (job.checkpoints(), warnings(status)) == ([6], [])


def test_the_wait_for_data_is_a_phase(framework, tmp_path, clock):
    class Slow(list):
        def __getitem__(self, index):
            clock.advance(0.25)
            return super().__getitem__(index)

    status = framework.job(tmp_path, {"clock": clock}, data=Slow(framework.rows(10))).train()
    assert (status.phase_seconds["data"], status.phase_seconds["compute"]) == (5, 10)


def test_timers_add_to_the_frameworks_own_saves(framework, tmp_path, clock):
    job = framework.job(tmp_path, {"clock": clock, "save_every": "3s"}, own_saves=5, max_steps=14)
    status = job.train()

    assert job.saves == [3, 5, 8, 10, 13, 14]
    assert sum(status.counters.checkpoints.values()) == 6
    assert (status.phase_seconds["save"], status.seconds_per_step) == (30, 1)
    assert status.last_checkpoint.path == str(job.checkpoint(14))


@pytest.mark.parametrize(
    ("args", "seconds", "evaluations"),
    [
        ({"epochs": 5, "own_saves": "epoch", "own_evaluations": "epoch"}, 35 + 4 * 30 + 4 * 5, 5),
        ({"max_steps": 48, "own_saves": 10, "own_evaluations": 12}, 33 + 3 * 30 + 4 * 5, 4),
    ],
    ids=["by epoch", "by step"],
)
def test_the_eta_holds_the_frameworks_own_saves_and_evaluations(
    framework, tmp_path, clock, args, seconds, evaluations
):
    job = framework.job(tmp_path, {"clock": clock}, evaluation=3, **args)
    job.look_after(15)
    status = job.train()

    assert job.statuses[15].eta_seconds == pytest.approx(seconds)
    assert (status.counters.evaluations, status.last_evaluation_seconds) == (evaluations, 30)
    assert framework.SCORE in status.scalars


def test_every_route(framework, tmp_path, remote):
    args = {"evaluation": 1, "own_evaluations": "epoch", "accumulation": 2, "epochs": 9}
    job = framework.job(tmp_path, {"serve": True}, **args)
    api, seen = remote(job), {}
    job.at[1] = api.post("/checkpoint")
    job.at[2] = api.post("/evaluate")
    job.at[3] = lambda: api.send("PATCH", "/schedule", json={"save_every": "4 steps"})
    job.at[4] = api.collect
    job.at[5] = lambda: seen.update(metrics=api.send("GET", "/metrics").text)
    job.at[7] = api.post("/stop")
    status = job.train()

    assert [(o["state"], o["step"]) for o in api.outcomes] == [("done", 1), ("done", 2)]
    assert api.outcomes[0]["path"] == str(job.checkpoint(1))
    assert f'name="{framework.SCORE}"' in seen["metrics"]
    assert (job.saves, job.evaluations) == ([1, 4, 7], [2, 5])
    assert (status.stop_reason, job.global_step) == ("requested", 7)


@cases(["error"], ("hf", "no eval_dataset"), ("pl", "nothing to evaluate"))
def test_an_evaluation_with_no_data_fails_and_training_goes_on(framework, tmp_path, remote, error):
    job = framework.job(tmp_path, {"serve": True, "save_every": "2 steps"}, max_steps=4)
    job.remove_evaluation()
    api = remote(job)
    job.at[2], job.at[3] = api.post("/evaluate"), api.collect
    status = job.train()

    assert api.outcomes[0]["state"] == "failed"
    assert error in api.outcomes[0]["error"]
    assert (status.step, status.stop_reason, job.checkpoints()) == (4, "completed", [2, 4])


@pytest.mark.parametrize("stop_at", [2, 3, 4])
@pytest.mark.parametrize("plan", [{"epochs": 2}, {"max_steps": 6}], ids=str)
def test_a_stopped_run_resumes_to_the_same_weights(framework, tmp_path, stop_at, plan):
    def job(folder, settings):
        return framework.resumable_job(folder, settings, accumulation=4, evaluation=1, **plan)

    whole = job(tmp_path / "whole", None)
    whole.train()
    first = job(tmp_path, {"eval_every": "1 step"})
    first.at[stop_at] = terminate
    stopped = first.train()
    second = job(tmp_path, {})
    status = second.train(**framework.FROM_THE_LATEST)

    assert (stopped.step, stopped.stop_reason, first.recorder.exit_code) == (stop_at, "signal", 75)
    assert second.weights() == whole.weights()
    assert (status.run_id, status.restarts, status.samples) == (stopped.run_id, 1, 40)
    assert (status.step, status.total_steps, status.counters.steps) == (6, 6, 6 - stop_at)
    assert (status.epoch, warnings(status)) == (2, [])


def test_a_checkpoint_from_before_trainmon_resumes(framework, tmp_path):
    framework.job(tmp_path, None, epochs=2, own_saves=13).train()
    job = framework.job(tmp_path, {}, epochs=2)
    job.resume_from_own(13)
    job.look_after(14)
    status = job.train()

    during = job.statuses[14]
    assert (during.epoch, during.total_steps, during.unsaved_steps) == (1, 20, 1)
    assert during.last_checkpoint.timestamp_seconds is None
    assert (status.step, status.counters.steps, warnings(status)) == (20, 7, [])
    assert job.stored_state(20)["run_id"] == status.run_id


@pytest.mark.parametrize(("plan", "steps"), [({"epochs": 1}, 10), ({"max_steps": 4}, 4)], ids=str)
def test_a_finished_run_that_is_run_again_takes_no_step(framework, tmp_path, plan, steps):
    framework.job(tmp_path, {}, **plan).train()
    job = framework.job(tmp_path, {}, **plan)
    job.resume_from(steps)
    status = job.train()
    assert (status.step, status.stop_reason, job.global_step) == (steps, "completed", steps)
    assert (job.saves, job.trained) == ([], [])


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux shields loader workers")
def test_a_signal_that_also_reaches_the_loaders_workers(framework, tmp_path):
    job = framework.job(tmp_path, {}, workers=2, accumulation=4)
    job.at[1] = terminate_with_workers
    assert (job.train().stop_reason, job.checkpoints()) == ("signal", [1])


def test_saves_and_stops_before_the_time_limit(framework, tmp_path, clock):
    settings = {"clock": clock, "time_limit": "30s", "save_every": "5 steps"}
    status = framework.job(tmp_path, settings, max_steps=99).train()
    assert (status.stop_reason, status.last_checkpoint.step) == ("time_limit", status.step)
    assert 20 <= clock() <= 30


def test_a_signal_cuts_an_evaluation_short(framework, tmp_path):
    job = framework.job(tmp_path, {}, evaluation=500, own_evaluations=4)
    job.at_evaluation_batch[2] = terminate
    status = job.train()

    assert job.evaluation_batches <= 3
    assert framework.SCORE not in status.scalars
    assert (job.evaluations, job.checkpoints(), status.stop_reason) == ([], [4], "signal")


# Lightning calls its hook before a save, and the Trainer after one.
@cases(["saves"], ("hf", [11, 14]), ("pl", [1, 11, 14]))
def test_a_failed_save_is_tried_again_and_leaves_no_checkpoint(framework, tmp_path, clock, saves):
    job = framework.job(tmp_path, {"clock": clock}, max_steps=14)
    job.recorder.request_checkpoint()
    job.block_save(1)
    status = job.train()
    assert (job.saves, job.checkpoints()) == (saves, [11, 14])
    assert status.counters.checkpoint_failures == 1


@cases(["batches", "accumulation"], ("hf", 4, 1), ("hf", 7, 2), ("pl", 4, 1))
def test_an_overstated_length(framework, tmp_path, clock, batches, accumulation):
    data = framework.SizedStream(batches, declares=20)
    job = framework.job(tmp_path, {"clock": clock}, data=data, epochs=5, accumulation=accumulation)
    job.look_after(2)
    job.look_after(13)
    status = job.train()

    steps = job.global_step
    assert steps in (20, 5 * (batches // accumulation))  # older Trainers take no leftover step
    assert job.statuses[2].total_steps == 100 / accumulation
    assert job.statuses[13].total_steps == steps
    assert job.statuses[13].eta_seconds == pytest.approx(steps - 13)
    [warning] = warnings(status)
    assert f"declares 20 batches but yielded {batches}" in warning
    assert (status.stop_reason, job.checkpoints()) == ("completed", [steps])


@cases(
    ["args"],
    ("hf", {"accelerator_config": {"dispatch_batches": True}}),
    ("hf", {"accelerator_config": {"dispatch_batches": False}}),
    ("pl", {}),
)
def test_a_stream_that_runs_out(framework, tmp_path, args):
    data = framework.Stream(iter(framework.rows(10)))
    job = framework.job(tmp_path, {}, data=data, max_steps=100, **args)
    status = job.train()

    [warning] = warnings(status)
    assert "the data ran out at step 10 of 100" in warning
    assert (status.stop_reason, job.checkpoints()) == ("data_exhausted", [10])


HF_HOOKS = ("on_train_begin", "on_evaluate", "on_epoch_begin", "on_step_end", "on_train_end")
PL_HOOKS = ("setup", "on_train_start", "on_validation_end", "on_fit_end")


@cases(
    ["hook", "args"],
    *(("hf", hook, {"max_steps": 2, "eval_on_start": True}) for hook in HF_HOOKS),
    *(("pl", hook, {}) for hook in PL_HOOKS),
)
def test_an_exception_leaves_nothing_behind_and_a_second_call_works(
    framework, tmp_path, hook, args
):
    job = framework.job(tmp_path, {"serve": True}, evaluation=1, **args)
    handler, threads = signal.getsignal(signal.SIGTERM), set(threading.enumerate())
    setattr(job.hooks, hook, lambda *args, **kwargs: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        job.train()

    failed = job.recorder.status()
    assert (failed.phase, failed.stop_reason) == ("ended", "error")
    assert signal.getsignal(signal.SIGTERM) is handler
    assert not [t for t in set(threading.enumerate()) - threads if t.name.startswith("trainmon")]
    assert {"training_step", "save_checkpoint"}.isdisjoint(vars(job.trainer))

    delattr(job.hooks, hook)
    job.prepare_second_call()
    status = job.train()
    assert (status.name, status.stop_reason) == (failed.name, "completed")
    assert status.step == job.global_step == args.get("max_steps", status.step) > 0
    assert signal.getsignal(signal.SIGTERM) is handler


@cases(
    ["method", "message"],
    (
        "hf",
        "transformers.trainer.Trainer._save_checkpoint",
        r"needs Trainer._save_checkpoint, which transformers \d",
    ),
    (
        "pl",
        "lightning.pytorch.loops._TrainingEpochLoop._should_check_val_fx",
        r"\._should_check_val_fx, which Lightning \d",
    ),
)
def test_a_version_without_a_private_hook_is_named(
    framework, tmp_path, monkeypatch, method, message
):
    job = framework.job(tmp_path, {})
    monkeypatch.delattr(method)
    with pytest.raises(RuntimeError, match=message):
        job.train()
    assert job.recorder.status().phase == "ended"
