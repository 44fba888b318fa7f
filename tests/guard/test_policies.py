"""`warn`, `stop` and `off`, in a loop that saves through a callback."""

import json
import math
import signal
from concurrent.futures import Future, ThreadPoolExecutor

import pytest
import torch

import trainmon
from tests.guard.conftest import kinds, onset, steps_in
from tests.guard.curves import falling, overflowed, raised
from trainmon import Checkpoints

CURVE = falling(900)


@pytest.fixture
def train(recorder, out, clock):
    """Resumes from the folder, and runs through the curve. `during` acts before some steps."""

    def run(curve, during=(), keep=1, name="loss", wrap=float, **settings):
        checkpoints = Checkpoints(out, keep=keep)

        def save(step):
            text = json.dumps(rec.state_dict(), allow_nan=False)
            return checkpoints.save(step, lambda to: (to / "state").write_text(text))

        defaults = {"total_steps": len(curve), "save": save, "save_every": "100 steps"}
        rec = recorder(**defaults | settings)
        if latest := checkpoints.latest():
            rec.load_state_dict(json.loads((latest / "state").read_text()))
        with rec:
            for step in rec.steps():
                clock.advance(1)
                dict(during).get(step + 1, id)(rec)
                rec.step(**{name: wrap(curve[step])})
        return rec

    return run


def preempt(rec):
    signal.raise_signal(signal.SIGTERM)


def latest_step(out):
    return int(Checkpoints(out).latest().name[5:13])


@pytest.mark.parametrize("wrap", [float, torch.tensor])
def test_a_run_that_turns_nan_keeps_its_good_checkpoint_and_says_so(train, out, wrap):
    rec = train(overflowed(CURVE, 310), wrap=wrap)
    status = rec.status()
    assert (status.stop_reason, status.step, rec.exit_code) == ("completed", 900, 0)
    [finding] = status.findings
    assert (finding.kind, finding.since_step) == ("diverged", 310)
    assert (
        "not been finite since step 310; go on from the checkpoint of step 300" in finding.message
    )
    assert steps_in(out) == [300]
    assert status.last_good_checkpoint.path == str(Checkpoints(out).latest())
    assert kinds(rec, "finding", "recovery") == ["finding"]


def test_a_blow_up_costs_one_kept_checkpoint_until_it_is_over(train, out):
    seen = {}

    def look(rec):
        seen.update(steps=steps_in(out), good=rec.status().last_good_checkpoint.step)

    rec = train(raised(CURVE, 395, 720), {710: look})
    assert seen == {"steps": [300, 700], "good": 300}
    assert steps_in(out) == [900]
    assert (onset(rec), rec.status().last_good_checkpoint.step) == (None, 900)
    assert kinds(rec, "finding", "recovery") == ["finding", "recovery"]
    assert sum(rec.status().counters.checkpoints.values()) == 9


def test_an_episode_between_two_looks_still_leaves_its_events(train):
    rec = train(overflowed(CURVE, 310, 330))
    assert kinds(rec, "finding", "recovery") == ["finding", "recovery"]


def test_a_finding_and_its_good_checkpoint_hold_across_a_resume(train, out, caplog):
    curve, at_first = raised(CURVE, 395), []
    assert train(curve, {550: preempt}).exit_code == 75  # it may yet be a false alarm
    rec = train(curve, {551: lambda rec: at_first.append(onset(rec))})
    assert (at_first, onset(rec), steps_in(out)) == ([395], 395, [300, 900])
    assert rec.status().last_good_checkpoint.path == str(out / "step-00000300")
    assert "resuming a run that has diverged" in caplog.text


def test_what_was_learned_of_the_curve_holds_across_a_resume(train):
    curve = raised(CURVE, 552)
    train(curve, {550: preempt})
    assert onset(train(curve)) == 552


def test_a_lone_overflow_only_puts_off_a_save_or_a_stop_by_a_step(train, out):
    curve = overflowed(overflowed(CURVE, 100, 100), 150, 150)
    rec = train(curve, {150: preempt}, keep=None)
    assert (steps_in(out), rec.status().stop_reason, onset(rec)) == ([101, 151], "signal", None)


def test_a_lone_overflow_at_the_last_step_is_saved_but_not_resumed_from(train, out, caplog):
    train(overflowed(CURVE, 900))
    assert (steps_in(out), latest_step(out)) == ([800, 900], 800)
    assert "that checkpoint is no place to resume from" in caplog.text


def test_a_requested_save_of_a_broken_run_is_made_and_never_resumed_from(train, out):
    rec = train(overflowed(CURVE, 310), {500: trainmon.Recorder.request_checkpoint})
    status = rec.status()
    assert (steps_in(out), latest_step(out)) == ([300, 500], 300)
    assert (status.last_checkpoint.step, status.last_good_checkpoint.step) == (500, 300)
    assert status.unsaved_steps == 600


@pytest.mark.parametrize("step", [310, 311, 500])
def test_a_broken_run_that_is_preempted_saves_nothing_and_asks_for_no_rerun(train, out, step):
    rec = train(overflowed(CURVE, 310), {step: preempt})
    assert (rec.status().stop_reason, rec.exit_code, onset(rec)) == ("diverged", 1, 310)
    assert steps_in(out) == [300]


