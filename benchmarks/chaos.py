"""Hits a training script with SIGTERM and SIGKILL at seeded random moments, and checks its weights.

    python benchmarks/chaos.py [--rounds 500] [--seed 0]

Each round resumes a run and signals its whole process group, loader workers included. A fifth of
the rounds belong to a second run on two DDP ranks, and half of those signal one rank alone.

The truth comes from neither trainmon nor its checkpoints: a hook on the optimizer writes down each
finished step with a hash of the weights. At the end, the same loop runs without trainmon, and every
hash must equal that loop's. The exit code is 1 after any difference, any step lost to a SIGTERM,
any hang and any damaged checkpoint. Rounds are forked from a process that has done the imports.
"""

import argparse
import faulthandler
import gc
import hashlib
import importlib
import itertools
import json
import multiprocessing
import os
import random
import signal
import sys
import tempfile
import time
import zipfile
from collections import Counter
from contextlib import suppress
from multiprocessing.connection import wait
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, Dataset, TensorDataset

from trainmon import Checkpoints, Recorder

BATCH_SIZE, EPOCH_STEPS = 8, 12  # short, so that signals meet evaluations and new workers too
SAVE_EVERY_STEPS = 5
SHARE_ON_TWO_RANKS, SHARE_AT_START_UP = 0.2, 0.25
LONGEST_TRAINING_SECONDS = 0.25  # of a round
PATIENCE_SECONDS = 60
SHOW_STACKS = signal.SIGPROF  # one that neither trainmon nor torch handles
SLOW_IMPORTS = ["torch._dynamo", "trainmon.resuming.loop", "trainmon.server.thread"]

fork = multiprocessing.get_context("fork")


class Noisy(Dataset):
    """Its workers draw from the generators of Python, NumPy and torch."""

    def __init__(self):
        self._inputs = torch.randn(EPOCH_STEPS * BATCH_SIZE, 8)

    def __len__(self):
        return len(self._inputs)

    def __getitem__(self, index):
        inputs = self._inputs[index]
        noise = torch.randn(8) + random.gauss(0, 1) + np.random.normal()
        return inputs + 0.1 * noise, inputs.sin().sum(0, keepdim=True)


class Job:
    """What the loops with and without trainmon have in common."""

    def __init__(self, rank, journal):
        for seed in (random.seed, np.random.seed, torch.manual_seed):
            seed(rank)  # so each rank has data and random numbers of its own
        self.loader = DataLoader(Noisy(), BATCH_SIZE, shuffle=True, num_workers=2)
        inputs = torch.randn(3 * BATCH_SIZE, 8)
        held_out = TensorDataset(inputs, inputs.sin().sum(1, keepdim=True))
        # It shuffles, so an evaluation that is left out or repeated changes the weights.
        self.held_out = DataLoader(held_out, BATCH_SIZE, shuffle=True)
        self.model = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Dropout(0.2), nn.Linear(32, 1))
        is_parallel = dist.is_initialized()
        self.replica = (
            nn.parallel.DistributedDataParallel(self.model) if is_parallel else self.model
        )
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 1e-2)
        # It cycles: one that decayed would freeze the weights, and hide any later fault.
        self.scheduler = torch.optim.lr_scheduler.LambdaLR(
            self.optimizer, lambda n: 1 / (1 + n % 7)
        )
        self._journal = journal.open("ab", buffering=0)  # so that SIGKILL loses no line
        self.optimizer.register_step_post_hook(self._note_step)

    def train_step(self, inputs, targets):
        scale = 1 + 0.1 * (random.random() - np.random.random())
        loss = nn.functional.mse_loss(self.replica(scale * inputs), targets)
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        return loss

    @torch.no_grad()
    def evaluate(self, batches):
        self.model.eval()
        losses = [nn.functional.mse_loss(self.model(x), y) for x, y in batches]
        self.model.train()
        return {"eval_loss": torch.stack(losses).mean()}

    def _note_step(self, *_):
        step = step_of(self.optimizer.state_dict())
        self._journal.write(f"{step} {hash_of(self.model.state_dict())}\n".encode())


