"""What trainmon costs a training loop. Each figure is compared with another from the same run.

Usage: python benchmarks/overhead.py [step] [tensor] [latency] [memory] [start]
"""

import logging
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path

import psutil
from http_client import Answer, fetching

import trainmon

ROUNDS = 9


def recorder() -> trainmon.Recorder:
    return trainmon.Recorder("overhead", total_steps=10**12, port=0, progress=False)


def microseconds(loops: dict[str, Callable[[int], object]], steps: int) -> dict[str, float]:
    """The median time of a step. The loops take turns, so that they share the machine's moods."""
    times: dict[str, list[float]] = {name: [] for name in loops}
    for _ in range(10 * ROUNDS):
        for name, loop in loops.items():
            began = time.perf_counter()
            loop(steps)
            times[name].append(1e6 * (time.perf_counter() - began) / steps)
    return {name: statistics.median(values) for name, values in times.items()}


def record(rec: trainmon.Recorder, steps: int, loss: object = 0.5) -> None:
    for _ in rec.batches(range(steps)):
        rec.step(loss=loss, samples=32)
    rec.status()  # so that no deferred work is left out


def step() -> None:
    from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

    registry = CollectorRegistry()
    counted, samples = (Counter(name, "", registry=registry) for name in ("steps", "samples"))
    loss, seconds = Gauge("loss", "", registry=registry), Histogram("time", "", registry=registry)

    def by_hand(steps: int) -> None:
        last = time.monotonic()
        for _ in range(steps):
            now = time.monotonic()
            counted.inc()
            samples.inc(32)
            loss.set(0.5)
            seconds.observe(now - last)
            last = now

    def varying(steps: int) -> None:
        for batch in rec.batches(range(steps)):
            rec.step(loss=0.5, tokens=batch)
        rec.status()

    with recorder() as rec:
        loops = {"ours": lambda n: record(rec, n), "varying": varying, "hand": by_hand}
        ours, varied, hand = microseconds(loops, 20_000).values()
    print(f"batches() + step(): {ours:.2f} µs, {ours / hand:.2f} of by hand ({hand:.2f} µs)")
    print(f"with a count that changes at each step: {varied / hand:.2f} of by hand")


def tensor() -> None:
    import torch
    from lightning.fabric.utilities.throughput import Throughput
    from torch.utils.tensorboard import SummaryWriter

    loss = torch.ones((), requires_grad=True) * 2

    def tensorboard(steps: int) -> None:
        for step in range(steps):
            writer.add_scalar("loss", loss.detach(), step)

    def lightning(steps: int) -> None:
        throughput = Throughput()
        for step in range(1, steps + 1):
            throughput.update(time=time.monotonic(), batches=step, samples=32 * step)
            throughput.compute()

    with recorder() as rec, tempfile.TemporaryDirectory() as logs, SummaryWriter(logs) as writer:
        loops = {
            "trainmon": lambda steps: record(rec, steps, loss),
            "TensorBoard's add_scalar": tensorboard,
            "Lightning's Throughput": lightning,
        }
        times = microseconds(loops, 1000)
    print("with a tensor loss:", ", ".join(f"{name} {us:.1f} µs" for name, us in times.items()))
    ours, add_scalar, _ = times.values()
    print(f"that is {ours / add_scalar:.3f} of add_scalar")


def client(
    rec: trainmon.Recorder, route: str, *options: str
) -> AbstractContextManager[list[Answer]]:
    return fetching(f"{rec.url}{route}", rec.token, *options)


def latency() -> None:
    from flood import keep_stepping, millisecond_of_training, recorded

    def python() -> int:
        return sum(range(9999))

    for name, train in (("torch", millisecond_of_training()), ("Python", python)):
        with recorded(train) as (rec, step), client(rec, "/metrics", "--pause=0.3") as answers:
            keep_stepping(step, 40)
        cuts = statistics.quantiles([a.seconds for a in answers], n=100, method="inclusive")
        print(f"/metrics beside {name}: p50 {1e3 * cuts[49]:.0f} ms, p99 {1e3 * cuts[98]:.0f} ms")


def memory() -> None:
    """It rises and falls as the history's logs are compressed, so one reading would mislead."""
    with recorder() as rec:
        for tens in range(10):
            resident = []
            for _ in range(10):
                record(rec, 10**6)
                resident.append(psutil.Process().memory_info().rss / 2**20)
            print(
                f"up to {10 * (tens + 1)} million steps: {min(resident):.0f} to "
                f"{max(resident):.0f} MiB, {sys.getallocatedblocks()} objects"
            )


def start() -> None:
    def seconds(command: list[str | Path]) -> float:
        began = time.perf_counter()
        subprocess.run(command, check=True, capture_output=True)
        return time.perf_counter() - began

    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed package has its bytecode
    python, hide_click = [sys.executable, "-c"], "import sys; sys.modules['click'] = None"
    commands = {
        "python": [*python, ""],
        "import trainmon": [*python, "import trainmon"],
        "trainmon status": [Path(sys.executable).with_name("trainmon"), "status"],
        # httpx loads its own command line if Click, Rich and Pygments are there, as with trainmon.
        "import httpx": [*python, "import httpx"],
        "import httpx without Click": [*python, f"{hide_click}; import httpx"],
    }
    with recorder() as rec:
        record(rec, 1000)
        turns = [{name: seconds(c) for name, c in commands.items()} for _ in range(3 * ROUNDS)]
    medians = {name: statistics.median(turn[name] for turn in turns) for name in commands}
    print(", ".join(f"{name} {1000 * median:.0f} ms" for name, median in medians.items()))
    for name in ("import httpx", "import httpx without Click"):
        low, ratio, high = statistics.quantiles(t["trainmon status"] / t[name] for t in turns)
        print(f"trainmon status: {ratio:.2f} of {name} (quartiles {low:.2f} to {high:.2f})")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (step, memory, start, tensor, latency)}
    if unknown := set(sys.argv[1:]) - set(parts):
        sys.exit(f"no such benchmark: {', '.join(sorted(unknown))}\n{__doc__}")
    logging.getLogger("trainmon").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as os.environ["TRAINMON_DIR"]:
        for name in sys.argv[1:] or parts:
            parts[name]()
