"""What may be in `state`, and that it comes back as it was."""

import argparse
import random
from collections import Counter, OrderedDict, defaultdict, deque

import numpy as np
import pytest
import torch
from torch.optim import lr_scheduler

import trainmon
from trainmon import Checkpoints


@pytest.fixture
def carry(recorder):
    """Saves one state after `change`, and resumes into another."""

    def save_and_resume(saved, resumed, change=lambda: None):
        with recorder(saved) as rec:
            change()
            rec.step()
        with recorder(resumed):
            pass

    return save_and_resume


VALUES = [
    np.float32(0.1),
    np.bool_(True),
    np.arange(6, dtype=np.uint64).reshape(2, 3).T - np.uint64(1),
    np.array([1.5], ">f4"),
    np.zeros((0, 2)),
    deque([np.int8(1), (2, [3])], maxlen=4),
    defaultdict(list, {np.int64(1).item(): [np.float64(2)]}),
    Counter("aab"),
    OrderedDict(a={(1, "b"): None}),
    {1, 2},
    b"\x00\xff",
    2**100,
    float("inf"),
    torch.Size([2]),
    torch.bfloat16,
    torch.ones(2, dtype=torch.bfloat16),
    torch.ones(1).expand(3),
    torch.nn.Parameter(torch.ones(1)),
    torch.tensor([1j]).conj(),
    torch.eye(2).to_sparse(),
]


@pytest.mark.parametrize("value", VALUES, ids=lambda value: type(value).__name__)
def test_a_value_comes_back_with_its_type(value, carry, out):
    resumed = {"stale": 1}
    carry({"extra": {"value": value}}, {"extra": resumed})
    assert repr(resumed) == repr({"value": value})
    assert "value" in torch.load(Checkpoints(out).latest() / "extra.pt", weights_only=True)


def test_what_the_script_has_kept_in_a_dict_is_filled_in_place(carry):
    def make():
        return {"history": [], "nested": {"mean": torch.zeros(2), "counts": np.zeros(2)}}

    def change():
        saved["history"].append(1)
        saved["nested"]["mean"] += 2
        saved["nested"]["counts"] += 3

    saved, resumed = make(), make()
    history, mean, counts = resumed["history"], *resumed["nested"].values()
    carry({"extra": saved}, {"extra": resumed}, change)
    assert (history, mean.tolist(), counts.tolist()) == ([1], [2, 2], [3, 3])


def test_what_the_script_has_replaced_in_a_dict_is_not_overwritten(carry):
    data = torch.arange(4.0)
    saved, resumed = {"next": data[:2]}, {"next": data[:2]}
    carry({"batch": saved}, {"batch": resumed}, lambda: saved.update(next=data[2:]))
    assert (resumed["next"].tolist(), data.tolist()) == ([2, 3], [0, 1, 2, 3])


@pytest.mark.parametrize(
    ("make", "draw"),
    [
        (random.Random, lambda g: g.random()),
        (np.random.default_rng, lambda g: g.random()),
        (lambda seed: np.random.Generator(np.random.Philox(seed)), lambda g: g.random()),
        (np.random.RandomState, lambda g: g.randn()),
        (lambda seed: torch.Generator().manual_seed(seed), lambda g: torch.rand((), generator=g)),
    ],
)
def test_a_generator_carries_on(make, draw, carry):
    saved, resumed = make(1), make(2)
    carry({"rng": saved}, {"rng": resumed}, lambda: draw(saved))
    assert draw(resumed) == draw(saved)


SCHEDULERS = [
    lambda o: lr_scheduler.LambdaLR(o, lambda step: np.cos(step / 9)),
    lambda o: lr_scheduler.MultiStepLR(o, [1, 3]),
    lambda o: lr_scheduler.OneCycleLR(o, 0.1, 9),
    lambda o: lr_scheduler.CyclicLR(o, 0.1, 1, 3),
    lambda o: lr_scheduler.SequentialLR(
        o, [lr_scheduler.LinearLR(o), lr_scheduler.CosineAnnealingLR(o, 5)], [1]
    ),
]


