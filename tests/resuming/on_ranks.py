"""Runs jobs of real ranks one after another, each forked from this process, which imports once.

It reads one job a line, as the JSON of `train`'s arguments, and answers with each rank's result.
"""

import json
import logging
import multiprocessing
import os
import signal
import sys
import tempfile
import time
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import torch
import torch.distributed as dist
import torch.distributed.checkpoint.state_dict
from torch.distributed import fsdp
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.utils.data import DataLoader, DistributedSampler
from torchdata.stateful_dataloader import StatefulDataLoader

import trainmon.resuming.loop
from tests.resuming.scripts import WithoutTrainmon
from trainmon.runtime.checkpoints import disk

DATA = torch.linspace(-1, 1, 36 * 4).view(36, 4)


def build(kind, size, is_random):
    torch.manual_seed(0)
    middle = [torch.nn.BatchNorm1d(7), torch.nn.Dropout()] if is_random else []
    model = torch.nn.Sequential(torch.nn.Linear(4, 7), *middle, torch.nn.Linear(7, 2, bias=False))
    if kind in ("fsdp", "stages", "wrapped"):
        shape = (2, size // 2) if kind == "stages" else (size,)  # each stage has a model of its own
        mesh = dist.init_device_mesh("cpu", shape, mesh_dim_names=("stage", "data")[-len(shape) :])
        mesh = mesh["data"]
        fsdp.fully_shard(model[0], mesh=mesh)
        fsdp.fully_shard(model, mesh=mesh)
    elif kind != "plain":
        options = {"static_graph": kind == "static", "gradient_as_bucket_view": kind == "inner"}
        model = torch.nn.parallel.DistributedDataParallel(model, broadcast_buffers=False, **options)
    if kind == "zero":
        return model, ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, lr=0.05)
    return model, torch.optim.AdamW(model.parameters(), lr=0.05)


def train(rank, size, kind, folder=None, stop_at=None, is_random=True, every=1, **options):
    """Each step sees the same twelve items, on any number of ranks."""
    model, optimizer = build(kind, size, is_random)
    torch.manual_seed(rank)
    own, seen = {"rank": rank, "batches": 0}, []
    loader = (StatefulDataLoader if options.get("stateful") else DataLoader)(
        DATA, 12 // size, sampler=DistributedSampler(DATA, size, rank, shuffle=False)
    )
    state = {"model": model, "optimizer": optimizer, "own": own}
    if kind == "inner":
        state["model"] = model.module
    if kind == "wrapped":
        methods = {name: getattr(optimizer, name) for name in ("state_dict", "load_state_dict")}
        state["optimizer"] = SimpleNamespace(**methods)
    if options.get("is_unshared"):
        folder, disk.APPEARING_SECONDS = f"{folder}/{rank}", 0.1
    state["bank"] = {"scores": (bank := torch.zeros(100_000))}
    if options.get("unfit_rank") == rank:
        own["bad"] = object()
    settings = {"total_epochs": 4, "save_every": options.get("save_every"), "serve": False}
    if folder:
        checkpoints = trainmon.Checkpoints(folder, keep=2, best=options.get("best"))
        recorder = trainmon.Recorder(state=state, checkpoints=checkpoints, **settings)
    with recorder if folder else nullcontext(WithoutTrainmon(**settings)) as rec:
        for epoch in rec.epochs():
            for batch in rec.batches(loader):
                seen += batch[:, 0].tolist()
                (model(batch) - batch[:, :2]).square().mean().backward()
                own["batches"] += 1
                bank[1] += rank
                if own["batches"] == options.get("raise_at"):
                    raise ZeroDivisionError
                if own["batches"] == stop_at and rank == size - 1:
                    signal.raise_signal(options.get("signal", signal.SIGTERM))
                if own["batches"] % every == 0:
                    optimizer.step()
                    optimizer.zero_grad(set_to_none=kind != "inner")
                    if stop_at and own["batches"] >= stop_at:
                        time.sleep(0.3)  # or the run could end before the ranks have agreed
                    rec.step()
            if options.get("best") and rank == 0:
                rec.record(score=abs(epoch - 1))
    tensors = model.state_dict().values()
    whole = [getattr(t, "full_tensor", lambda t=t: t)().flatten().float() for t in tensors]
    own["bank"] = bank.sum().item()
    return {"weights": torch.cat(whole).tolist(), "own": own, "seen": seen, "next": draw()}


def draw():
    return torch.rand(()).item()


def run_rank(rank, scratch, size, **job):
    lines = []
    handler = logging.Handler()
    handler.emit = lambda record: lines.append(record.getMessage())
    logging.basicConfig(level=logging.INFO, handlers=[handler])
    if job["kind"] != "plain":
        dist.init_process_group("gloo", f"file://{scratch}/store", world_size=size, rank=rank)
    try:
        result = train(rank, size, **job)
    except BaseException as error:
        result = {"error": f"{type(error).__name__}: {error}"}
    Path(scratch, str(rank)).write_text(json.dumps(result | {"log": lines}))
    if dist.is_initialized():
        dist.barrier()


def main():
    torch.set_num_threads(1)
    torch.optim.SGD([torch.zeros(1)])  # its first use imports the compiler
    fork = multiprocessing.get_context("fork")
    for line in os.fdopen(os.dup(0)):
        job = json.loads(line)
        with tempfile.TemporaryDirectory() as scratch:
            ranks = range(job["size"])
            processes = [
                fork.Process(target=run_rank, args=(r, scratch), kwargs=job) for r in ranks
            ]
            for process in processes:
                process.start()
            for process in processes:
                process.join()
            results = [json.loads(Path(scratch, str(rank)).read_text()) for rank in ranks]
        print(json.dumps(results), file=sys.stdout, flush=True)


if __name__ == "__main__":
    main()
