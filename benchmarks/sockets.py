"""How many sockets a Recorder adds to each of many real ranks, and whether they stop at one step.

Usage: python benchmarks/sockets.py [RANKS]

The ranks are forked from this process, so that they share the memory that torch takes.
"""

import logging
import multiprocessing
import os
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import torch.distributed as dist

from trainmon import Recorder


def count_sockets() -> int:
    count = 0
    for descriptor in Path("/proc/self/fd").iterdir():
        with suppress(FileNotFoundError):  # the one that listed the folder
            count += str(descriptor.readlink()).startswith("socket:")
    return count


def run(rank: int, size: int, folder: str) -> tuple[int, list[int]]:
    """Returns the sockets that were added, and the steps that were saved."""
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=size)
    dist.barrier()
    before, saves = count_sockets(), []
    with Recorder("sockets", serve=False, progress=False, save=saves.append) as rec:
        added = count_sockets() - before
        for batch in rec.batches(range(10**6)):
            time.sleep(0.05)
            if (rank, batch) == (size - 1, 20):
                rec.request_stop()
            rec.step()
    dist.barrier()
    return added, saves


def main(size: int) -> None:
    logging.getLogger("trainmon").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(TRAINMON_DIR=folder, GLOO_SOCKET_IFNAME="lo")
        with multiprocessing.get_context("fork").Pool(size) as pool:
            results = pool.starmap(run, [(rank, size, folder) for rank in range(size)], 1)
    added, saves = zip(*results, strict=True)
    print(f"rank 0 of {size} has {added[0]} more sockets inside the Recorder")
    for count, ranks in sorted(Counter(added[1:]).items()):
        print(f"{ranks} of the others have {count} more")
    print(f"the last rank asked to stop, and the ranks saved at: {set(map(tuple, saves))}")


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 32)
