"""What agreement costs each step, beside a blocking all-reduce in each step.

Usage: torchrun --nproc-per-node 2 benchmarks/ranks.py

A step is 2 ms of matrix products. All CPU time of other threads counts against trainmon, as if they
always took it from the step.
"""

import logging
import os
import statistics
import tempfile
import time
from collections.abc import Callable

import torch
import torch.distributed as dist

import trainmon

STEPS, ROUNDS = 500, 21
MATRIX = torch.ones(128, 128)


def work(products: int) -> None:
    for _ in range(products):
        MATRIX @ MATRIX


def extra_microseconds(products: int, after_step: Callable[[], object]) -> tuple[float, float]:
    """For each step: the time outside the work, and the CPU time of all other threads."""
    dist.barrier()
    outside, others = 0.0, time.thread_time() - time.process_time()
    for _ in range(STEPS):
        work(products)
        began = time.perf_counter()
        after_step()
        outside += time.perf_counter() - began
    others += time.process_time() - time.thread_time()
    return 1e6 * outside / STEPS, 1e6 * others / STEPS


def main() -> None:
    dist.init_process_group("gloo")
    work(500)
    began = time.perf_counter()
    work(2000)
    products = torch.tensor(round(0.002 * 2000 / (time.perf_counter() - began)))
    dist.broadcast(products, 0)

    flag, blocking, ours = torch.zeros(1), [], []
    for _ in range(ROUNDS):
        blocking.append(extra_microseconds(int(products), lambda: dist.all_reduce(flag))[0])
        with trainmon.Recorder("ranks", port=0, progress=False) as rec:
            ours.append(extra_microseconds(int(products), lambda: rec.step(loss=0.5, samples=32)))
    in_step, beside = map(statistics.median, zip(*ours, strict=True))
    reduce = statistics.median(blocking)
    print(
        f"rank {dist.get_rank()}: a blocking all-reduce {reduce:.0f} µs a step; trainmon "
        f"{in_step:.0f} µs in step() and {beside:.0f} µs of CPU on its threads, "
        f"together {(in_step + beside) / reduce:.3f} of that"
    )
    dist.destroy_process_group()


if __name__ == "__main__":
    logging.getLogger("trainmon").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as os.environ["TRAINMON_DIR"]:
        main()