@pytest.mark.parametrize("make_scheduler", SCHEDULERS)
def test_a_scheduler_carries_on(make_scheduler, carry):
    def make():
        optimizer = torch.optim.SGD([torch.nn.Parameter(torch.ones(1))], lr=0.5, momentum=0.9)
        return {"scheduler": make_scheduler(optimizer), "optimizer": optimizer}

    def rates(state):
        for _ in range(2):
            state["optimizer"].step()
            state["scheduler"].step()
            yield state["optimizer"].param_groups[0]["lr"]

    saved, resumed = make(), make()
    carry(saved, resumed, lambda: list(rates(saved)))
    assert list(rates(resumed)) == list(rates(saved))


def layers():
    return torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2))


def with_a_compiled_part():
    model = layers()
    model[0] = torch.compile(model[0], backend="eager")
    return model


WRAPPED = [
    layers,
    lambda: torch.compile(layers(), backend="eager"),
    lambda: torch.nn.DataParallel(torch.compile(layers(), backend="eager")),
    with_a_compiled_part,
]


@pytest.mark.parametrize(
    ("make_saved", "make_resumed"), list(zip(WRAPPED, WRAPPED[::-1], strict=True))
)
def test_a_wrapped_model_is_stored_as_the_plain_one(make_saved, make_resumed, carry, out):
    saved, resumed, plain = make_saved(), make_resumed(), layers()
    carry({"model": saved}, {"model": resumed})
    plain.load_state_dict(torch.load(Checkpoints(out).latest() / "model.pt", weights_only=True))
    weights = [next(model.parameters()).tolist() for model in (saved, resumed, plain)]
    assert weights == [weights[0]] * 3


def test_a_lazy_model_resumes(carry):
    saved, resumed = torch.nn.LazyLinear(2), torch.nn.LazyLinear(2)
    carry({"model": saved}, {"model": resumed}, lambda: saved(torch.ones(3)))
    assert torch.equal(resumed.weight, saved.weight)


def test_tied_weights_and_memory_formats_are_kept(carry, out):
    model = torch.nn.Sequential(torch.nn.Conv2d(2, 2, 3), torch.nn.Conv2d(2, 2, 3))
    model.to(memory_format=torch.channels_last)[1].weight = model[0].weight
    carry({"model": model}, {"model": model})
    stored = torch.load(Checkpoints(out).latest() / "model.pt", weights_only=True)
    assert stored["0.weight"].data_ptr() == stored["1.weight"].data_ptr()
    assert stored["0.weight"].stride() == model[0].weight.stride()


def test_an_object_that_is_put_in_later_is_the_one_saved(carry):
    saved, resumed = {"counts": {"n": 0}}, {"counts": {}}
    carry(saved, resumed, lambda: saved.update(counts={"n": 5}))
    assert resumed == {"counts": {"n": 5}}


MODEL = torch.nn.Linear(1, 1)


@pytest.mark.parametrize(
    ("state", "message"),
    [
        (MODEL, "state must give names"),
        ({}, "state must give names"),
        ({"step": 0}, r"state\['step'\] is of the type int.*into a dict"),
        ({"scaler": None}, r"state\['scaler'\] is of the type NoneType"),
        ({"model": torch.nn.Linear}, "is a class"),
        ({"model": MODEL.state_dict()}, "pass the object itself"),
        ({"optimizer": torch.optim.SGD(MODEL.parameters()).state_dict()}, "pass the object itself"),
        ({"loader": torch.utils.data.DataLoader([1])}, r"rec.batches\(loader\)"),
        ({"../model": MODEL}, "can't be the name of a file"),
        ({".model": MODEL}, "can't be the name of a file"),
        ({0: MODEL}, "can't be the name of a file"),
        ({"model": MODEL, "Model": MODEL}, "'Model' can't be the name of a file"),
    ],
)
def test_a_mistaken_state_is_refused_at_once(state, message, recorder):
    with pytest.raises((TypeError, ValueError), match=message):
        recorder(state)


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ([argparse.Namespace()], r"state\['extra'\]\['a'\]\[0\] is of the type Namespace"),
        (MODEL, "a name of its own"),
        ({MODEL.bias: 1}, "has a key that is of the type Parameter"),
        (np.array(["text"], object), "ndarray"),
    ],
)
def test_what_could_not_be_loaded_is_refused_on_entering(value, message, recorder, out):
    with pytest.raises(TypeError, match=message), recorder({"extra": {"a": value}}):
        pytest.fail("training began")
    assert list(out.iterdir()) == []


