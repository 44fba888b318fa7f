"""What every framework's callback promises. `framework` is its support module."""

import gc
import itertools
import json
import os
import shutil
import signal
import sys
import threading
import weakref
from functools import partial

import numpy as np
import pytest
import torch

import trainmon
from tests.integrations.support import (
    is_killed,
    kill,
    kill_at_change,
    terminate,
    terminate_with_workers,
    warnings,
)
from tests.support import ROOT, FakeClock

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


def test_opening_a_stream_for_another_epoch_is_a_wait_for_data(framework, tmp_path, clock):
    class Slow(torch.utils.data.IterableDataset):
        def __len__(self):
            return len(framework.rows(10))

        def __iter__(self):
            clock.advance(3 * (clock() > began + 5))  # Lightning opens the first in its set-up
            return iter(framework.rows(10))

    began = clock()
    status = framework.job(tmp_path, {"clock": clock}, data=Slow(), epochs=2).train()
    assert (status.phase_seconds["data"], status.phase_seconds["compute"]) == (3, 20)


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


def signal_in_a_step(job, step):
    job.at[step] = terminate


def request_in_a_step(job, step):
    job.at[step] = job.recorder.request_stop


def signal_in_an_evaluation(job, number):
    job.at_evaluation_batch[3 * number - 1] = terminate


@pytest.mark.parametrize("stop", [signal_in_a_step, request_in_a_step, signal_in_an_evaluation])
@cases(
    ["settings", "args"],
    *(
        (framework, settings, {"own_evaluations": "epoch", **args})
        for framework in ("hf", "pl")
        for settings, args in [
            ({}, {"epochs": 2}),
            ({}, {"max_steps": 5}),
            ({}, {"max_steps": 6, "own_saves": "epoch"}),
            ({"eval_every": "2 steps"}, {"epochs": 2, "own_saves": 1}),
        ]
    ),
    ("hf", {}, {"epochs": 2, "own_evaluations": 3}),
    ("hf", {"eval_every": "1 epoch"}, {"max_steps": 5, "own_evaluations": 2, "own_saves": 2}),
    ("pl", {}, {"epochs": 2, "val_check_interval": 2}),
    ("pl", {"eval_every": "1 epoch"}, {"max_steps": 5, "check_val_every_n_epoch": 2}),
)
def test_a_stop_anywhere_and_a_resume_change_nothing(framework, tmp_path, settings, args, stop):
    def job(folder, settings=settings):
        return framework.resumable_job(tmp_path / folder, settings, **args)

    bare = job("bare", None)
    bare.train()
    whole = job("whole")
    end = whole.train()
    assert whole.weights() == bare.weights()
    assert set(whole.evaluations) >= set(bare.evaluations)

    moments = len(whole.evaluations) if stop is signal_in_an_evaluation else end.step
    for moment in range(1, moments + 1):
        first = job(str(moment))
        stop(first, moment)
        stopped = first.train()
        second = job(str(moment))
        status = second.carry_on()

        for record in ("trained", "evaluations", "scores", "epoch_ends"):
            assert getattr(first, record) + getattr(second, record) == getattr(whole, record), (
                moment
            )
        assert second.weights() == whole.weights(), moment
        assert (stopped.stop_reason == "completed") == (not second.trained + second.evaluations)
        assert (status.run_id, status.restarts) == (stopped.run_id, 1)
        assert (status.step, status.epoch, status.samples) == (end.step, end.epoch, end.samples)
        assert (status.stop_reason, warnings(stopped), warnings(status)) == ("completed", [], [])


@pytest.mark.parametrize("name", ["state", "checkpoints"])
def test_the_plain_loops_way_to_resume_is_refused(framework, name):
    with pytest.raises(TypeError, match=rf"takes no '{name}'.*=monitor\.latest\(trainer\)"):
        framework.TrainmonCallback(**{name: "out"})


def run_until(framework, folder, step, every=2, **args):
    """A job that starts afresh, of a run that has steps left."""
    job = framework.job(folder, {"save_every": f"{every} steps"}, max_steps=99, **args)
    job.at[step] = terminate
    job.train()
    return job


