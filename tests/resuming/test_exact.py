"""Stopped at any moment and run again, a script ends as it does without trainmon."""

import copy
import random
from unittest.mock import Mock

import pytest
import torch
from torch.utils.data import DataLoader, random_split
from torchdata.stateful_dataloader import StatefulDataLoader

from tests.resuming.scripts import SCRIPTS, Job, over, plain, shuffled, with_generator
from tests.support import sweep

pytestmark = pytest.mark.filterwarnings("ignore:Detected call of `lr_scheduler.step")

# The first step is saved before the loop has shown that work follows it.
IN_THE_FIRST_TAIL = {"work after step": [2], "three steps a batch": [2, 3]}


@pytest.mark.parametrize(
    ("upset", "save_every"), [("signal", None), ("kill", "1 steps"), ("kill", "1 epoch")]
)
@pytest.mark.parametrize("name", sweep(SCRIPTS))
def test_an_upset_at_each_moment(name, upset, save_every, tmp_path):
    reference = Job(SCRIPTS[name]).run()
    for moment in sweep(range(1, reference.moments + 1)):
        if upset == "kill" and moment in IN_THE_FIRST_TAIL.get(name, ()):
            continue
        job = Job(SCRIPTS[name], tmp_path / str(moment), {moment: upset}, save_every=save_every)
        assert job.run().weights() == reference.weights(), f"at moment {moment}"


@pytest.mark.parametrize("name", sweep(SCRIPTS))
def test_signals_in_every_process(name, tmp_path, caplog):
    reference = Job(SCRIPTS[name]).run()
    job = Job(SCRIPTS[name], tmp_path, dict.fromkeys(range(1, 40, 3), "signal")).run()
    assert (job.processes > 1, differences(caplog)) == (True, [])
    assert (job.weights(), job.trained_on) == (reference.weights(), reference.trained_on)


def test_a_requested_evaluation_leaves_every_generator_as_it_was(tmp_path):
    def script(job):
        loader = with_generator(4)()
        settings = {"evaluate": lambda step: list(loader) and None} if job.folder else {}
        with job.recorder(**settings) as rec:
            for _ in rec.epochs():
                for batch in rec.batches(loader):
                    job.learn(batch)
                    rec.step()

    job = Job(script, tmp_path, {1: "evaluate", 3: "evaluate"}).run()
    assert job.rec.status().counters.evaluations == 2
    assert job.weights() == Job(script).run().weights()


def differences(caplog):
    return [text for text in caplog.messages if "not bit for bit" in text]


@pytest.mark.slow
@pytest.mark.parametrize("moment", [1, 3, 4, 6])
@pytest.mark.parametrize(
    ("script", "difference"),
    [
        (over(shuffled(num_workers=2)), None),
        (over(with_generator(3, num_workers=2)), None),
        (over(shuffled(plain, num_workers=2), skip="indices"), None),
        (over(shuffled(plain, num_workers=2, persistent_workers=True)), "persistent workers"),
        (
            over(shuffled(plain, num_workers=1, persistent_workers=True), skip="indices"),
            "persistent workers",
        ),
        (over(shuffled(plain, StatefulDataLoader, num_workers=2)), "workers start afresh"),
    ],
    ids=["draws", "own generator", "indices", "persistent", "persistent indices", "stateful"],
)
def test_with_workers(script, difference, moment, tmp_path, caplog):
    reference, job = Job(script).run(), Job(script, tmp_path, {moment: "signal"}).run()
    assert (job.weights(), job.trained_on) == (reference.weights(), reference.trained_on)
    said = differences(caplog)
    assert len(said) <= bool(difference)
    if difference and moment == 6:
        assert difference in said[0]


def test_an_epoch_that_does_without_batches_starts_over_and_says_so(tmp_path, caplog):
    def script(job):
        with job.recorder(total_epochs=1) as rec:
            for _ in rec.epochs():
                for batch in plain().split(2):
                    job.learn(batch)
                    if rec.step().stop:
                        break

    job = Job(script, tmp_path, {2: "signal"}).run()
    assert [batch[0] for batch in job.trained_on] == [0, 2, 0, 2, 4, 6]
    [said] = differences(caplog)
    assert "the epoch starts over" in said


def test_a_loader_that_the_loop_cycles_by_itself_starts_over_and_says_so(tmp_path, caplog):
    def script(job):
        with job.recorder(total_steps=4) as rec:
            batches = iter(DataLoader(plain(), 2))
            for _ in rec.steps():
                job.learn(next(batches))
                rec.step()

    Job(script, tmp_path, {2: "signal"}).run()
    [said] = differences(caplog)
    assert "a loader's pass starts over" in said


class ShufflesInPlace(list):
    def __iter__(self):
        random.shuffle(self)
        return super().__iter__()


def test_an_order_that_depends_on_what_is_not_saved_is_noticed(tmp_path, caplog):
    script = over(lambda: DataLoader(plain(), 3, sampler=ShufflesInPlace(range(8))))
    Job(script, tmp_path, {5: "signal"}).run()
    [said] = differences(caplog)
    assert "samples may be missed or repeated" in said