def test_a_class_that_the_script_has_allowed_is_saved(carry):
    torch.serialization.add_safe_globals([argparse.Namespace])
    try:
        resumed = {}
        carry({"extra": {"args": argparse.Namespace(lr=1)}}, {"extra": resumed})
    finally:
        torch.serialization.clear_safe_globals()
    assert resumed == {"args": argparse.Namespace(lr=1)}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"state": {"model": MODEL}}, "needs a folder"),
        ({"checkpoints": "out"}, "needs `state`"),
        ({"state": {"model": MODEL}, "checkpoints": "out", "save": print}, "not both"),
    ],
)
def test_state_and_checkpoints_go_together(arguments, message):
    with pytest.raises(TypeError, match=message):
        trainmon.Recorder(**arguments)


def test_a_save_by_the_loop_cannot_stand_in_for_the_recorders(recorder):
    with recorder({"model": MODEL}) as rec, pytest.raises(RuntimeError, match="request_checkpoint"):
        rec.saving()


def test_a_scripted_model_resumes(carry):
    saved, resumed = (torch.jit.trace(layers().eval(), torch.ones(1, 2)) for _ in range(2))
    carry({"model": saved}, {"model": resumed})
    assert torch.equal(saved(torch.ones(1, 2)), resumed(torch.ones(1, 2)))


def test_a_model_that_saves_only_a_part_of_itself_resumes_that(carry, recorder):
    def make(key="bias"):
        model = torch.nn.Linear(1, 1)
        model.state_dict = lambda: {key: model.bias.detach()}
        return model

    saved, resumed = make(), make()
    carry({"model": saved}, {"model": resumed})
    assert (resumed.bias == saved.bias, resumed.weight == saved.weight) == (True, False)
    with pytest.raises(TypeError, match="does not know"):
        recorder({"model": make("renamed")})


def test_an_optimizers_state_keeps_a_finer_dtype_than_its_parameters(carry):
    weights = [torch.nn.Parameter(torch.ones(1, dtype=torch.bfloat16)) for _ in range(2)]
    saved, resumed = (torch.optim.SGD([weight]) for weight in weights)
    saved.state[weights[0]]["master"] = torch.tensor([1.0001])
    carry({"optimizer": saved}, {"optimizer": resumed})
    assert torch.equal(resumed.state[weights[1]]["master"], torch.tensor([1.0001]))


def test_an_optimizer_with_its_parameters_in_another_order_does_not_fit(carry):
    def make(order):
        model = layers()
        return {"model": model, "optimizer": torch.optim.SGD(list(model.parameters())[::order])}

    with pytest.raises(ValueError, match=r"'optimizer'.*parameter 0 of 'model' where"):
        carry(make(1), make(-1))


@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
def test_an_optimizer_that_lists_a_parameter_twice_resumes(carry):
    def make():
        model = torch.nn.Linear(1, 1)
        return {"model": model, "optimizer": torch.optim.Adam([model.weight, *model.parameters()])}

    saved, resumed = make(), make()
    saved["model"](torch.ones(1)).backward()
    carry(saved, resumed, saved["optimizer"].step)
    assert repr(resumed["optimizer"].state_dict()) == repr(saved["optimizer"].state_dict())
