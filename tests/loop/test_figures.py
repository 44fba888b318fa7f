import dataclasses
import gc
import json
import math
import pickle
import random
import threading
import weakref

import numpy as np
import pytest
import torch

import trainmon
from trainmon.core.status import STEP_BUCKETS_SECONDS


def test_accumulated_micro_batches_make_one_step(recorder, clock):
    with recorder(total_steps=100) as rec:
        for index, _ in enumerate(rec.batches(range(80)), start=1):
            clock.advance(0.25)
            if index % 4 == 0:
                rec.step(samples=32, tokens=1000)
        status = rec.status()
    assert (status.step, status.seconds_per_step, status.eta_seconds) == (20, 1, pytest.approx(80))
    assert (status.samples_per_second, status.tokens_per_second) == (32, 1000)


def test_warm_up_is_left_out_also_after_a_resume(recorder, train):
    state = None
    for _ in range(2):
        with recorder(total_steps=1000) as rec:
            if state:
                rec.load_state_dict(state)
            train(rec, 1, seconds=120)
            assert rec.status().eta_seconds is None
            train(rec, 10)
            assert rec.status().eta_seconds == pytest.approx(1000 - rec.status().step, rel=0.05)
            state = rec.state_dict()


def test_the_eta_counts_evaluations_to_come_and_the_window_does_not(recorder, train, action):
    with recorder(total_steps=1000, evaluate=action(30), eval_every="100 steps") as rec:
        train(rec, 500)
        assert (rec.status().seconds_per_step, rec.status().eta_seconds) == (1, pytest.approx(650))


def test_the_window_moves(recorder, train):
    with recorder(window=20) as rec:
        train(rec, 50, seconds=100, samples=1)
        for seconds in range(1, 21):
            train(rec, 1, seconds=seconds, samples=21)
        status = rec.status()
    times = status.step_p50_seconds, status.step_p95_seconds, status.step_max_seconds
    assert (status.seconds_per_step, times, status.samples_per_second) == (10.5, (10, 19, 20), 2)


def test_the_histogram_holds_every_step_however_they_are_folded(recorder, train):
    durations = [2**-12] * 3000 + [2**-6] * 500 + [4096]
    with recorder() as rec:
        for seconds in durations:
            train(rec, 1, seconds=seconds)
    counters = rec.status().counters
    assert counters.step_buckets == tuple(
        sum(seconds <= bound for seconds in durations) for bound in STEP_BUCKETS_SECONDS
    )
    assert (counters.steps, counters.step_seconds) == (3501, sum(durations))


def test_the_phases_add_up_and_never_fall(recorder, clock, action):
    seen = []

    def pass_time(seconds):
        clock.advance(seconds)
        seen.append(rec.status())

    def loader():
        for batch in range(4):
            pass_time(2)
            yield batch

    settings = {"save": action(7), "evaluate": action(11), "eval_every": "1 epoch"}
    rec = recorder(total_epochs=2, **settings)
    pass_time(5)
    with rec:
        pass_time(8)
        for _ in rec.epochs():
            for _ in rec.batches(loader()):
                pass_time(3)
                rec.step()
            pass_time(1)
    status = rec.status()
    assert status.phase_seconds == {
        "startup": 13, "data": 16, "compute": 24, "evaluate": 22, "save": 7, "other": 2
    }  # fmt: skip
    assert (status.elapsed_seconds, status.seconds_per_step) == (clock.now, 5)
    assert [s.phase for s in seen[:4]] == ["startup", "startup", "data", "compute"]
    assert [sum(s.phase_seconds.values()) for s in seen[:4]] == [5, 13, 15, 18]
    for phase in status.phase_seconds:
        series = [s.phase_seconds[phase] for s in [*seen, status]]
        assert series == sorted(series)


def test_what_is_unknown_is_none(recorder):
    status = recorder().status()
    unknown = "seconds_per_step samples_per_second tokens eta_seconds last_checkpoint goodput_ratio"
    assert [getattr(status, name) for name in unknown.split()] == [None] * 6


def test_mfu_needs_both_the_work_and_the_peak(recorder, train):
    for settings, mfu in [
        ({"flops_per_token": 6e9, "peak_flops": 12e12}, 0.5),
        ({"flops_per_sample": 3e11, "peak_flops": 12e12}, 0.25),
        ({"flops_per_token": 6e9}, None),
    ]:
        with recorder(**settings) as rec:
            train(rec, 2, samples=10, tokens=1000)
        assert rec.status().mfu_ratio == mfu