def test_a_request_to_stop_a_broken_run_ends_well(train, out):
    asked = []
    rec = train(
        overflowed(CURVE, 310),
        {500: lambda rec: asked.append(rec._run.requests.submit("stop", {"save": True}).id)},
    )
    assert rec._run.requests.get(asked[0]).state == "done"
    assert (rec.status().stop_reason, steps_in(out)) == ("requested", [300])


@pytest.mark.parametrize(("spoil", "stopped_at"), [(overflowed, 399), (raised, 410)])
def test_stop_ends_the_run_and_leaves_the_good_checkpoint_as_the_latest(
    train, out, spoil, stopped_at
):
    rec = train(spoil(CURVE, 395), on_divergence="stop")
    status = rec.status()
    assert (status.stop_reason, status.step, rec.exit_code) == ("diverged", stopped_at, 1)
    assert (onset(rec), status.last_good_checkpoint.step, latest_step(out)) == (395, 300, 300)
    mended = train(CURVE, on_divergence="stop")
    assert (mended.status().counters.steps, steps_in(out)) == (600, [900])


def test_off_does_as_if_there_were_no_guard(train, out):
    rec = train(overflowed(CURVE, 310), on_divergence="off")
    assert (steps_in(out), onset(rec), rec.status().last_good_checkpoint) == ([900], None, None)


def test_a_scalar_that_was_never_finite_holds_up_nothing(train, out):
    assert onset(train([math.inf] * 300, on_divergence="stop")) is None
    assert steps_in(out) == [300]


def test_a_background_save_that_ends_late_is_the_good_one(recorder):
    class Late(Future):
        def exception(self, timeout=None):
            self.set_result(None)

    with recorder() as rec:
        for step, loss in enumerate(raised(CURVE, 395)[:500], 1):
            rec.step(loss=loss)
            if step % 100 == 0:
                with rec.saving() as saving:
                    saving.future = Late()
    assert rec.status().last_good_checkpoint.step == 300


def test_a_save_after_the_with_of_a_broken_run_costs_no_good_checkpoint(train, out, caplog):
    train(overflowed(CURVE, 310))
    Checkpoints(out, keep=1).save(900, lambda to: (to / "weights").touch())
    assert (steps_in(out), latest_step(out)) == ([300, 900], 300)
    assert "no resume will pick this checkpoint" in caplog.text


def test_the_code_after_a_stopped_loop_finds_the_good_checkpoint(recorder, out):
    def save(step):
        return Checkpoints(out).save(step, lambda to: (to / "weights").touch())

    with recorder(save=save, save_every="100 steps", on_divergence="stop") as rec:
        for step in rec.steps():
            rec.step(loss=raised(CURVE[: step + 1], 395)[step])
        assert (steps_in(out), latest_step(out)) == ([200, 300, 400], 300)


@pytest.mark.parametrize("way", ["saving", "bare", "thread"])
def test_a_loop_that_saves_by_its_own_numbers_keeps_its_good_checkpoint(recorder, out, way):
    checkpoints = Checkpoints(out, keep=1)

    def save(epoch):
        return checkpoints.save(epoch, lambda to: (to / "weights").touch())

    with recorder() as rec, ThreadPoolExecutor() as pool:
        for step, loss in enumerate(overflowed(raised(CURVE, 395), 650), 1):
            rec.step(loss=loss)
            if step % 100 == 0 and way == "saving":
                with rec.saving():
                    save(step // 100)
            elif step % 100 == 0:
                save(step // 100) if way == "bare" else pool.submit(save, step // 100).result()
    assert (steps_in(out), latest_step(out)) == ([3, 6, 9], 6)


@pytest.mark.parametrize(
    ("name", "watch"), [("train_loss", None), ("Train/Loss", None), ("NLL", " nll ")]
)
def test_the_scalar_is_found_as_people_name_it(train, name, watch):
    assert onset(train(overflowed(CURVE, 310), name=name, watch=watch)) == 310


def test_a_watched_scalar_that_never_comes_gets_one_warning(train, caplog):
    assert onset(train(overflowed(CURVE, 310), watch="los")) is None
    assert caplog.text.count("the guard watches 'los', but the scalars are: loss") == 1


@pytest.mark.parametrize(("typed", "meant"), [(" STOP ", "stop"), ("false", "off"), ("", "warn")])
def test_the_policy_is_read_as_people_type_it(recorder, monkeypatch, typed, meant):
    monkeypatch.setenv("TRAINMON_ON_DIVERGENCE", typed)
    assert recorder()._run.settings.on_divergence == meant


@pytest.mark.parametrize(
    ("policy", "problem"), [("abort", "'warn', 'stop'"), ("Roll back", "needs `state`")]
)
def test_a_policy_that_can_not_be_followed_is_refused(recorder, policy, problem):
    with pytest.raises(ValueError, match=f"on_divergence: .*{problem}"):
        recorder(on_divergence=policy)