def with_trainmon(job, folder):
    with Recorder(
        total_epochs=10**6,
        state={"model": job.replica, "optimizer": job.optimizer, "scheduler": job.scheduler},
        checkpoints=Checkpoints(folder, best="min eval_loss"),
        evaluate=lambda step: job.evaluate(rec.batches(job.held_out)),
        save_every=f"{SAVE_EVERY_STEPS} steps",
        eval_every="1 epoch",
    ) as rec:
        for _ in rec.epochs():
            for inputs, targets in rec.batches(job.loader):
                rec.step(loss=job.train_step(inputs, targets))
            job.scheduler.step()
    sys.exit(rec.exit_code)


def without_trainmon(job, steps):
    for _ in range(-(-steps // EPOCH_STEPS)):
        for inputs, targets in job.loader:
            job.train_step(inputs, targets)
        job.scheduler.step()
        job.evaluate(job.held_out)


def step_of(optimizer_state):
    return int(optimizer_state["state"][0]["step"]) if optimizer_state["state"] else 0


def hash_of(weights):
    values = torch.cat([tensor.flatten() for tensor in weights.values()])
    if not values.isfinite().all():
        raise FloatingPointError("weights that are not finite would be equal whatever happened")
    return hashlib.sha256(values.numpy().tobytes()).hexdigest()[:16]


class Launch:
    """One start of the script. As under torchrun, each rank leads a process group."""

    def __init__(self, folder, ranks, loop, argument):
        self._log, self._store = folder / "log", folder / "store"
        self._journals = [folder / f"journal-{rank}" for rank in range(ranks)]
        self._store.unlink(missing_ok=True)
        for path in (self._log, *self._journals):
            path.write_bytes(b"")
        self._processes = []
        for rank in range(ranks):
            process = fork.Process(target=self._run, args=[rank, ranks, loop, argument])
            process.start()
            os.setpgid(process.pid, process.pid)
            self._processes.append(process)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.send(signal.SIGKILL)
        for process in self._processes:
            process.join()
            process.close()

    def _run(self, rank, ranks, loop, argument):
        os.setpgid(0, 0)  # the parent does too, as either may come first
        log = os.open(self._log, os.O_WRONLY | os.O_APPEND)
        os.dup2(log, 1)
        os.dup2(log, 2)
        faulthandler.register(SHOW_STACKS)
        if ranks > 1:
            dist.init_process_group("gloo", self._store.as_uri(), rank=rank, world_size=ranks)
        loop(Job(rank, self._journals[rank]), argument)
        if ranks > 1:
            dist.barrier()  # or a rank could close a connection that the other still reads

    def has_stepped(self):
        return self._journals[0].stat().st_size > 0

    def exit_codes(self):
        return [process.exitcode for process in self._processes]

    def has_ended(self):
        return not self._alive()

    def has_failed(self):
        return any(code not in (None, 0, 75) for code in self.exit_codes())

    def send(self, number, rank=None):
        for process in self._alive():
            if rank is None or process is self._processes[rank]:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, number)

    def end(self, seconds=PATIENCE_SECONDS):
        """Whether every rank and worker has exited in time."""
        if wait_until(lambda: self.has_ended() or self.has_failed(), seconds):
            self.send(signal.SIGTERM)  # as torchrun does once a rank has failed
            if wait_until(lambda: self.has_ended() and None not in self.exit_codes()):
                return True
        self.send(SHOW_STACKS)
        time.sleep(1)
        return False

    def steps(self):
        """For each rank, the steps that it has finished, each with the hash of its weights."""
        lines = (map(str.split, path.read_text().splitlines()) for path in self._journals)
        return [[(int(step), weights) for step, weights in each] for each in lines]

    def log(self):
        return self._log.read_text()

    def _alive(self):
        """A rank's workers inherit its sentinel, which is ready only once they are gone too."""
        return [process for process in self._processes if not wait([process.sentinel], 0)]


def wait_until(condition, seconds=PATIENCE_SECONDS):
    deadline = time.monotonic() + seconds
    while not (met := condition()) and time.monotonic() < deadline:
        time.sleep(0.003)
    return met


class Blow(NamedTuple):
    number: signal.Signals
    ranks: int
    victim: int | None  # None for every rank
    is_at_start_up: bool
    moment: float  # from 0 to 1, within the start-up or the training


def plan(rounds, chance):
    """The shares are exact, so that even a few rounds have two ranks and a start-up."""
    blows = []
    for number in (signal.SIGTERM, signal.SIGKILL):
        on_two = round(SHARE_ON_TWO_RANKS * rounds)
        victims = itertools.cycle([None, 0, None, 1])
        for ranks, count in ((1, rounds - on_two), (2, on_two)):
            early = chance.sample(range(count), round(SHARE_AT_START_UP * count + 0.01))
            for index in range(count):
                victim = next(victims) if ranks > 1 else None
                blows.append(Blow(number, ranks, victim, index in early, chance.random()))
    chance.shuffle(blows)
    return blows


class Run:
    """One folder of checkpoints, and all that has happened to it."""

    def __init__(self, folder, ranks):
        folder.mkdir()
        self.tallies = {"SIGTERM": Counter(), "SIGKILL": Counter()}
        self.faults = 0
        self._folder, self._ranks, self._output = folder, ranks, folder / "checkpoints"
        self._saved_step = 0
        self._start_up_seconds = 0.2  # of the last round that took a step
        self._seen = []  # a round, a step and the hash of its weights
        self._known = set()  # what lay in the folder after the last round

    def play(self, title, blow):
        with Launch(self._folder, self._ranks, with_trainmon, self._output) as launch:
            faults = self._strike(launch, blow)
            sent = time.monotonic()
            if not launch.end():
                faults.append("it hung")
            exit_seconds, codes = time.monotonic() - sent, launch.exit_codes()
        steps, start, before = launch.steps(), self._saved_step, self._known
        self._seen += [(title, *step) for step in itertools.chain(*steps)]
        self._known = set(self._output.glob("*"))
        faults += self._read_checkpoints(title, self._known - before)

        finished = max(map(len, steps))
        lost = start + finished - self._saved_step
        if any(step != start + n for each in steps for n, (step, _) in enumerate(each, 1)):
            faults.append(f"it did not go on from step {start}")
        if not 0 <= lost <= finished or (lost and blow.number == signal.SIGTERM):
            faults.append(f"it lost {lost} of {finished} steps")
        if not self._is_due_exit(blow, codes, has_stepped=finished > 0):
            faults.append(f"it exited with {codes}")
        if "not bit for bit" in launch.log():
            faults.append("it called its resume inexact")
        if faults:
            self._report(f"{title}, {blow}: {'; '.join(faults)}\n{launch.log()}")

        tally = self.tallies[blow.number.name]
        tally.update(
            rounds=1,
            faulty_rounds=int(bool(faults)),
            to_one_rank_alone=int(blow.victim is not None),
            before_the_first_step=int(not finished),
            left_a_partial_save=int(any("partial" in path.name for path in self._known - before)),
            steps_finished=finished,
            steps_lost=lost,
        )
        tally["most_steps_lost"] = max(tally["most_steps_lost"], lost)
        tally["slowest_exit_seconds"] = max(tally["slowest_exit_seconds"], round(exit_seconds, 2))

    def compare(self):
        """Runs the loop without trainmon, and returns the whole report."""
        last = max((step for _, step, _ in self._seen), default=0)
        with Launch(self._folder, self._ranks, without_trainmon, last) as launch:
            if not launch.end(PATIENCE_SECONDS + last) or any(launch.exit_codes()):
                self._report(f"the loop without trainmon failed:\n{launch.log()}")
        truth = dict(launch.steps()[0])
        if len(set(truth.values())) < len(truth):
            self._report("the weights stopped changing, so equal ones prove nothing")
        wrong = [(title, step) for title, step, weights in self._seen if truth.get(step) != weights]
        if wrong:
            self._report("{}: the weights first differ at step {}".format(*wrong[0]))
        elif not self._saved_step:
            self._report("no step was saved, so no resume was compared")
        return self.tallies | {
            "final_step": self._saved_step,
            "same_weights_as_without_trainmon": bool(self._saved_step) and not wrong,
        }

    def _strike(self, launch, blow):
        began, faults = time.monotonic(), []
        if blow.is_at_start_up:
            time.sleep(blow.moment * self._start_up_seconds)
        else:
            wait_until(lambda: launch.has_stepped() or launch.has_failed())
            if launch.has_stepped():
                self._start_up_seconds = time.monotonic() - began
            else:
                faults.append("it took no step")
            time.sleep(blow.moment * LONGEST_TRAINING_SECONDS)
        if any(code is not None for code in launch.exit_codes()):
            faults.append("it ended before the signal")
        launch.send(blow.number, blow.victim)
        return faults

    def _is_due_exit(self, blow, codes, *, has_stepped):
        if blow.number == signal.SIGKILL:
            return -signal.SIGKILL in codes
        # Until the recorder is entered SIGTERM just kills, and the other rank may fail of that.
        return set(codes) == {75} or (not has_stepped and -signal.SIGTERM in codes)

    def _read_checkpoints(self, title, new):
        """Opens each new one with plain torch, notes its weights, and returns what is damaged."""
        faults = []
        for checkpoint in (path for path in new if path.name.startswith("step-")):
            try:
                self._seen.append((f"{title}, {checkpoint.name}", *self._read(checkpoint)))
            except Exception as error:
                faults.append(f"{checkpoint.name} is damaged: {error!r}")
        self._seen = [seen for seen in self._seen if seen[1]]  # no hook has seen step 0
        if not faults:
            latest = Checkpoints(self._output).latest()
            self._saved_step = self._read(latest)[0] if latest else 0
        return faults

    def _read(self, checkpoint):
        if "damaged" in checkpoint.name:
            raise ValueError("a resume has set it apart")
        parts = [f"trainmon/rank-{rank}" for rank in range(self._ranks)]
        stored = {}
        for name in ("model", "optimizer", "scheduler", *parts):
            with zipfile.ZipFile(path := checkpoint / f"{name}.pt") as archive:
                if archive.testzip():
                    raise ValueError(f"{path.name} has a wrong checksum")
            stored[name] = torch.load(path, weights_only=True)
        return step_of(stored["optimizer"]), hash_of(stored["model"])

    def _report(self, fault):
        self.faults += 1
        print(f"{self._folder.name}: {fault}", file=sys.stderr, flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=500, help="for each of the two signals")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    blows = plan(arguments.rounds, random.Random(arguments.seed))
    os.environ.update(TRAINMON_PORT="0", CUDA_VISIBLE_DEVICES="", GLOO_SOCKET_IFNAME="lo")
    for module in SLOW_IMPORTS:
        importlib.import_module(module)
    torch.set_num_threads(1)  # a pool of threads would not survive the fork
    gc.freeze()  # or each child's first collection would copy the whole heap

    with tempfile.TemporaryDirectory() as name:
        tempfile.tempdir = name  # for what killed workers leave behind
        os.environ["TRAINMON_DIR"] = f"{name}/runs"
        names = {blow.ranks: "one_rank" if blow.ranks == 1 else "two_ranks" for blow in blows}
        runs = {ranks: Run(Path(name, names[ranks]), ranks) for ranks in sorted(names)}
        for index, blow in enumerate(blows, 1):
            runs[blow.ranks].play(f"round {index}", blow)
        report = {names[ranks]: run.compare() for ranks, run in runs.items()}
    print(json.dumps(report, indent=2))
    sys.exit(any(run.faults for run in runs.values()))


if __name__ == "__main__":
    main()
