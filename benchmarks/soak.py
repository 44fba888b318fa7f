"""Trains under scrapes and requests, and checks that memory, threads and descriptors stay flat.

Usage: python benchmarks/soak.py [SECONDS]   (default: 1200)
"""

import contextlib
import itertools
import logging
import os
import sys
import tempfile
import time
from pathlib import Path

import psutil
from overhead import client

import trainmon

SAMPLES = 10
MEMORY_GROWTH_ALLOWED_MIB = 4


def soak(folder: Path, seconds: float) -> list[tuple[float, int, int]]:
    checkpoints, process, samples = trainmon.Checkpoints(folder), psutil.Process(), []
    rec = trainmon.Recorder(
        "soak",
        total_steps=10**12,
        save=lambda step: checkpoints.save(step, lambda to: (to / "weights").write_text("0")),
        evaluate=lambda step: {"score": 1 / step},
        save_every="5s",
        port=0,
        progress=False,
    )
    with rec, contextlib.ExitStack() as clients:
        for route in ("/metrics", "/status", "/history", "/stacks", "/missing"):
            clients.enter_context(client(rec, route, "--pause=0.5"))
        for route in ("/checkpoint", "/evaluate"):
            clients.enter_context(client(rec, route, "--post", "--pause=0.2"))
        began = time.monotonic()
        for _ in rec.batches(itertools.count()):
            time.sleep(0.001)
            rec.step(loss=0.5, samples=32)
            if time.monotonic() - began > seconds * (len(samples) + 1) / SAMPLES:
                memory = process.memory_info()
                # Without the libraries' code, which the kernel loads and drops as it sees fit.
                mebibytes = (memory.rss - memory.shared) / 2**20
                samples.append((mebibytes, process.num_threads(), process.num_fds()))
                print("{:.1f} MiB, {} threads, {} descriptors".format(*samples[-1]), flush=True)
                if len(samples) == SAMPLES:
                    break
    counters = rec.status().counters
    print(f"{counters.steps} steps, {sum(counters.checkpoints.values())} saves")
    return samples


if __name__ == "__main__":
    logging.getLogger("trainmon").setLevel(logging.WARNING)
    with tempfile.TemporaryDirectory() as os.environ["TRAINMON_DIR"]:
        seconds = float(sys.argv[1]) if sys.argv[1:] else 1200
        samples = soak(Path(os.environ["TRAINMON_DIR"], "checkpoints"), seconds)
    # The least of several, since a sample may catch a file that is open for a moment.
    early, late = (
        [min(c) for c in zip(*part, strict=True)] for part in (samples[2:5], samples[-3:])
    )
    is_flat = (
        late[0] - early[0] < MEMORY_GROWTH_ALLOWED_MIB
        and late[1] <= early[1]
        and late[2] <= early[2]
    )
    sys.exit(0 if is_flat else "something grew")
