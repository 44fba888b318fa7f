import random
import threading
from itertools import pairwise

import pytest
import torch

from tests.device.simulation import Gpu, Loader
from trainmon.runtime.device.starvation import MAX_PENDING


@pytest.fixture
def train(clock, gpu):
    def loop(rec, batches, wait, work, *, syncs=False, accumulation=1):
        waits = wait if callable(wait) else lambda index: wait
        for index in rec.batches(Loader(clock, batches, waits)):
            gpu.launch(work)
            if syncs:
                gpu.drain()
            if (index + 1) % accumulation == 0:
                rec.step()
        return rec.status()

    return loop


@pytest.mark.parametrize("work", [0.002, 0.1, 5])
def test_a_wait_behind_the_gpus_work_starves_nothing(recorder, train, work):
    with recorder() as rec:
        status = train(rec, 300, 0.8 * work, work)
    assert status.phase_seconds["data"] > 0.75 * status.elapsed_seconds
    assert status.device_starved_ratio == 0


@pytest.mark.parametrize(("syncs", "share"), [(False, 2 / 3), (True, 3 / 4)])
def test_a_slow_loader_starves_the_gpu_for_what_its_work_does_not_hide(
    recorder, train, syncs, share
):
    with recorder() as rec:
        status = train(rec, 100, 0.3, 0.1, syncs=syncs)
    assert status.device_starved_ratio == pytest.approx(share, abs=0.01)


@pytest.mark.parametrize("accumulation", [1, 4])
@pytest.mark.parametrize(
    "wait",
    [
        lambda index: 0.001,
        lambda index: 0.008 * (index % 4 == 0),
        lambda index: 0.02 * (index % 20 == 7),
        lambda index: 1.0 * (index % 1000 == 500),
    ],
    ids=["every batch", "four workers", "twenty workers", "a new shard"],
)
@pytest.mark.slow
def test_quick_steps_are_sampled_fairly_whatever_the_rhythm(
    recorder, train, gpu, clock, wait, accumulation
):
    with recorder() as rec:
        status = train(rec, 20_000, wait, 0.001, syncs=True, accumulation=accumulation)
    assert status.device_starved_ratio == pytest.approx(gpu.idle_seconds / clock(), abs=0.04)
    assert 5 < gpu.readings / clock() < 110


def test_the_start_of_each_epoch_counts(recorder, train):
    with recorder(total_epochs=30) as rec:
        for _ in rec.epochs():
            status = train(rec, 100, lambda index: 0.1 * (index == 0), 0.001, syncs=True)
    assert status.device_starved_ratio == pytest.approx(0.5, abs=0.01)


def test_the_sums_cover_every_step_and_no_share_of_them_exceeds_one(recorder, clock, gpu):
    with recorder() as rec:
        sums = []
        for _ in rec.batches(Loader(clock, 5000, lambda index: 0.001)):
            rec.step()
            sums.append(rec._run.device_time)
    for earlier, later in pairwise(sums):
        starved = later.starved_seconds - earlier.starved_seconds
        assert 0 <= starved <= later.seconds - earlier.seconds + 1e-9
    assert sums[-1].seconds == pytest.approx(0.001 * sums[-1].steps, abs=0.002)
    assert sums[-1].starved_seconds > 4.4


def test_saves_and_evaluations_are_left_out(recorder, train, gpu, clock):
    def evaluate(step):
        for _ in rec.batches(Loader(clock, 3, lambda index: 5)):
            gpu.launch(1)
        gpu.drain()

    every = {"save_every": "7 steps", "eval_every": "10 steps"}
    with recorder(save=lambda step: clock.advance(20), evaluate=evaluate, **every) as rec:
        status = train(rec, 100, 0.1, 0.1, syncs=True)
    assert status.counters.evaluations == 10
    assert status.device_starved_ratio == pytest.approx(0.5, abs=0.01)


def test_the_share_follows_a_loader_that_recovers(recorder, train):
    with recorder() as rec:
        status = train(rec, 3000, lambda index: 0.3 * (index < 1500), 0.1, syncs=True)
    assert status.device_starved_ratio < 0.03


def test_watching_draws_no_random_number(recorder, train):
    before = random.getstate()
    with recorder() as rec:
        assert train(rec, 500, 0.001, 0.001, syncs=True).device_starved_ratio
    assert random.getstate() == before


def test_a_gpu_that_hangs_costs_a_bounded_number_of_events(recorder, gpu, clock):
    gpu.launch(10**6)
    with recorder(log=lambda status: None, log_every="3 steps") as rec:
        for _ in rec.batches(Loader(clock, 500, lambda index: 0.1)):
            rec.step()
        assert MAX_PENDING <= len(gpu.events) <= 2 * MAX_PENDING + 1
    assert not gpu.events


def test_no_event_is_touched_while_a_graph_is_captured(recorder, gpu, clock):
    with recorder(log=lambda status: None, log_every="1 step") as rec:
        for index in rec.batches(Loader(clock, 30, lambda index: 0.1)):
            gpu.launch(0.1)
            gpu.drain()
            gpu.is_capturing = 10 <= index < 13
            rec.step()
    assert rec.status().device_starved_ratio == pytest.approx(0.5, abs=0.02)


def test_no_event_is_touched_by_another_thread_or_a_forked_child(recorder, gpu, clock, monkeypatch):
    with recorder() as rec:
        for index in rec.batches(Loader(clock, 9, lambda index: 0.1)):
            gpu.launch(1)
            rec.step()
            if index == 3:
                gpu.drain()
                readings = gpu.readings
                reader = threading.Thread(target=rec.status)
                reader.start()
                reader.join()
                monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)  # as after a fork
    assert gpu.readings == readings


def test_a_model_on_another_device_than_the_current_is_found(recorder, clock, monkeypatch):
    gpu = Gpu(clock, monkeypatch.setattr, index=1)
    gpu.allocated[0] = 512
    with recorder(flops_per_token=156e12) as rec:
        for _ in rec.batches(Loader(clock, 20, lambda index: 1)):
            gpu.launch(0.25)
            rec.step(tokens=1)
    status = rec.status()
    assert status.device_starved_ratio == pytest.approx(0.75, abs=0.02)
    assert (status.device_allocated_bytes, status.mfu_ratio) == (2**30, 0.5)


def test_a_gpu_that_holds_no_tensor_is_left_alone_until_it_does(recorder, train, gpu):
    gpu.allocated.clear()
    with recorder() as rec:
        assert train(rec, 50, 1, 0.5).device_starved_ratio is None
        assert not gpu.events
        assert "trainmon-nvml" not in {thread.name for thread in threading.enumerate()}
        gpu.allocated[0] = 1
        assert train(rec, 50, 1, 0.5).device_starved_ratio == pytest.approx(0.5, abs=0.02)


def test_a_loop_without_batches_has_no_share(recorder, gpu):
    with recorder(total_steps=50, log=lambda status: None, log_every="5 steps") as rec:
        for _ in rec.steps():
            gpu.launch(1)
            rec.step()
    assert rec.status().device_starved_ratio is None


def test_an_error_ends_the_timing_with_one_warning(recorder, train, gpu, warnings):
    with recorder() as rec:
        assert train(rec, 10, 1, 0.5).device_starved_ratio
        gpu.fault = RuntimeError("CUDA error: unknown")
        status = train(rec, 100, 1, 0.5)
    assert (status.step, status.device_starved_ratio) == (110, None)
    [warning] = [text for text in warnings() if "GPU" in text]  # the other is of the waits
    assert "no longer timing the GPU: RuntimeError('CUDA error: unknown')" in warning