@pytest.mark.parametrize("is_split_seeded", [False, True])
def test_an_unseeded_split_of_the_data_is_noticed(is_split_seeded, tmp_path, caplog):
    def split():
        torch.manual_seed(next(seeds))
        generator = torch.Generator() if is_split_seeded else torch.default_generator
        return DataLoader(random_split(plain(), [6, 2], generator)[0], 3)

    seeds = iter(range(9))
    Job(over(split), tmp_path, {3: "signal"}).run()
    said = differences(caplog)
    assert ["another part of the data" in text for text in said] == [True] * (not is_split_seeded)


@pytest.mark.slow
def test_a_validation_loader_with_persistent_workers_draws_no_second_seed(tmp_path):
    def script(job):
        held_out = DataLoader(plain(), 8, num_workers=1, persistent_workers=True)
        with job.recorder() as rec:
            for _ in rec.epochs():
                for batch in rec.batches([plain()]):
                    job.learn(batch)
                    rec.step()
                list(held_out)

    assert Job(script, tmp_path, {2: "signal"}).run().weights() == Job(script).run().weights()


def with_a_cut_evaluation(change):
    """`change` is what the script does around it. No length tells that it would soon be over."""

    def script(job):
        average = torch.optim.swa_utils.AveragedModel(job.model)

        def evaluate(step=None):
            kept = copy.deepcopy(job.model.state_dict())
            if change.startswith("swap"):
                job.model.load_state_dict(average.module.state_dict())
            for _ in rec.batches(iter("ab")):
                job.moment()
            job.model.load_state_dict(kept)

        by_callback = {"evaluate": evaluate, "eval_every": "1 epoch"}
        with job.recorder(
            {"average": average}, **by_callback if "callback" in change else {}
        ) as rec:
            for _ in rec.epochs():
                for batch in rec.batches([plain()]):
                    job.learn(batch)
                    rec.step()
                    if change == "tail":
                        with rec.evaluating():
                            evaluate()
                if change == "average":
                    average.update_parameters(job.model)
                if change in ("swap", "average", "nothing"):
                    with rec.evaluating():
                        evaluate()

    return script


@pytest.mark.parametrize(
    ("change", "warning"),
    [
        ("nothing", None),
        ("swap", "has other weights than training left"),
        ("swap in the callback", "has other weights than training left"),
        ("average", "repeats what the loop did to 'average'"),
        ("tail", "skips the evaluation that was cut short"),
    ],
)
def test_a_cut_evaluation_harms_no_weights_and_says_what_it_costs(
    change, warning, tmp_path, caplog
):
    script = with_a_cut_evaluation(change)
    job = Job(script, tmp_path, {5: "signal"}).run()
    assert (job.processes, job.weights()) == (2, Job(script).run().weights())
    said = [record.getMessage() for record in caplog.records if record.levelname == "WARNING"]
    assert [warning in text for text in said] == [True] * bool(warning)


def test_weights_that_the_unwinding_swaps_back_are_saved(tmp_path):
    def script(job):
        with job.recorder(total_steps=3) as rec:
            for _ in rec.steps():
                job.model[0].bias.data *= -1
                try:
                    with rec.evaluating():
                        for _ in rec.batches(iter("ab")):
                            job.moment()
                finally:
                    job.model[0].bias.data *= -1
                job.learn(plain())
                rec.step()

    job = Job(script, tmp_path, {7: "signal"}).run()
    assert (len(job.trained_on), job.weights()) == (3, Job(script).run().weights())


@pytest.mark.slow
def test_a_validation_loader_that_is_made_anew_draws_its_seed_each_time(tmp_path):
    def script(job):
        with job.recorder() as rec:
            for _ in rec.epochs():
                for batch in rec.batches([plain()]):
                    job.learn(batch)
                    rec.step()
                list(DataLoader(plain(), 8, num_workers=1, persistent_workers=True))

    assert Job(script, tmp_path, {2: "signal"}).run().weights() == Job(script).run().weights()


class ResetsItself:
    def __iter__(self):
        self.left = 300
        return self

    def __next__(self):
        if not self.left:
            raise StopIteration
        self.left -= 1
        return torch.rand(())


def each(value):
    return DataLoader([0, 1], collate_fn=lambda _: value)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
@pytest.mark.parametrize(
    ("make", "batches"),
    [
        (ResetsItself, 300),
        (lambda: each(memoryview(b"a")), 2),
        (lambda: each(torch.nested.nested_tensor([torch.ones(1), torch.ones(2)])), 2),
        (lambda: DataLoader(torch.utils.data.Subset({"a": 1, "b": 2}, ["a", "b"])), 2),
    ],
)
def test_an_unusual_loader_gives_its_batches_as_ever(make, batches, recorder):
    with recorder({"counts": {}}) as rec:
        for _ in rec.batches(make()):
            rec.step()
    assert rec.status().step == batches


def test_quick_epochs_are_spared_a_look_at_the_state(recorder, clock):
    entry = Mock(spec=["state_dict", "load_state_dict"], **{"state_dict.return_value": {}})
    with recorder({"entry": entry}, total_epochs=100, clock=clock) as rec:
        for _ in rec.epochs():
            for _ in rec.batches([0]):
                rec.step()
    assert entry.state_dict.call_count < 10
