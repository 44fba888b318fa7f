"""Needs a CUDA device, so `make test` leaves it out. Run it with `make test-gpu`."""

import subprocess
import sys
import threading

import pytest
import torch

from tests.demo_support import latest, status, steps_in
from tests.support import eventually, free_port
from trainmon import Recorder, history


def keep_the_device_busy():
    """Queues about two seconds of work. Returns an event that tells when it is done."""
    torch.cuda._sleep(4 * 10**9)
    return torch.cuda.current_stream().record_event()


def seen_by_another_thread(rec):
    seen = []
    thread = threading.Thread(target=lambda: seen.append(rec.status()))
    thread.start()
    thread.join()
    return seen[0]


def test_a_step_never_waits_for_the_device(clock):
    loss, tokens = torch.ones((), device="cuda"), torch.tensor(7, device="cuda")
    with Recorder(clock=clock, log_every="5 steps", progress=False) as rec:
        for _ in range(50):  # the first pinned buffers are allocated, which may wait
            rec.step(loss=loss * 1, tokens=tokens)
        torch.cuda.synchronize()
        done = keep_the_device_busy()
        torch.cuda.set_sync_debug_mode("error")
        for step in range(20):
            clock.advance(1)
            rec.step(loss=loss * step, tokens=tokens)
        torch.cuda.set_sync_debug_mode("default")
        assert not done.query()
        assert (rec.status().scalars, rec.status().tokens) == ({"loss": 19}, 7 * 70)
    assert history(rec.status().run_id)["loss"].tolist() == [1] * 50 + list(range(20))


def test_a_loss_reaches_other_threads_while_training_goes_on(clock):
    def step_and_look():
        clock.advance(1)
        rec.step(loss=torch.full((), 2.5, device="cuda"))
        return seen_by_another_thread(rec).scalars

    with Recorder(clock=clock) as rec:
        assert eventually(step_and_look) == {"loss": 2.5}


def test_values_from_a_cuda_graph_are_those_of_their_step(clock):
    @torch.compile(mode="reduce-overhead")
    def forward(inputs):
        return inputs.mean(), inputs.sum()

    with Recorder(clock=clock) as rec:
        for step in range(1, 7):  # the graph is warmed up, recorded, and then replayed
            torch.compiler.cudagraph_mark_step_begin()
            loss, tokens = forward(torch.full((4,), float(step), device="cuda"))
            rec.step(tokens=tokens, **{f"loss {step}": loss})
        torch.compiler.cudagraph_mark_step_begin()
        forward(torch.zeros(4, device="cuda"))
        assert rec.status().scalars == {f"loss {step}": step for step in range(1, 7)}
        assert rec.status().tokens == 4 * 21


def test_memory_and_mfu(clock):
    held = torch.empty(2**28, dtype=torch.uint8, device="cuda")
    with Recorder(clock=clock, flops_per_token=1e9, peak_flops=1e12) as rec:
        clock.advance(1)
        rec.step(tokens=400)
        status = seen_by_another_thread(rec)
    assert len(held) <= status.device_allocated_bytes == torch.cuda.memory_allocated()
    assert status.device_reserved_bytes == torch.cuda.memory_reserved()
    assert status.mfu_ratio == 0.4


def test_a_recorder_does_not_start_cuda():
    script = """
import torch, trainmon
with trainmon.Recorder() as rec:
    rec.step(loss=torch.ones(()))
assert not torch.cuda.is_initialized() and rec.status().device_allocated_bytes is None
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


NCCL_RANK = """
import signal, torch, torch.distributed as dist, trainmon
torch.cuda.set_device(dist.get_node_local_rank() % torch.cuda.device_count())
torch.set_default_device("cuda")
dist.init_process_group("nccl")
saves = []
with trainmon.Recorder(total_steps=10**6, save=saves.append) as rec:
    for batch in rec.batches(iter(range(10**6))):
        rec.step(loss=torch.ones(()), tokens=torch.tensor(3))
        if (batch, dist.get_rank()) == (20, 1):
            signal.raise_signal(signal.SIGTERM)
status = rec.status()
assert (status.stop_reason, saves, status.tokens) == ("signal", [status.step], 6 * status.step)
assert dist.group.WORLD._get_sequence_number_for_group() == 0
"""


@pytest.fixture
def torchrun():
    def run(size, *command):
        address = ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
        launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={size}"]
        return subprocess.run([*launcher, *address, *command]).returncode

    return run


def test_nccl_ranks_agree_with_no_collective_of_ours_on_their_group(torchrun):
    assert torchrun(2, "--no-python", sys.executable, "-c", NCCL_RANK) == 0


def test_the_demo_trains_and_resumes_under_nccl(torchrun, tmp_path):
    for steps in (50, 100):
        assert (
            torchrun(1, "-m", "trainmon", "demo", f"--steps={steps}", f"--output={tmp_path}") == 0
        )
    assert (steps_in(latest(tmp_path)), status()["restarts"]) == (100, 1)
