"""Loops that are written otherwise than the manual's, across a stop and a resume."""

import copy
import signal
import sys

import pytest
from torch.utils.data import DataLoader


@pytest.fixture
def jobs(recorder):
    """Runs `script(rec, work, save)` until it is complete. Returns the last checkpoint's work."""

    def run(script, *, saves_by="callback", **settings):
        work, state = [], None
        for _ in range(9):

            def save(step=None):
                nonlocal saved, state
                saved, state = copy.copy(work), rec.state_dict()  # noqa: B023

            rec = recorder(save=save if saves_by == "callback" else None, **settings)
            if state:
                rec.load_state_dict(state)
            saved = copy.copy(work)
            with rec:
                script(rec, work, save)
            work = saved
            if rec.status().stop_reason == "completed":
                return work
        raise AssertionError("the jobs make no progress")

    return run


def answer_save(rec, save):
    if rec.due.save:
        with rec.saving():
            save()


def answer_evaluation(rec, evaluated):
    if rec.due.evaluate:
        with rec.evaluating():
            evaluated.append(rec.status().step)


class Buckets:
    """A batch sampler whose length is too low a guess."""

    def __len__(self):
        return 2

    def __iter__(self):
        return ([index] for index in range(4))


@pytest.mark.parametrize("stop_at", range(1, 8))
def test_a_loader_that_yields_more_than_its_length(jobs, stop_at):
    def script(rec, work, save):
        for _ in rec.epochs():
            for batch in rec.batches(DataLoader(range(4), batch_sampler=Buckets())):
                work.append(int(batch))
                if len(work) == stop_at:
                    rec.request_stop()
                rec.step()
                answer_evaluation(rec, evaluated)
            answer_evaluation(rec, evaluated)

    evaluated = []
    assert jobs(script, total_epochs=2, eval_every="1 epoch") == [0, 1, 2, 3] * 2
    assert evaluated == [4, 8]


@pytest.mark.parametrize("saves_by", ["callback", "due"])
def test_an_evaluation_that_is_looked_for_only_behind_the_break(jobs, saves_by):
    def script(rec, work, save):
        for _ in rec.epochs():
            for _ in rec.batches(range(3)):
                if rec.status().step == 2:
                    rec.request_stop()
                rec.step()
                answer_save(rec, save)
            if rec.due.stop:
                break
            answer_evaluation(rec, evaluated)

    evaluated = []
    jobs(script, saves_by=saves_by, total_epochs=2, eval_every="1 epoch")
    assert evaluated == [3, 6]


@pytest.mark.parametrize("saves_by", ["callback", "due"])
@pytest.mark.parametrize("stop_at", [1, 2, 3])
def test_bare_passes_with_a_leftover_step(jobs, saves_by, stop_at):
    def script(rec, work, save):
        def step():
            work.append("step")
            if work.count("step") == stop_at:
                rec.request_stop()
            rec.step()
            answer_save(rec, save)

        while not rec.due.stop:
            for batch in rec.batches(range(3)):
                work.append(batch)
                if batch == 1:
                    step()
            if work[-1] == 2:
                step()
        answer_save(rec, save)

    evaluated, settings = [], {"total_epochs": 2, "eval_every": "1 epoch"}
    work = jobs(script, saves_by=saves_by, evaluate=evaluated.append, **settings)
    assert (work, evaluated) == ([0, 1, "step", 2, "step"] * 2, [2, 4])


def test_a_break_after_the_epochs_body_saves_that_body(jobs):
    def script(rec, work, save):
        for epoch in rec.epochs():
            for _ in rec.batches(range(10)):
                rec.step()
            work.append(epoch)
            if epoch == 1:
                break

    assert jobs(script, total_epochs=9, save_every="5 steps") == [0, 1]


def test_an_epoch_of_two_passes_is_evaluated_at_its_end(recorder):
    evaluated = []
    with recorder(total_epochs=2, eval_every="1 epoch") as rec:
        for _ in rec.epochs():
            for loader in (range(3), range(4)):
                for _ in rec.batches(loader):
                    rec.step()
                    answer_evaluation(rec, evaluated)
    assert {7, 14} <= set(evaluated)


@pytest.mark.parametrize("eval_every", ["1 epoch", "off"], ids=["when due", "always"])
def test_the_loops_own_evaluation_outlasts_a_whole_job(jobs, clock, warnings, eval_every):
    def script(rec, work, save):
        for epoch in rec.epochs():
            for batch in rec.batches(range(2)):
                work.append((epoch, batch))
                rec.step()
            if rec.due.evaluate or eval_every == "off":
                with rec.evaluating():
                    for _ in rec.batches(range(100)):
                        clock.advance(60)

    work = jobs(script, total_epochs=2, time_limit="1h", eval_every=eval_every)
    assert work == [(0, 0), (0, 1), (1, 0), (1, 1)]
    assert warnings().count("giving up an evaluation that outlasts a whole job") == 2


