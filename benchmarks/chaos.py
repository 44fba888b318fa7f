"""Hits the demo with SIGTERM and SIGKILL at seeded random moments, and counts what was lost.

    python benchmarks/chaos.py [--rounds 100] [--seed 0]

Each round resumes the same run and signals its whole process group, loader workers included. A
hook on the optimizer counts the finished steps, so the truth comes from neither trainmon nor the
checkpoint. Rounds are forked from a process that has done the slow imports, to save time.
"""

import argparse
import importlib
import json
import multiprocessing
import os
import random
import signal
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from trainmon import Checkpoints
from trainmon.cli import demo_data
from trainmon.cli.main import main as trainmon_command

SAVE_EVERY_STEPS = 5
PATIENCE_SECONDS = 120
TEXT_BYTES = 30_000  # an epoch is 26 steps, so signals meet the ends of epochs too
SLOW_IMPORTS = ["torch._dynamo", "trainmon.cli.demo_training", "trainmon.server.thread"]

fork = multiprocessing.get_context("fork")


class Demo:
    """One `trainmon demo` in a process group of its own."""

    def __init__(self, folder, output, steps):
        self._log = folder / "log"
        self._finished = fork.RawValue("q")
        self._ready = fork.Event()
        options = {
            "data": folder / "text",
            "output": output,
            "steps": steps,
            "save-every": f"{SAVE_EVERY_STEPS} steps",
            "eval-every": "1 epoch",
        }
        self._process = fork.Process(target=self._run, args=[options])
        self._process.start()
        self._ready.wait()

    def _run(self, options):
        os.setsid()
        os.dup2(os.open(self._log, os.O_WRONLY | os.O_CREAT | os.O_TRUNC), 2)
        register_optimizer_step_post_hook(self._count_step)
        sys.argv = ["trainmon", "demo", *(f"--{name}={value}" for name, value in options.items())]
        self._ready.set()
        trainmon_command()

    def _count_step(self, *_):
        self._finished.value += 1

    @property
    def finished_steps(self):
        return self._finished.value

    def wait_for_first_step(self):
        if not wait_until(lambda: self.finished_steps or self._process.exitcode is not None):
            self.send(signal.SIGKILL)
        if not self.finished_steps:
            sys.exit(f"the demo did not start:\n{self.log()}")

    def send(self, number):
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, number)

    def end(self, seconds=PATIENCE_SECONDS):
        """The exit code, or None if the demo hung or left a worker behind."""
        if wait_until(lambda: not (self._process.is_alive() or self._group_lives()), seconds):
            return self._process.exitcode
        self.send(signal.SIGKILL)
        return None

    def log(self):
        return self._log.read_text()

    def _group_lives(self):
        for process in psutil.process_iter():
            with suppress(ProcessLookupError, psutil.NoSuchProcess):
                in_group = os.getpgid(process.pid) == self._process.pid
                if in_group and process.status() != psutil.STATUS_ZOMBIE:
                    return True
        return False


def wait_until(condition, seconds=PATIENCE_SECONDS):
    deadline = time.monotonic() + seconds
    while not (met := condition()) and time.monotonic() < deadline:
        time.sleep(0.005)
    return met


def latest_state(output):
    """The optimizer's own step count and the weights. Raises if the checkpoint does not load."""
    latest = Checkpoints(output).latest()
    if latest is None:
        return 0, {}
    state = torch.load(latest / "state.pt", weights_only=True)
    return int(state["optimizer"]["state"][0]["step"]), state["model"]


def same_weights(ours, theirs):
    return ours.keys() == theirs.keys() and all(torch.equal(ours[k], theirs[k]) for k in ours)


def play_round(folder, number, chance):
    """Returns what happened, as counts."""
    output = folder / "hit"
    start, _ = latest_state(output)
    demo = Demo(folder, output, steps=10**9)
    if chance.random() < 0.8:  # the other rounds aim at the start-up
        demo.wait_for_first_step()
    time.sleep(chance.uniform(0, 0.6))
    demo.send(number)
    sent = time.monotonic()
    exit_code = demo.end()
    exit_seconds = time.monotonic() - sent

    lost = start + demo.finished_steps - latest_state(output)[0]
    if number == signal.SIGTERM:
        # Before the recorder is entered, SIGTERM just kills, and there is nothing to lose.
        sound = lost == 0 and exit_code in ([75] if demo.finished_steps else [75, -number])
    else:
        sound = 0 <= lost <= SAVE_EVERY_STEPS and exit_code == -number
    if not sound:
        print(f"{number.name}: exit {exit_code}, {lost} steps lost\n{demo.log()}", file=sys.stderr)
    counts = {
        "rounds": 1,
        "faulty_rounds": int(not sound),
        "before_the_first_step": int(not demo.finished_steps),
        "steps_finished": demo.finished_steps,
        "steps_lost": lost,
    }
    return counts, exit_seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=100, help="for each of the two signals")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    chance = random.Random(arguments.seed)
    signals = [signal.SIGTERM, signal.SIGKILL] * arguments.rounds
    chance.shuffle(signals)
    for module in SLOW_IMPORTS:
        importlib.import_module(module)
    torch.set_num_threads(1)  # a pool of threads would not survive the fork

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "text").write_bytes(demo_data.read_text(None)[:TEXT_BYTES])
        os.environ.update(
            TRAINMON_DIR=str(folder / "runs"), TRAINMON_PORT="0", CUDA_VISIBLE_DEVICES=""
        )
        tallies = {"SIGTERM": Counter(), "SIGKILL": Counter()}
        leftovers, slowest_exit_seconds = set(), 0.0
        for number in signals:
            counts, exit_seconds = play_round(folder, number, chance)
            new_leftovers = set(folder.glob("hit/.trainmon-partial-*")) - leftovers
            leftovers |= new_leftovers
            tallies[number.name].update(counts, left_a_partial_save=int(bool(new_leftovers)))
            if number == signal.SIGTERM:
                slowest_exit_seconds = max(slowest_exit_seconds, exit_seconds)

        steps, weights = latest_state(folder / "hit")
        Demo(folder, folder / "undisturbed", steps).end(PATIENCE_SECONDS + steps)
        identical = steps > 0 and same_weights(weights, latest_state(folder / "undisturbed")[1])

    summary = {
        "slowest_exit_after_sigterm_seconds": round(slowest_exit_seconds, 2),
        "final_step": steps,
        "same_weights_as_an_undisturbed_run": identical,
    }
    print(json.dumps(tallies | summary, indent=2))
    sys.exit(not identical or any(tally["faulty_rounds"] for tally in tallies.values()))


if __name__ == "__main__":
    main()
