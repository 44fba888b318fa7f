"""What `state=` adds: weights that are checked, and rollbacks."""

import math
import signal

import numpy as np
import pytest
import torch

import trainmon
from tests.guard.conftest import kinds, onset, steps_in
from tests.guard.curves import falling
from trainmon import Checkpoints
from trainmon.runs.find import find_history

NOISE = falling(2000)


class Learner:
    """Its weight is the number of steps in its past. A bad batch spoils that for good."""

    def __init__(self, bad=(), harm=math.nan):
        self.model = torch.nn.Linear(1, 1, bias=False)
        torch.nn.init.zeros_(self.model.weight)
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=1)
        self.scheduler = torch.optim.lr_scheduler.StepLR(self.optimizer, 10**6)
        self.state = {"model": self.model, "optimizer": self.optimizer, "scheduler": self.scheduler}
        self.bad, self.harm, self.seen = bad, harm, []

    @property
    def weight(self):
        return self.model.weight.item()

    def learn(self, batch):
        """Returns the loss, from before the update."""
        self.seen.append(batch)
        done = self.scheduler.last_epoch
        loss = NOISE[done] + abs(self.weight - done)
        self.model.weight.grad = torch.tensor([[self.harm if batch in self.bad else -1.0]])
        self.optimizer.step()
        return loss


@pytest.fixture
def train(recorder, out):
    def run(learner, batches=range(1, 2000), has_tail=False, during=(), keep=2, **settings):
        defaults = {"total_steps": 400, "save_every": "50 steps", "on_divergence": "rollback"}
        folder = Checkpoints(out, keep=keep)
        with recorder(state=learner.state, checkpoints=folder, **defaults | settings) as rec:
            for _ in rec.epochs():
                for batch in rec.batches(batches):
                    finish_writing(rec)
                    loss = learner.learn(batch)
                    dict(during).get(batch, id)(rec)
                    if not has_tail:
                        learner.scheduler.step()
                    rec.step(loss=loss, batch=float(batch), samples=1)
                    if has_tail:
                        learner.scheduler.step()
        return rec

    return run


def finish_writing(rec):
    """Or a save under way would put off the next, by a number of steps that varies."""
    rec._dispatcher.saver.finish()


def preempt(rec):
    signal.raise_signal(signal.SIGTERM)


@pytest.mark.parametrize("has_tail", [False, True])
@pytest.mark.parametrize(("harm", "noticed_at"), [(math.nan, 245), (50.0, 256)])
def test_a_rollback_restores_the_state_and_goes_on_with_later_data(
    train, out, has_tail, harm, noticed_at
):
    learner = Learner(bad={240}, harm=harm)
    rec = train(learner, has_tail=has_tail)
    status, undone = rec.status(), noticed_at - 200
    assert (status.stop_reason, status.step, status.findings) == ("completed", 400, ())
    assert learner.weight == learner.scheduler.last_epoch == 400
    assert learner.seen == list(range(1, 401 + undone))
    assert (status.redone_steps, status.counters.steps, status.restarts) == (
        undone,
        400 + undone,
        0,
    )
    assert kinds(rec, "finding", "recovery", "rollback") == ["finding", "rollback"]
    assert steps_in(out) == [350, 400]

    history = trainmon.history("test")
    assert history["step"].tolist() == list(range(1, 401))
    assert history["batch"].tolist() == [*range(1, 201), *range(noticed_at + 1, 401 + undone)]
    assert np.isfinite(history["loss"]).all()
    [event] = [e for e in find_history("test").events() if e["kind"] in ("rollback", "gap")]
    assert (event["step"], event["onset_step"], event["from_step"]) == (200, 241, noticed_at)


def test_a_resume_after_a_rollback_does_not_meet_the_bad_data_again(train):
    def crash(rec):
        raise MemoryError

    with pytest.raises(MemoryError):
        train(Learner(bad={240}), during={250: crash})
    learner = Learner(bad={240})
    train(learner)
    assert (learner.seen[0], learner.weight) == (246, 400)
    assert trainmon.history("test")["batch"].tolist() == [*range(1, 201), *range(246, 446)]


