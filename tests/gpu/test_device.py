"""Needs a CUDA device that nothing else uses, so `make test` leaves it out."""

import time

import pytest
import torch

from trainmon import Recorder

SECONDS = 45  # long enough for a finding to open


def train(wait_seconds, cycles):
    """Each batch takes the host so long to fetch, and the GPU so many clock cycles to work on."""

    def loader():
        end = time.monotonic() + SECONDS
        while time.monotonic() < end:
            time.sleep(wait_seconds)
            yield torch.ones(8)

    weights = torch.zeros(8, device="cuda")
    with Recorder(serve=False, progress=False) as rec:
        for batch in rec.batches(loader()):
            weights += batch.cuda()  # which waits for the step before, as most loops do
            torch.cuda._sleep(cycles)
            rec.step()
            status = rec.status()
    return status, {finding.kind for finding in status.findings}


def test_a_gpu_bound_loop_is_not_input_bound_though_its_host_waits():
    status, findings = train(0.06, 2 * 10**8)  # at least 0.07 s, at any clock rate up to 2.8 GHz
    assert status.phase_seconds["data"] > 0.3 * SECONDS
    assert status.device_starved_ratio < 0.05
    assert status.device_utilization_ratio > 0.9
    assert 10 < status.device_power_watts < 2000
    assert 5 < status.device_temperature_celsius < 110
    assert 0.2 < status.device_clock_ratio < 1.2
    assert status.device_throttle_reasons is not None
    assert status.counters.allocator_retries is not None
    assert "input_bound" not in findings


def test_an_input_bound_loop_starves_the_gpu():
    status, findings = train(0.1, 10**7)
    assert status.device_starved_ratio > 0.6
    assert status.device_utilization_ratio < 0.5
    assert "input_bound" in findings


def test_a_graph_is_captured_across_steps_and_fetches():
    count, graph = torch.zeros((), device="cuda"), torch.cuda.CUDAGraph()

    def take(steps):
        for _ in range(steps):
            next(batches)
            count.add_(1)
            time.sleep(0.03)
            rec.step()

    with Recorder(serve=False, progress=False) as rec:
        batches = rec.batches(range(100))
        take(5)
        with torch.cuda.graph(graph):
            take(3)
        graph.replay()
        take(5)
    assert count.item() == 13
    assert rec.status().device_starved_ratio is not None
    assert not [event for event in rec.status().events if event.kind == "warning"]


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_model_on_the_second_gpu_is_found():
    held = torch.empty(2**30, dtype=torch.uint8, device="cuda:1")
    with Recorder(serve=False, progress=False) as rec:
        rec.step()
    assert rec.status().device_allocated_bytes >= len(held)
