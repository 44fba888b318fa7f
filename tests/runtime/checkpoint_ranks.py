"""Run under torchrun with two ranks: saves in several ways, and notes what came of each."""

import json
import os
import sys
import time
from concurrent.futures import Future
from datetime import timedelta
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed._tensor import Shard, distribute_tensor, init_device_mesh

from trainmon.runtime.checkpoints import Checkpoints
from trainmon.runtime.distributed import writers

root = Path(sys.argv[1])
dist.init_process_group("gloo")
rank = dist.get_rank()
outcomes = {}


def attempt(name, writer, folder=None, **options):
    try:
        result = Checkpoints(folder or root / name).save(1, writer, **options)
        published = result.result() if isinstance(result, Future) else result
        outcomes[name] = sorted(path.name for path in published.iterdir())
    except Exception as error:
        outcomes[name] = f"{type(error).__name__}: {error}"
    (root / f"rank-{rank}.json").write_text(json.dumps(outcomes))


def write_own_file(folder):
    time.sleep(0.3 * rank)
    (folder / f"rank-{rank}").touch()


def failing_on(culprit, background=False):
    def writer(folder):
        if rank != culprit:
            return write_own_file(folder)
        if not background:
            raise OSError("disk on fire")
        upload = Future()
        upload.set_exception(OSError("disk on fire"))
        return upload

    return writer


attempt("together", write_own_file)
attempt("scored", write_own_file, scalars={"rank": rank})
with mock.patch.object(Path, "rename", side_effect=OSError("not supported")):
    attempt("without rename", write_own_file)
attempt("fails on 0", failing_on(0))
attempt("fails on 1", failing_on(1))
attempt("fails in the background", failing_on(1, background=True))
attempt("unshared", write_own_file, folder=root / f"unshared-{rank}")

state = {"weights": distribute_tensor(torch.arange(8), init_device_mesh("cpu", (2,)), [Shard(0)])}
attempt("dcp", lambda folder: dcp.save(state, checkpoint_id=folder))
attempt("dcp async", lambda folder: dcp.async_save(state, checkpoint_id=folder))

if rank == 0:
    attempt("alone", write_own_file, alone=True)
    arrival_seconds, writers.ARRIVAL_SECONDS = writers.ARRIVAL_SECONDS, 0.2
    attempt("forgot alone", write_own_file)
    writers.ARRIVAL_SECONDS = arrival_seconds
dist.barrier()
time.sleep(0.3 * (rank == 0))  # rank 1 finds the id that is left from the failed attempt
attempt("after forgetting", write_own_file)


def rank_1_dies(folder):
    if rank == 1:
        os._exit(0)
    write_own_file(folder)


dist.barrier()
dist.distributed_c10d._get_default_store().set_timeout(timedelta(seconds=3))
attempt("dead rank", rank_1_dies)
os._exit(0)
