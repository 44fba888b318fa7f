"""How long training waits for one save: with `state=`, with torch.save, and with async_save.

    python benchmarks/saving.py [--gigabytes 1] [--repeats 5] [--threads 1] [--folder DIR]

A transformer trains with AdamW on the CPU, and the three ways take turns at saving both. Each ends
with its files flushed to the disk. The figures are medians, without the first turn's.

    call_seconds        Inside the call that saves, which for `state=` is step()
    afterwards_seconds  Inside trainmon from then until the next iteration begins, and in those
                        that run while it writes
    wait_seconds        The sum of those two. `wait_ratio` is that over torch.save's
    first_wait_seconds  That of the first turn
    slowdown_seconds    How much longer the steps take in all while the write goes on, than as many
                        just before it. They share memory and the GIL with the writer
    cost_ratio          The wait and the slowdown, over those of torch.save
    complete_seconds    From the call until a step ends with the checkpoint complete
    peak_memory_ratio   The most resident memory beyond training's own, over the state's size. It
                        is the largest of all turns, and counts what is kept between them
"""

import argparse
import itertools
import json
import os
import re
import shutil
import statistics
import tempfile
from pathlib import Path
from time import perf_counter

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn

from trainmon import Checkpoints, Recorder

TARGET_WAIT_RATIO = 0.35
WIDTH, QUIET_STEPS = 512, 3
LAYER_BYTES = 12 * WIDTH**2 * 3 * 4  # the weights and AdamW's two moments, in float32


class Training:
    """A loop that is turned by hand, so that trainmon's share of each iteration can be timed."""

    def __init__(self, gigabytes):
        layers = range(max(1, round(gigabytes * 1e9 / LAYER_BYTES)))
        self.model = nn.Sequential(
            *(nn.TransformerEncoderLayer(WIDTH, 8, 4 * WIDTH) for _ in layers)
        )
        self.optimizer = torch.optim.AdamW(self.model.parameters())

    def compute(self):
        began = perf_counter()
        self.optimizer.zero_grad(set_to_none=False)  # so that its own memory stays level
        self.model(torch.randn(8, 1, WIDTH)).square().mean().backward()
        self.optimizer.step()
        return perf_counter() - began

    def state_dict(self):
        return {"model": self.model.state_dict(), "optimizer": self.optimizer.state_dict()}

    def tensors(self):
        moments = (tensor for each in self.optimizer.state.values() for tensor in each.values())
        return [*self.model.parameters(), *moments]


# Each way starts a save, and returns a function that tells whether it is complete.


def with_torch_save(training, rec, folder):
    with (folder / "state.pt").open("wb") as file:
        torch.save(training.state_dict(), file)
        file.flush()
        os.fsync(file.fileno())
    return lambda: True


def with_state(training, rec, folder):
    step = rec.status().step + 1
    rec.request_checkpoint()

    def is_complete():
        status = rec.status()
        if status.counters.checkpoint_failures:
            raise RuntimeError("the save has failed")
        return status.last_checkpoint is not None and status.last_checkpoint.step == step

    return is_complete


def with_async_save(training, rec, folder):
    future = dcp.async_save(training.state_dict(), checkpoint_id=folder)
    return lambda: future.done() and bool(future.result())


WAYS = {"torch_save": with_torch_save, "state": with_state, "async_save": with_async_save}


def measure(way, training, rec, batches, folder):
    def iterate():
        """The seconds in the model, and those in trainmon."""
        computed = training.compute()
        return computed, timed(rec.step) + timed(lambda: next(batches))

    reset_peak_memory()
    quiet_seconds = statistics.median(iterate()[0] for _ in range(QUIET_STEPS))
    training.compute()
    quiet_bytes = memory_bytes("VmHWM")

    began = perf_counter()
    is_complete = way(training, rec, folder)
    rec.step()
    call = perf_counter() - began
    afterwards, slowdown, steps = timed(lambda: next(batches)), 0.0, 0
    while not is_complete():
        computed, waited = iterate()
        afterwards, slowdown = afterwards + waited, slowdown + computed - quiet_seconds
        steps += 1
    return {
        "call_seconds": call,
        "afterwards_seconds": afterwards,
        "wait_seconds": call + afterwards,
        "slowdown_seconds": slowdown,
        "cost_seconds": call + afterwards + slowdown,
        "complete_seconds": perf_counter() - began,
        "quiet_step_seconds": quiet_seconds,
        "steps_while_writing": steps,
        "peak_memory_bytes": memory_bytes("VmHWM") - quiet_bytes,
    }


