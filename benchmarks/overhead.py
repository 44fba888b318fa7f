"""What trainmon costs a training loop. Each figure is compared with another from the same run.

Usage: python benchmarks/overhead.py [step] [tensor] [loop] [latency] [memory] [start]
"""

import contextlib
import logging
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import psutil

import trainmon

CLIENT = Path(__file__).with_name("http_client.py")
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

    with recorder() as rec:
        times = microseconds({"ours": lambda n: record(rec, n), "hand": by_hand}, 20_000)
    ours, hand = times.values()
    print(f"batches() + step(): {ours:.2f} µs, {ours / hand:.2f} of by hand ({hand:.2f} µs)")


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


def millisecond_of_training() -> Callable[[], object]:
    import torch

    torch.set_num_threads(1)
    layers = [m for _ in range(2) for m in (torch.nn.Linear(96, 96), torch.nn.ReLU())]
    model, inputs = torch.nn.Sequential(*layers), torch.ones(96, 96)
    optimizer = torch.optim.SGD(model.parameters(), lr=0)

    def train() -> object:
        loss = model(inputs).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss

    return train


@contextlib.contextmanager
def client(rec: trainmon.Recorder, route: str, *options: str) -> Iterator[list[float]]:
    """Fetches from another process while entered. The list then holds the time of each answer."""
    command = [sys.executable, CLIENT, f"{rec.url}{route}", *options]
    environment = os.environ | {"TRAINMON_TOKEN": rec.token or ""}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, env=environment, text=True, **pipes) as process:
        process.stdout.readline()
        seconds: list[float] = []
        yield seconds
        seconds += map(float, process.communicate()[0].split())


class Pace(NamedTuple):
    steps_per_second: float
    running_share: float  # of the wall time; unlike the speed, it ignores the processor's moods


def pace(train: Callable[[], object], rec: trainmon.Recorder | None, seconds: float) -> Pace:
    began, cpu_began, done = time.perf_counter(), time.thread_time(), 0
    for _ in rec.batches(range(10**9)) if rec else range(10**9):
        loss = train()
        done += 1
        if rec:
            rec.step(loss=loss, samples=96)
        if (elapsed := time.perf_counter() - began) > seconds:
            break
    return Pace(done / elapsed, (time.thread_time() - cpu_began) / elapsed)


def compare(train: Callable[[], object], route: str, *, flood: bool, pairs: int) -> str:
    """Medians over recorded stretches, each beside a bare one before and after it."""
    speeds, shares, posts = [], [], []
    after = pace(train, None, 0.5)
    for _ in range(pairs):
        with recorder() as rec, contextlib.ExitStack() as clients:
            options = ["--clients=8", "--pause=0"] if flood else ["--pause=1"]
            clients.enter_context(client(rec, route, *options))
            answers = clients.enter_context(client(rec, "/evaluate", "--post")) if flood else []
            pace(train, rec, 1.2)  # past the first answer, and the server's savings
            recorded = pace(train, rec, 1)
        before, after = after, pace(train, None, 0.5)
        for ratios, ours, *bare in zip((speeds, shares), recorded, before, after, strict=True):
            ratios.append(ours / statistics.mean(bare))
        posts += answers
    low, speed, high = statistics.quantiles(speeds, n=4)
    return (
        f"{speed:.3f} of the bare speed (quartiles {low:.2f} to {high:.2f}), "
        f"{statistics.median(shares):.3f} of its running time"
    ) + (f"; a POST took at most {max(posts):.2f} s" if flood else "")


def loop() -> None:
    train = millisecond_of_training()
    print(f"a bare step takes {1000 / pace(train, None, 2).steps_per_second:.2f} ms")
    print("scraped every second:", compare(train, "/metrics", flood=False, pairs=25))
    for route in ("/metrics", "/status", "/history", "/", "/stacks", "/missing"):
        print(f"8 clients on {route}:", compare(train, route, flood=True, pairs=7))


def latency() -> None:
    for name, train in (("torch", millisecond_of_training()), ("Python", lambda: sum(range(9999)))):
        with recorder() as rec, client(rec, "/metrics", "--pause=0.3") as seconds:
            pace(train, rec, 40)
        cuts = statistics.quantiles(seconds, n=100, method="inclusive")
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
    def seconds(*command: str | Path) -> float:
        times = []
        for _ in range(ROUNDS):
            began = time.perf_counter()
            subprocess.run(command, check=True, capture_output=True)
            times.append(time.perf_counter() - began)
        return statistics.median(times)

    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed package has its bytecode
    bare, imported = (seconds(sys.executable, "-c", code) for code in ("", "import trainmon"))
    print(f"import trainmon: {1000 * (imported - bare):.0f} ms over Python's {1000 * bare:.0f} ms")
    with recorder():
        status = seconds(Path(sys.executable).with_name("trainmon"), "status")
    print(f"trainmon status: {status:.2f} s")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (step, memory, start, tensor, loop, latency)}
    if unknown := set(sys.argv[1:]) - set(parts):
        sys.exit(f"no such benchmark: {', '.join(sorted(unknown))}\n{__doc__}")
    logging.getLogger("trainmon").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as os.environ["TRAINMON_DIR"]:
        for name in sys.argv[1:] or parts:
            parts[name]()