def shuffle_file_times(folder):
    """The newest gets the oldest time."""
    for age, path in enumerate(sorted(folder.rglob("*"), key=os.path.getmtime)):
        os.utime(path, (1e9 - 10 * age,) * 2)


def test_five_requeued_jobs_begin_with_no_folder_and_leave_three_checkpoints(
    framework, tmp_path, caplog
):
    trained = []
    for stop in (3, 6, 9, 12, 15):
        job = framework.job(tmp_path / "out", {"save_every": "1 step"}, max_steps=99, keep=3)
        if not trained:
            shutil.rmtree(tmp_path / "out", ignore_errors=True)  # the Trainer has made it
        job.at[stop] = terminate
        job.carry_on()
        trained += job.trained
    assert (trained, job.checkpoints()) == ([*range(1, 16)], [13, 14, 15])
    assert not [r for r in caplog.records if r.name == "trainmon" and r.levelname == "WARNING"]


@cases(
    ["saver"],
    *((framework, saver) for framework in ("hf", "pl") for saver in ("trainmon", "own", "again")),
    ("pl", "background"),
    ("pl", "own, background"),
)
def test_a_kill_at_any_moment_of_a_save_loses_only_that_save(framework, tmp_path, saver):
    """Step 4's save is hit. Only one checkpoint is kept, so no older one can cover up a loss."""

    def job(folder):
        args = {"own_saves": 2} if "own" in saver else {}
        if "background" in saver:
            args["plugins"] = [framework.AsyncCheckpointIO()]
        if saver == "again":  # the signal cuts this evaluation, so the next job saves step 4 anew
            args |= {"evaluation": 2, "own_evaluations": 4}
        settings = {} if "own" in saver else {"save_every": "2 steps"}
        return framework.job(folder, settings, max_steps=4, keep=1, **args)

    def be_killed():
        victim = job(folder)
        if saver == "again":
            victim.at_evaluation_batch[1] = partial(kill_at_change, folder, moment)
        else:
            victim.at[4] = partial(kill_at_change, folder, moment)
        victim.carry_on()

    first, redone = job(tmp_path / "first"), set()
    if saver == "again":
        first.at_evaluation_batch[1] = terminate
    else:
        first.at[2] = terminate
    run_id = first.train().run_id

    for moment in itertools.count(1):
        folder = shutil.copytree(tmp_path / "first", tmp_path / f"killed-{moment}")
        if not is_killed(be_killed):
            break
        last = job(folder)
        assert last.carry_on().run_id == run_id, moment
        assert not [*folder.rglob("*partial*"), *folder.rglob("*replaced*")], moment
        redone.add(len(last.trained))
    assert redone == ({0} if saver == "again" else {0, 2})


def test_a_copy_with_other_file_times_resumes_and_rotates_alike(framework, tmp_path):
    run_until(framework, tmp_path / "first", 12, keep=3)
    shuffle_file_times(shutil.copytree(tmp_path / "first", tmp_path / "copy"))
    job = framework.job(tmp_path / "copy", {}, max_steps=13, keep=3)
    assert job.latest() == str(job.checkpoint(12))
    job.carry_on()
    assert (job.trained, job.checkpoints()) == ([13], [10, 12, 13])
    assert framework.job(tmp_path / "first", {}).checkpoints() == [8, 10, 12]


@pytest.mark.parametrize("claim", ["kept", "lost", "damaged"])
def test_a_new_run_in_a_reused_folder_resumes_from_its_own(framework, tmp_path, claim):
    run_until(framework, tmp_path, 12, every=5, keep=2)
    new = run_until(framework, tmp_path, 3, keep=2)
    if claim == "lost":
        (new.folder / "_trainmon.json").unlink()
    elif claim == "damaged":
        (new.folder / "_trainmon.json").write_text("{")
    shuffle_file_times(tmp_path)
    job = framework.job(tmp_path, {}, max_steps=4, keep=2)
    assert job.carry_on().run_id == new.recorder.status().run_id
    assert (job.trained, job.checkpoints()[:2]) == ([4], [3, 4])