def test_three_tries_without_progress_stop_the_run_even_across_a_resume(train, out):
    bad = range(210, 2000)
    assert train(Learner(bad), during={217: preempt}, save_every="100 steps").exit_code == 75
    rec = train(Learner(bad), save_every="100 steps")
    assert (rec.status().stop_reason, rec.exit_code) == ("diverged", 1)
    assert [e["kind"] for e in find_history("test").events()].count("rollback") == 3
    assert "3 rollbacks have not cured it" in rec.status().findings[0].message
    assert math.isfinite(torch.load(Checkpoints(out).latest() / "model.pt")["weight"].item())


def test_a_later_good_checkpoint_renews_the_tries(train):
    learner = Learner(bad=range(70, 2000, 100))
    assert train(learner).status().stop_reason == "completed"
    assert learner.weight == 400
    assert [e["kind"] for e in find_history("test").events()].count("rollback") > 3


def test_with_no_checkpoint_to_go_back_to_it_stops(train, out):
    rec = train(Learner(bad={20}))
    assert (rec.status().stop_reason, onset(rec), steps_in(out)) == ("diverged", 21, [])


def test_a_damaged_good_checkpoint_leads_to_the_one_before(train, out):
    learner = Learner(bad={240})

    def damage(rec):
        (out / "step-00000200/model.pt").write_bytes(b"")

    assert train(learner, during={230: damage}).status().redone_steps == 95
    assert learner.weight == 400


@pytest.mark.parametrize("bad", [398, 399, 400])
def test_a_divergence_in_the_last_steps_is_rolled_back_too(train, bad):
    learner = Learner(bad={bad})
    status = train(learner).status()
    assert (status.stop_reason, learner.weight, status.redone_steps) == ("completed", 400, 50)


def test_a_plan_in_epochs_ends_with_its_data(train):
    learner = Learner()
    learner.bad = type("Once", (), {"__contains__": lambda _, b: len(learner.seen) == 198})()
    status = train(learner, range(100), total_steps=None, total_epochs=4).status()
    assert (status.stop_reason, status.epoch, len(learner.seen)) == ("completed", 4, 400)
    assert learner.weight == status.step == status.total_steps == 400 - status.redone_steps


def test_evaluations_are_repeated_at_the_steps_that_are_redone(train):
    steps = []
    train(Learner(bad={240}), evaluate=steps.append, eval_every="110 steps")
    assert steps == [110, 220, 220, 330]


def test_weights_that_are_not_finite_are_not_saved_though_the_loss_still_is(train, out):
    rec = train(Learner(bad={250}), on_divergence="warn")
    assert (steps_in(out), onset(rec)) == ([150, 200], 251)


def test_weights_that_are_not_finite_are_not_resumed_from(train, out, caplog):
    train(Learner(bad={380}), on_divergence="off")
    learner = Learner()
    train(learner, on_divergence="warn")
    assert (learner.seen[0], learner.weight) == (351, 400)
    assert "the weights are not finite" in caplog.text


def test_a_parameter_that_is_infinite_by_design_holds_up_nothing(train, out):
    for total_steps in (100, 200):
        learner = Learner()
        learner.model.mask = torch.nn.Parameter(torch.tensor([-math.inf]), requires_grad=False)
        learner.model.large = torch.nn.Parameter(torch.full([9], 6e4, dtype=torch.float16))
        assert onset(train(learner, total_steps=total_steps)) is None
    assert (learner.seen[0], steps_in(out)) == (101, [150, 200])


def test_a_lone_overflow_at_the_last_step_is_saved_where_the_weights_are_finite(recorder, out):
    with recorder(state={"model": torch.nn.Linear(1, 1)}, checkpoints=out, total_steps=9) as rec:
        for step in rec.steps():
            rec.step(loss=math.inf if step == 8 else 1.0)
    assert Checkpoints(out).latest().name == "step-00000009"