def timed(action):
    began = perf_counter()
    action()
    return perf_counter() - began


def reset_peak_memory():
    """Linux keeps this process's exact peak, where sampling would miss it and slow the steps."""
    Path("/proc/self/clear_refs").write_text("5")


def memory_bytes(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def take_turns(training, folder, repeats):
    turns = {name: [] for name in WAYS}
    before_bytes = memory_bytes("VmRSS")
    with Recorder(
        "saving",
        state={"model": training.model, "optimizer": training.optimizer},
        checkpoints=Checkpoints(folder / "state", keep=1),
        port=0,
        progress=False,
    ) as rec:
        batches = rec.batches(itertools.count())
        next(batches)
        for _ in range(2 * QUIET_STEPS):  # meanwhile, trainmon sets the copy's memory aside
            training.compute()
            rec.step()
            next(batches)
        set_aside_bytes = memory_bytes("VmRSS") - before_bytes
        for _, (name, way) in itertools.product(range(1 + repeats), WAYS.items()):
            (scratch := folder / "scratch").mkdir()
            turns[name].append(measure(way, training, rec, batches, scratch))
            shutil.rmtree(scratch)
        rec.request_stop(save=False)
        rec.step()
    for turn in turns["state"]:
        turn["peak_memory_bytes"] += set_aside_bytes
    return turns


def summarize(turns, state_bytes):
    medians = {
        name: {key: statistics.median(turn[key] for turn in each[1:]) for key in each[0]}
        for name, each in turns.items()
    }
    report, baseline = {}, medians["torch_save"]
    for name, median in medians.items():
        waits = [turn["wait_seconds"] for turn in turns[name][1:]]
        figures = median | {
            "first_wait_seconds": turns[name][0]["wait_seconds"],
            "shortest_wait_seconds": min(waits),
            "longest_wait_seconds": max(waits),
            "wait_ratio": median["wait_seconds"] / baseline["wait_seconds"],
            "cost_ratio": median["cost_seconds"] / baseline["cost_seconds"],
            "peak_memory_ratio": max(t["peak_memory_bytes"] for t in turns[name]) / state_bytes,
        }
        del figures["peak_memory_bytes"]
        report[name] = {key: round(value, 3) for key, value in figures.items()}
    return report


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--gigabytes", type=float, default=1.0, help="the size of the state")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--threads", type=int, default=1, help="torch's, for training and copying")
    parser.add_argument("--folder", help="on the disk to measure; by default the temporary one")
    arguments = parser.parse_args()
    if arguments.repeats < 1:
        parser.error("--repeats must be at least 1")
    torch.set_num_threads(arguments.threads)
    # Some versions of async_save need a process group, even in one process.
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    training = Training(arguments.gigabytes)
    training.compute()  # AdamW makes its state in the first step
    state_bytes = sum(tensor.nbytes for tensor in training.tensors())

    with tempfile.TemporaryDirectory(dir=arguments.folder) as name:
        os.environ["TRAINMON_DIR"] = f"{name}/runs"
        report = summarize(take_turns(training, Path(name), arguments.repeats), state_bytes)
    dist.destroy_process_group()
    setting = {
        "state_bytes": state_bytes,
        "tensors": len(training.tensors()),
        "threads": torch.get_num_threads(),
        "repeats": arguments.repeats,
    }
    verdict = {"meets_target": report["state"]["wait_ratio"] <= TARGET_WAIT_RATIO}
    print(json.dumps(setting | report | verdict, indent=2))


if __name__ == "__main__":
    main()
