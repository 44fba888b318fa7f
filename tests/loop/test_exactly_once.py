"""Edges at which work could be repeated, skipped or lost. test_any_script.py tries many more."""

import copy
import signal

import pytest
import torch
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

from tests.loop.scripted import Job, Script


def steps_of(evaluations):
    return [step for step, _ in evaluations]


def test_a_stop_at_the_leftover_step_does_not_train_the_epoch_twice():
    job = Job(Script(batches=3, accumulation=2, loader="stateful"), {3: "stop"}).run()
    assert [process.model.step for process in job.processes] == [2, 4]


def test_the_loops_own_evaluation_follows_the_leftover_step():
    script = Script(5, 2, total_epochs=3, eval_every=("1 epoch",), evaluates_by="due")
    assert steps_of(Job(script).run().evaluations) == [3, 6, 9]


@pytest.mark.parametrize("upset", ["stop", "signal", "deadline"])
@pytest.mark.parametrize("by", ["callback", "due"])
@pytest.mark.parametrize("loader", ["list", "stream", "stateful"])
def test_a_stop_on_an_epochs_last_step_costs_no_evaluation(upset, by, loader):
    script = Script(loader=loader, eval_every=("1 epoch",), saves_by=by, evaluates_by=by)
    job = Job(script, {3: upset}).run()
    assert [process.model.step for process in job.processes] == [3, 6]
    assert steps_of(job.evaluations) == [3, 6]


@pytest.mark.parametrize("moment", [4, 5], ids=["in the epoch's body", "in the evaluation"])
def test_a_loop_that_can_save_only_at_the_next_step_first_evaluates_the_epoch(moment):
    job = Job(Script(eval_every=("1 epoch",), saves_by="due"), {moment: "signal"}).run()
    assert [process.model.step for process in job.processes] == [4, 6]
    assert steps_of(job.evaluations) == [3, 6]


def test_a_signal_in_the_last_evaluation_asks_for_another_run():
    job = Job(Script(total_steps=2, eval_every=("2 steps",)), {3: "signal"}).run()
    assert [process.rec.exit_code for process in job.processes] == [75, 0]
    assert steps_of(job.evaluations) == [2]


def test_an_evaluation_that_outlasts_a_whole_job_is_given_up(recorder, clock, warnings):
    def evaluate(step):
        for _ in rec.batches(range(100)):
            clock.advance(60)

    states, endings = [], []
    for _ in range(3):
        rec = recorder(
            total_epochs=1,
            time_limit="1h",
            eval_every=["2 steps", "1 epoch"],
            evaluate=evaluate,
            save=lambda step: states.append(rec.state_dict()),  # noqa: B023
        )
        if states:
            rec.load_state_dict(states[-1])
        with rec:
            for _ in rec.epochs():
                for _ in rec.batches(range(2)):
                    rec.step()
        endings.append(rec.status().stop_reason)
    assert endings[-1] == "completed"
    assert warnings() == ["giving up an evaluation that outlasts a whole job"]


def test_the_last_checkpoint_holds_the_work_after_the_last_pass(recorder):
    updates, saved = 0, []
    with recorder(
        total_epochs=2,
        save=lambda step: saved.append((step, updates)),
        save_every=["1 epoch", "5 steps"],
    ) as rec:
        for _ in rec.epochs():
            for _ in rec.batches(range(10)):
                rec.step()
            updates += 1
    assert saved == [(5, 0), (10, 1), (15, 1), (20, 2)]


def samples_across_a_stop(recorder, first_loader, second_loader, stop_at):
    seen, state = [], None
    for loader in (first_loader, second_loader):
        with recorder(total_epochs=1) as rec:
            if state:
                rec.load_state_dict(state)
            for batch in rec.batches(loader):
                seen += batch.tolist()
                if len(seen) == stop_at:
                    rec.request_stop()
                rec.step()
        state = rec.state_dict()
    return seen


@pytest.mark.parametrize("batch_size", [4, 16, 32])
def test_a_new_batch_size_carries_on_at_the_same_sample(recorder, warnings, batch_size):
    loaders = DataLoader(range(400), 8), DataLoader(range(400), batch_size)
    assert samples_across_a_stop(recorder, *loaders, 160) == list(range(400))
    assert warnings() == []


def test_a_new_batch_size_that_does_not_divide_repeats_samples_and_says_so(recorder, warnings):
    loaders = DataLoader(range(400), 8), DataLoader(range(400), 48)
    assert samples_across_a_stop(recorder, *loaders, 160) == [*range(160), *range(144, 400)]
    [warning] = warnings()
    assert "may repeat or skip some samples" in warning


def test_a_stateful_loader_that_was_not_restored_is_named(recorder, warnings):
    loaders = StatefulDataLoader(range(10), 2), StatefulDataLoader(range(10), 2)
    assert samples_across_a_stop(recorder, *loaders, 4) == list(range(10))
    [warning] = warnings()
    assert warning.startswith("the loader's state was not restored")


@pytest.mark.parametrize(("batch_seconds", "is_cut"), [(0.5, False), (5, True)])
def test_a_signal_in_the_loops_own_evaluation_shows_it_no_partial_pass(
    recorder, clock, batch_seconds, is_cut
):
    """A short one is left to finish, so that the epoch's body need not be done again."""
    state, checkpoints = {"losses": [], "generator": torch.manual_seed(0).get_state()}, []

    def run(state, rec_state=None):
        def save(step):
            checkpoints.append((copy.deepcopy(state), rec.state_dict(), torch.get_rng_state()))

        with recorder(total_epochs=2, save=save, grace_period="30s") as rec:
            if rec_state:
                rec.load_state_dict(rec_state)
            for _ in rec.epochs():
                for _ in rec.batches(range(2)):
                    rec.step()
                if rec.due.stop:
                    break
                loss = 0
                with rec.evaluating():
                    for batch in rec.batches(range(10)):
                        loss += batch + int(torch.rand(1))
                        clock.advance(batch_seconds)
                        if batch == 2 and not rec_state:
                            signal.raise_signal(signal.SIGTERM)
                state["losses"].append(loss)
        return rec.exit_code

    assert run(state) == 75
    [(saved, rec_state, generator)] = checkpoints
    assert saved["losses"] == ([] if is_cut else [45])
    assert generator.equal(state["generator"]) == is_cut
    assert run(saved, rec_state) == 0
    assert saved["losses"] == [45, 45]


def test_a_loop_may_answer_the_save_before_the_evaluation(recorder):
    evaluated, state = [], None
    for _ in range(2):
        with recorder(total_steps=4, eval_every="2 steps") as rec:
            if state:
                rec.load_state_dict(state)
            for _ in rec.batches(range(4)):
                if rec.status().step == 1:
                    rec.request_stop()
                due = rec.step()
                if due.save:
                    with rec.saving():
                        state = rec.state_dict()
                if due.evaluate:
                    with rec.evaluating():
                        evaluated.append(rec.status().step)
    assert evaluated == [2, 4]