def test_a_few_overflows_at_the_end_lose_no_weights_that_are_finite(recorder, out):
    with recorder(state={"model": torch.nn.Linear(1, 1)}, checkpoints=out, total_steps=9) as rec:
        for step in rec.steps():
            rec.step(loss=math.inf if step >= 6 else 1.0)
    assert (onset(rec), steps_in(out), Checkpoints(out).latest()) == (None, [9], None)


def test_a_record_at_a_step_that_overflows_is_still_the_best(recorder, out):
    folder = Checkpoints(out, keep=1, best="min score")
    settings = {"evaluate": lambda step: {"score": abs(step - 20)}, "eval_every": "10 steps"}
    state = {"model": torch.nn.Linear(1, 1)}
    with recorder(state=state, checkpoints=folder, total_steps=40, **settings) as rec:
        for step in rec.steps():
            rec.step(loss=math.inf if step + 1 == 20 else 1.0)
    assert folder.best().name == "step-00000020"


def test_running_statistics_that_an_overflow_has_spoilt_are_rolled_back(train):
    learner = Learner()
    learner.state["norm"] = norm = torch.nn.BatchNorm1d(1)
    rec = train(learner, during={230: lambda rec: norm(torch.tensor([[math.inf], [0]]))})
    assert (rec.status().redone_steps, norm.running_var.item()) == (50, 1)


def test_the_last_try_passes_over_a_checkpoint_that_holds_the_bad_update(train):
    learner = Learner(bad={300}, harm=50.0)
    assert train(learner).status().stop_reason == "completed"
    events = find_history("test").events()
    assert [e["step"] for e in events if e["kind"] == "rollback"] == [300, 300, 250]
    assert learner.weight == 400


def test_a_loss_that_always_breaks_at_one_step_is_not_tried_for_ever(recorder, out):
    settings = {"total_steps": 99, "save_every": "10 steps", "on_divergence": "rollback"}
    with recorder(state={"model": torch.nn.Linear(1, 1)}, checkpoints=out, **settings) as rec:
        for step in rec.steps():
            finish_writing(rec)
            rec.step(loss=math.nan if step >= 30 else 1.0)
    assert (rec.status().stop_reason, rec.status().redone_steps) == ("diverged", 5 + 5 + 15)
    assert Checkpoints(out).latest().name.startswith("step-00000030")


def test_a_loop_that_counts_its_own_steps_is_told_that_it_falls_short(recorder, out, caplog):
    settings = {"total_steps": 99, "save_every": "10 steps", "on_divergence": "rollback"}
    with recorder(state={"model": torch.nn.Linear(1, 1)}, checkpoints=out, **settings) as rec:
        for batch in range(1, 100):
            finish_writing(rec)
            rec.step(loss=math.nan if 33 <= batch <= 37 else 1.0)
    assert "the loop has ended at step 92 of 99" in caplog.text


def test_a_generator_goes_on_through_a_rollback_of_a_loop_without_a_loader(recorder, out):
    learner, generator = Learner(), np.random.default_rng(0)
    draws = np.random.default_rng(0).random(500).tolist()
    learner.bad = {draws[119]}
    state = learner.state | {"generator": generator}
    settings = {"total_steps": 200, "save_every": "50 steps", "on_divergence": "rollback"}
    with recorder(state=state, checkpoints=out, **settings) as rec:
        for step in rec.steps():
            finish_writing(rec)
            assert step == learner.scheduler.last_epoch
            loss = learner.learn(generator.random())
            learner.scheduler.step()
            rec.step(loss=loss)
    assert (learner.seen, learner.weight) == (draws[:225], 200)


def test_a_slowdown_is_not_dated_past_a_rollback(train, clock):
    onsets = []

    def slow_step(rec):
        clock.advance(1 + (rec.status().counters.steps > 210))
        status = rec.status()
        onsets.extend((f.since_step, status.step) for f in status.findings if f.kind == "slowed")

    during = dict.fromkeys(range(2000), slow_step)
    train(Learner(bad={390}), during=during, save_every="200 steps")
    assert onsets[0][0] == 212
    assert onsets[-1][0] == 200
    assert all(since <= step for since, step in onsets)
