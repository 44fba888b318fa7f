"""Wherever a script scores its model, the best checkpoint holds the weights that were scored."""

import json

import pytest

from tests.resuming.conftest import bias_in, counter
from tests.resuming.scripts import Job, plain
from trainmon import Checkpoints

SCORES = {2: 5.0, 4: 1.0, 6: float("nan"), 8: 1.0, 10: 3.0, 12: 4.0}
PLACES = ["callback", "after the pass", "after step", "before step", "step only"]


def train(recorder, checkpoints, place, epochs, *, is_wrapped):
    model = counter()

    def score(step=None):
        return {"eval_loss": SCORES.get(model.bias.item())}

    def evaluate_if(here):
        if here == place and model.bias.item() in SCORES:
            if is_wrapped:
                with rec.evaluating():
                    rec.record(**score())
            else:
                rec.record(**score())

    settings = {"evaluate": score, "eval_every": "2 steps"} if place == "callback" else {}
    plan = {"total_steps": 2 * epochs} if place == "step only" else {"total_epochs": epochs}
    with recorder(
        {"model": model}, checkpoints=checkpoints, save_every="5 steps", **plan, **settings
    ) as rec:
        while place == "step only" and not rec.due.stop:
            model.bias.data += 1
            rec.step(loss=0.5)
            evaluate_if("step only")
        for _ in rec.epochs():
            for _ in rec.batches([0, 1]):
                evaluate_if("before step")
                model.bias.data += 1
                rec.step(loss=0.5)
                evaluate_if("after step")
            evaluate_if("after the pass")
    assert model.bias.item() == 2 * epochs


@pytest.mark.parametrize("is_wrapped", [True, False])
@pytest.mark.parametrize("place", PLACES)
def test_a_record_is_saved_and_kept_across_restarts_and_pruning(place, is_wrapped, recorder, out):
    for epochs in (3, 7):
        checkpoints = Checkpoints(out, keep=1, best="min eval_loss")
        train(recorder, checkpoints, place, epochs, is_wrapped=is_wrapped)
        assert (bias_in(checkpoints.best()), bias_in(checkpoints.latest())) == (4, 2 * epochs)
    assert len(list(out.iterdir())) == 2


def test_a_checkpoint_has_only_the_scores_of_its_own_step(recorder, out):
    train(recorder, Checkpoints(out, keep=None), "callback", 5, is_wrapped=False)
    markers = [
        json.loads(path.read_text()) for path in sorted(out.glob("*/.trainmon-checkpoint.json"))
    ]
    assert [marker["scalars"] for marker in markers] == [
        {"loss": 0.5},
        {"loss": 0.5, "eval_loss": 3},
    ]


def test_a_run_that_ends_before_its_first_evaluation_gets_no_warning(count, out, caplog):
    count(2, checkpoints=Checkpoints(out, best="min eval_loss"))
    assert "best=" not in caplog.text


def test_a_goal_that_no_scalar_has_is_warned_of(recorder, out, caplog):
    train(recorder, Checkpoints(out, best="min val_loss"), "callback", 2, is_wrapped=False)
    assert caplog.text.count("best= names 'val_loss', but the scalars are: loss, eval_loss") == 1


@pytest.mark.parametrize("moment", range(1, 6))
def test_a_record_in_the_middle_of_an_iteration_leaves_the_resume_exact(moment, out):
    def script(job):
        with job.recorder(total_steps=5) as rec:
            for step in rec.steps():
                with rec.evaluating():
                    score = job.model(plain()).sum() * 0 - step
                    if job.folder:
                        rec.record(score=score)
                job.learn(plain())
                rec.step()

    job = Job(script, Checkpoints(out, best="min score"), {moment: "kill"}, save_every="2 steps")
    assert job.run().weights() == Job(script).run().weights()
    assert Checkpoints(out).best().name.startswith("step-00000004")