def test_a_new_run_that_is_killed_before_its_first_save_starts_afresh(framework, tmp_path, caplog):
    old = run_until(framework, tmp_path, 6)
    new = framework.job(tmp_path, {})
    new.at[1] = kill
    assert is_killed(new.train)

    job = framework.job(tmp_path, {}, max_steps=7)
    assert job.latest() is None
    assert f"{old.checkpoint(6)} is another run's" in caplog.text
    job.resume_from(6)
    job.train()
    assert job.latest() == str(job.checkpoint(7))


def test_after_a_rollback_the_later_checkpoints_are_not_the_newest(framework, tmp_path):
    run_until(framework, tmp_path, 6)
    job = framework.job(tmp_path, {}, max_steps=99)
    job.resume_from(2)
    job.at[3] = kill
    assert is_killed(job.train)
    assert job.latest() == str(job.checkpoint(2))

    job.at[3] = terminate
    job.train()
    assert job.latest() == str(job.checkpoint(3))


def test_a_damaged_checkpoint_is_passed_over_loudly(framework, tmp_path, caplog):
    job = run_until(framework, tmp_path, 6)
    job.damage(6)
    assert job.latest() == str(job.checkpoint(4))
    assert f"{job.checkpoint(6)}, which is incomplete" in caplog.text


def test_a_folder_from_before_trainmon_gives_its_highest_step(framework, tmp_path):
    framework.job(tmp_path, None, max_steps=9, own_saves=9).train()
    framework.job(tmp_path, None, max_steps=12, own_saves=12).train()
    shuffle_file_times(tmp_path)
    killed = framework.job(tmp_path, {}, max_steps=13)
    killed.at[13] = kill
    assert is_killed(killed.carry_on)
    job = framework.job(tmp_path, {}, max_steps=13)
    job.carry_on()
    assert job.trained == [13]


@cases(["name"], ("hf", "transformers"), ("pl", "lightning"))
def test_a_folder_from_the_first_release_is_read(framework, tmp_path, name):
    folder = shutil.copytree(ROOT / "tests/compat/stored/0.1.0" / name, tmp_path / name)
    job = framework.job(folder, {})
    (shutil.copytree if name == "transformers" else shutil.copy)(*map(job.checkpoint, (7, 9)))
    job.damage(9)
    assert job.latest() == str(job.checkpoint(7))


def test_a_folder_from_a_newer_trainmon_is_not_guessed_at(framework, tmp_path):
    job = run_until(framework, tmp_path, 1)
    (job.folder / "_trainmon.json").write_text(json.dumps({"format": 2}))
    with pytest.raises(RuntimeError, match="newer trainmon"):
        job.latest()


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


@pytest.mark.parametrize(("batches", "evaluations"), [(4, [4, 8]), (50, [])])
def test_jobs_with_a_time_limit_get_through_their_evaluations(
    framework, tmp_path, batches, evaluations
):
    """An evaluation that outlasts a whole job is given up, or the run would never end."""
    done, resuming = [], {}
    for _ in range(6):
        settings = {"clock": FakeClock(), "time_limit": "70s"}
        job = framework.job(
            tmp_path, settings, evaluation=batches, own_evaluations=4, own_saves=99, max_steps=8
        )
        status, resuming = job.train(**resuming), framework.FROM_THE_LATEST
        done += job.evaluations
    assert (status.step, status.stop_reason, done) == (8, "completed", evaluations)


def test_a_signal_cuts_an_evaluation_short(framework, tmp_path):
    job = framework.job(tmp_path, {}, evaluation=500, own_evaluations=4)
    job.at_evaluation_batch[2] = terminate
    status = job.train()

    assert job.evaluation_batches <= 3
    assert framework.SCORE not in status.scalars
    assert (job.evaluations, job.checkpoints(), status.stop_reason) == ([], [4], "signal")


@pytest.mark.parametrize("cause", ["request", "timer", "steps"])
def test_an_added_evaluation_changes_no_result(framework, tmp_path, clock, cause):
    def train(settings):
        job = framework.job(tmp_path, settings, evaluation=2, own_evaluations="epoch", epochs=2)
        job.at[2] = [*job.model.modules()][-1].eval
        job.at[6] = lambda: job.modes.extend(part.training for part in job.model.modules())
        if settings and cause == "request":
            job.at[5] = job.recorder.request_evaluation
        job.train()
        return job

    every = {"request": None, "timer": "5s", "steps": "5 steps"}[cause]
    bare, job = train(None), train({"clock": clock, "eval_every": every})
    assert job.evaluations[:2] == [5, 10]
    assert (job.weights(), job.draws, job.modes) == (bare.weights(), bare.draws, bare.modes)