def test_numbers_of_every_kind(recorder, train):
    values = {
        "int": 3,
        "numpy": np.float32(0.5),
        "array": np.array([2.0]),
        "tensor": torch.tensor([[1.5]], dtype=torch.bfloat16),
        "flag": True,
        "inf": -math.inf,
        "self": 1.0,
    }
    with recorder() as rec:
        rec.step(samples=np.int64(4), tokens=torch.tensor(9), skipped=None, **values)
        rec.record(**{"val/top 1": math.nan})
    status = rec.status()
    assert (status.samples, status.tokens) == (4, 9)
    assert json.loads(json.dumps(status.to_json(), allow_nan=False))["scalars"] == {
        "int": 3, "numpy": 0.5, "array": 2, "tensor": 1.5, "flag": 1, "inf": "-Infinity",
        "self": 1, "val/top 1": "NaN",
    }  # fmt: skip


def test_a_loss_keeps_no_graph(recorder, train):
    class Node(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.activations = activations
            return x.sum()

    activations = torch.ones(3)
    held = weakref.ref(activations)
    with recorder() as rec:
        train(rec, 1)
        rec.step(loss=Node.apply(torch.ones(2, requires_grad=True)))
        activations = None
        gc.collect()
        assert held() is None
        assert rec.status().scalars == {"loss": 2}


def test_a_tensor_is_read_rarely_and_only_by_the_training_thread(recorder, train):
    readers = []

    class Watched(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, *arguments, **options):
            if function.__name__ in ("item", "tolist", "__float__"):
                readers.append(threading.current_thread())
            return super().__torch_function__(function, *arguments, **options)

    with recorder() as rec:
        for step in range(1000):
            train(rec, 1, seconds=0.001, loss=torch.tensor(float(step)).as_subclass(Watched))
        other = threading.Thread(target=rec.status)
        other.start()
        other.join()
        assert rec.status().scalars == {"loss": 999}
    assert trainmon.history("test")["loss"].tolist() == list(range(1000))
    assert 1 < len(readers) < 6
    assert set(readers) == {threading.current_thread()}


@pytest.mark.parametrize("make", [torch.ones, lambda size: torch.nn.Parameter(torch.ones(size))])
def test_a_tensor_may_be_changed_in_place_afterwards(recorder, make):
    with recorder() as rec:
        for _ in range(3):
            rec.step(loss=(running := make(1)), tokens=running)
            running.data.zero_()
    assert (rec.status().scalars, rec.status().tokens) == ({"loss": 1}, 3)


def test_scalars_past_the_cap_are_dropped_with_one_warning(recorder, warnings):
    with recorder() as rec:
        rec.step(loss=1.0, **{f"layer {n}": 0.0 for n in range(300)})
        rec.step(loss=2.0, late=1.0)
    scalars = rec.status().scalars
    assert (len(scalars), scalars["loss"], len(warnings())) == (100, 2, 1)


def test_odd_scores_cost_a_warning_and_not_the_run(recorder, train, action, warnings):
    evaluate = action(result={"accuracy": 0.9, "report": "text"})
    with recorder(evaluate=evaluate, eval_every="1 step") as rec:
        train(rec, 3)
    assert (rec.status().scalars, len(warnings())) == ({"accuracy": 0.9}, 1)


def test_a_status_is_immutable_and_portable(recorder, train):
    with recorder() as rec:
        train(rec, 1, loss=1.0)
        status = rec.status()
        train(rec, 1, loss=2.0)
    with pytest.raises(dataclasses.FrozenInstanceError):
        status.step = 5
    with pytest.raises(TypeError):
        status.scalars["loss"] = 0
    assert pickle.loads(pickle.dumps(status)) == status
    assert dataclasses.asdict(status)["scalars"] == {"loss": 1}


def test_a_reader_on_another_thread_loses_no_step(recorder, train):
    done = threading.Event()

    def read():
        while not done.is_set():
            rec.status()

    with recorder() as rec:
        reader = threading.Thread(target=read)
        reader.start()
        train(rec, 50_000, seconds=2**-16, samples=3)
        done.set()
        reader.join()
    assert (rec.status().counters.steps, rec.status().samples) == (50_000, 150_000)


@pytest.mark.parametrize("read_every", [1, 3, 7, 1000])
def test_counts_that_repeat_change_or_are_left_out_all_add_up(recorder, clock, read_every):
    generator = random.Random(read_every)
    given = [generator.choice([None, 0, 8, 8, 8, 4096]) for _ in range(200)]
    with recorder(window=10, log_every="off") as rec:
        for step, count in enumerate(given, 1):
            clock.advance(0.01)
            rec.step(samples=count, tokens=5)
            if step % read_every == 0:
                rec.status()
    status = rec.status()
    assert (status.samples, status.tokens) == (sum(filter(None, given)), 1000)
    assert status.samples_per_second == pytest.approx(10 * sum(filter(None, given[-10:])))
