import time
from contextlib import suppress

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.support import FakeClock, tries
from trainmon import Recorder

HOUR = 3600


@pytest.mark.parametrize("save_every", [None, "1h"])
def test_the_last_save_ends_before_the_job_and_a_resumed_job_gets_a_fresh_limit(
    recorder, train, action, clock, save_every
):
    state = None
    for job in (1, 2):
        began, save = clock.now, action(300)
        rec = recorder(total_steps=10_000, time_limit="4h", save=save, save_every=save_every)
        clock.advance(1800)
        if state:
            rec.load_state_dict(state)
        with rec:
            for _ in rec.batches(range(10_000)):
                train(rec, 1, seconds=120)
        assert 3.7 * HOUR < clock.now - began < 4 * HOUR
        assert save.steps[-1] == rec.status().step > 80 * job
        assert (rec.status().stop_reason, rec.exit_code) == ("time_limit", 75)
        state = rec.state_dict()


@settings(max_examples=tries(40), suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    limit=st.integers(HOUR, 10 * HOUR),
    step=st.integers(30, 200),
    save=st.integers(1, 300),
    every=st.integers(60, 1800),
)
def test_the_margin_wastes_at_most_a_step_two_saves_and_two_percent(limit, step, save, every):
    clock = FakeClock()
    rec = Recorder(
        save=lambda _: clock.advance(save),
        save_every=f"{every}s",
        time_limit=f"{limit}s",
        clock=clock,
        serve=False,
    )
    with rec:
        while not rec.due.stop:
            clock.advance(step)
            rec.step()
    assert rec.status().unsaved_steps == 0
    assert 0 < limit - clock.now <= step + 2 * save + 0.02 * limit


def test_the_margin_can_be_set(recorder, train, action, clock):
    with recorder(time_limit="1000s", deadline_margin="200s", save=action()) as rec:
        train(rec, 2000)
    assert clock.now == 799


def test_the_loops_own_save_is_the_last_if_it_uses_up_the_time(recorder, train, clock):
    with recorder(time_limit="1h", deadline_margin="60s", save_every="130 steps") as rec:
        while not rec.due.stop:
            if train(rec, 1, seconds=11).save:
                with rec.saving():
                    clock.advance(300)
    assert (rec.status().step, rec.status().unsaved_steps, clock.now) == (260, 0, 3460)


def test_an_evaluation_that_would_not_fit_is_skipped(recorder, train, action, clock):
    evaluate = action(300)
    with recorder(time_limit="1000s", evaluate=evaluate, eval_every="100 steps") as rec:
        train(rec, 2000)
    assert evaluate.steps == [100, 200]
    assert clock.now < 1000


def test_an_evaluation_of_unknown_length_is_cut_short(recorder, train, action, clock):
    def evaluate(step):
        for _ in rec.batches(range(5000)):
            clock.advance(1)
        return {"score": 1}

    save = action(5)
    with recorder(time_limit="1000s", evaluate=evaluate, eval_every="9 steps", save=save) as rec:
        train(rec, 2000)
    assert (save.steps, rec.status().scalars, rec.status().counters.evaluations) == ([9], {}, 0)
    assert clock.now < 1000


@pytest.mark.parametrize(("total_steps", "finishes"), [(500, True), (5000, False), (None, None)])
def test_whether_the_run_will_finish(recorder, train, total_steps, finishes):
    with recorder(total_steps=total_steps, time_limit="1000s") as rec:
        train(rec, 100)
        status = rec.status()
    assert (status.deadline_seconds, status.finishes_before_deadline) == (900, finishes)


def test_slurms_end_applies_if_it_is_sooner(recorder, train, monkeypatch, clock, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    monkeypatch.setenv("SLURM_JOB_END_TIME", str(int(time.time()) + 10_000))
    with recorder(time_limit="1d") as rec:
        train(rec, 5000, seconds=10)
    assert 9000 < clock.now < 10_000
    assert (rec.status().stop_reason, rec.status().job_id) == ("time_limit", "7")


def fail(rec):
    raise KeyError


@pytest.mark.parametrize(
    ("saves", "event", "requeues"),
    [
        (True, None, True),
        (False, None, False),
        (True, Recorder.request_stop, False),
        (True, fail, False),
    ],
    ids=["time limit", "no progress", "requested", "error"],
)
def test_only_a_job_that_saved_and_ran_out_of_time_is_requeued(
    recorder, train, action, monkeypatch, tmp_path, saves, event, requeues
):
    requeued, save = [], action()
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    monkeypatch.setattr(
        "trainmon.runtime.slurm.SlurmJob.requeue", lambda _: requeued.append(save.steps[:])
    )
    rec = recorder(time_limit="100s", requeue=True, save=save if saves else None)
    with suppress(KeyError), rec:
        train(rec, 5)
        if event:
            event(rec)
        train(rec, 200)
    assert requeued == ([[rec.status().step]] if requeues else [])


def test_a_save_that_would_miss_the_grace_period_warns_once_and_early(
    recorder, train, action, warnings
):
    with recorder(save=action(25), save_every="3 steps", grace_period=None) as rec:
        train(rec, 2, seconds=10)
        assert warnings() == []
        train(rec, 1, seconds=10)
        assert ["30s grace period" in warning for warning in warnings()] == [True]
        train(rec, 10, seconds=10)
    assert len(warnings()) == 1