def test_a_requested_evaluation_that_raises_fails_alone(framework, tmp_path, remote):
    args = {"evaluation": 3, "own_evaluations": "epoch", "epochs": 2}
    bare = framework.job(tmp_path / "bare", None, **args)
    bare.train()
    job = framework.job(tmp_path, {"serve": True}, **args)
    api = remote(job)
    job.at[2], job.at[3] = api.post("/evaluate"), api.collect
    job.at_evaluation_batch[2] = lambda: 1 / 0
    job.look_after(3)
    status = job.train()

    assert api.outcomes[0]["state"] == "failed"
    assert "ZeroDivisionError" in api.outcomes[0]["error"]
    assert framework.SCORE not in job.statuses[3].scalars
    assert (job.weights(), job.scores, job.draws) == (bare.weights(), bare.scores, bare.draws)
    assert (status.stop_reason, len(warnings(status))) == ("completed", 1)


@pytest.mark.parametrize("every", [4, "epoch"])
def test_the_score_of_the_frameworks_own_evaluation_is_published(
    framework, tmp_path, caplog, every
):
    caplog.set_level("INFO", "trainmon")
    job = framework.job(tmp_path, {}, evaluation=2, own_evaluations=every, epochs=2)
    job.look_after(10)
    job.train()

    score, status = job.scores[1 if every == 4 else 0], job.statuses[10]
    assert status.scalars[framework.SCORE] == pytest.approx(score)
    assert f"{framework.SCORE} {score:.4g}" in caplog.text


@pytest.mark.parametrize(("every", "steps"), [(4, [4, 8, 12, 16, 20]), ("epoch", [10, 20])])
def test_the_history_has_each_loss_and_a_score_at_its_step_alone(framework, tmp_path, every, steps):
    args = {"evaluation": 2, "own_evaluations": every, "epochs": 2}
    first = framework.job(tmp_path, {}, **args)
    first.at[13] = terminate
    first.train()
    second = framework.job(tmp_path, {}, **args)
    history = trainmon.history(second.train(**framework.FROM_THE_LATEST).run_id)

    assert history["step"].tolist() == list(range(1, 21))
    assert np.isfinite(history["loss"]).all()
    scored = np.isfinite(history[framework.SCORE])
    assert history["step"][scored].tolist() == steps
    assert history[framework.SCORE][scored][[0, -1]] == pytest.approx(
        [first.scores[0], second.scores[-1]]
    )


def test_a_finished_trial_keeps_its_model_no_longer_than_the_framework_does(framework, tmp_path):
    def trial(settings):
        job = framework.job(tmp_path, settings, evaluation=1, own_evaluations=4)
        job.train()
        return weakref.ref(job.model), job.callback, vars(job).clear()

    gc.disable()
    try:
        bare, *_ = trial(None)
        model, callback, _ = trial({"serve": True, "eval_every": "3 steps"})
        assert model() is None or bare() is not None
    finally:
        gc.enable()
    gc.collect()
    assert (model(), callback.recorder.status().step) == (None, 10)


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
    with pytest.raises(RuntimeError, match=f"{message}.*Upgrade trainmon"):
        job.train()
    assert job.recorder.status().phase == "ended"


@cases(
    ["package", "found", "needed"],
    ("hf", "transformers", "4.56.2", "4.57"),
    ("hf", "transformers", "4.9.0.dev0", "4.57"),
    ("pl", "lightning", "2.4.0", "2.5"),
)
def test_a_version_that_is_too_old_is_told_which_it_needs(
    framework, monkeypatch, package, found, needed
):
    framework.pose_as(monkeypatch, found)
    with pytest.raises(RuntimeError) as raised:
        framework.TrainmonCallback()
    assert f"needs {package} {needed} or newer, but found {found}" in str(raised.value)
    assert "Upgrade trainmon" not in str(raised.value)
    assert f'"{package}>={needed}' in (ROOT / "pyproject.toml").read_text()