def test_a_short_evaluation_before_the_call_of_step_repeats_no_batch(jobs, clock):
    def script(rec, work, save):
        for batch in rec.batches(range(3)):
            work.append(batch)
            with rec.evaluating():
                for _ in rec.batches(range(5)):
                    clock.advance(0.1)
                    if work == [0, 1]:
                        signal.raise_signal(signal.SIGTERM)
            rec.step()

    assert jobs(script, total_epochs=1, grace_period="30s") == [0, 1, 2]


def test_a_short_evaluation_after_the_stop_reaches_the_scripts_exit(recorder, action):
    def script():
        with recorder(save=action()) as rec:
            signal.raise_signal(signal.SIGTERM)
            rec.step()
            with rec.evaluating():
                scores.append(sum(rec.batches([1, 2, 3])))
            sys.exit(rec.exit_code)

    scores = []
    with pytest.raises(SystemExit, match="75"):
        script()
    assert scores == [6]


def test_an_exit_with_the_code_of_a_signal_that_no_step_has_seen(recorder):
    def script():
        with rec:
            signal.raise_signal(signal.SIGTERM)
            sys.exit(rec.exit_code)

    rec = recorder()
    with pytest.raises(SystemExit, match="75"):
        script()
    assert (rec.status().stop_reason, rec.exit_code) == ("signal", 75)


def test_an_evaluation_outlasts_jobs_that_a_scheduler_ends_early(recorder, clock, warnings):
    def evaluate(step):
        for minute in rec.batches(range(100)):
            clock.advance(60)
            if minute == signalled_at:
                signal.raise_signal(signal.SIGUSR1)

    states, warned = [], []
    for signalled_at in (45, 5, 45):  # noqa: B007
        settings = {"eval_every": "1 steps", "time_limit": "1h", "evaluate": evaluate}
        rec = recorder(save=lambda step: states.append(rec.state_dict()), **settings)  # noqa: B023
        if states:
            rec.load_state_dict(states[-1])
        with rec:
            while not rec.due.stop:
                rec.step()
        warned.append(len(warnings()))
    assert warned == [0, 0, 1]
    assert warnings() == ["giving up an evaluation that outlasts a whole job"]


def test_a_rerun_for_the_last_evaluation_saves_no_step_beyond_the_plan(jobs):
    def script(rec, work, save):
        while True:
            work.append("step")
            if len(work) == 2:
                signal.raise_signal(signal.SIGTERM)
            if rec.step().stop:
                break

    evaluated = []
    work = jobs(script, total_steps=2, evaluate=evaluated.append, eval_every="2 steps")
    assert (work, evaluated) == (["step"] * 2, [2])


def test_an_owed_evaluation_that_the_script_is_not_ready_for_ends_no_resume(jobs, warnings):
    def script(rec, work, save):
        held_out[rec] = [1, 2]
        while not rec.due.stop:
            work.append("step")
            if len(work) == 2:
                signal.raise_signal(signal.SIGTERM)
            rec.step()
        held_out.clear()

    held_out = {}
    work = jobs(script, total_steps=3, evaluate=lambda _: held_out.popitem(), eval_every="2 steps")
    assert work == ["step"] * 3
    assert warnings()[0].startswith("an evaluation failed, and training goes on: KeyError")


def test_what_the_loops_evaluation_changes_at_a_stop_is_saved(jobs):
    def script(rec, work, save):
        while not rec.due.stop:
            if rec.status().step == 2:
                rec.request_stop()
            rec.step()
            answer_evaluation(rec, work)

    assert jobs(script, total_steps=7, eval_every="3 steps") == [3, 6]


@pytest.mark.parametrize("eval_every", ["3 steps", "1 epoch"])
def test_step_returns_an_evaluation_once_even_if_it_is_not_wrapped(recorder, eval_every):
    with recorder(total_epochs=3, eval_every=eval_every) as rec:
        batches = (batch for _ in rec.epochs() for batch in rec.batches(range(3)))
        assert [rec.status().step for _ in batches if rec.step().evaluate] == [3, 6, 9]


def test_a_rerun_that_never_looks_for_its_last_evaluation_is_told(jobs, warnings):
    def script(rec, work, save):
        for _ in rec.batches(range(2)):
            if rec.status().step == 1:
                signal.raise_signal(signal.SIGTERM)
            rec.step()

    jobs(script, total_steps=2, eval_every="2 steps")
    assert warnings()[0].startswith("nothing was evaluated")


def test_one_save_that_hung_does_not_keep_later_jobs_from_stepping(recorder, train, action):
    with recorder(save=action(1200)) as first:
        train(first, 1)
    with recorder(save=action(5), time_limit="30m") as rec:
        rec.load_state_dict(first.state_dict())
        train(rec, 1800)
    assert rec.status().stop_reason == "time_limit"
    assert rec.status().step > 500


def test_a_recorder_inside_an_evaluation_lets_the_cut_pass(recorder, train, action):
    def evaluate(step):
        with recorder(signals="off"):
            for _ in rec.batches(range(3)):
                signal.raise_signal(signal.SIGTERM)
        finished.append(step)

    finished = []
    with recorder(save=action(), evaluate=evaluate, eval_every="1 steps") as rec:
        train(rec, 2)
    assert (finished, rec.exit_code) == ([], 75)
