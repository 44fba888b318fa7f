"""What trainmon costs a training loop. Each figure is compared with another from the same run.

Usage: python benchmarks/overhead.py [step] [tensor] [loop] [latency] [memory] [start]
"""

import contextlib
import gc
import logging
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import psutil

import trainmon

CLIENT = Path(__file__).with_name("http_client.py")
ROUNDS = 9


def recorder() -> trainmon.Recorder:
    return trainmon.Recorder("overhead", total_steps=10**12, port=0, progress=False)


def microseconds(loops: dict[str, Callable[[int], object]], steps: int) -> dict[str, float]:
    """The median time of a step. The loops take turns, so that they share the machine's moods."""
    times: dict[str, list[float]] = {name: [] for name in loops}
    for _ in range(ROUNDS):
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
        times = microseconds({"ours": lambda n: record(rec, n), "hand": by_hand}, 200_000)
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
        times = microseconds(loops, 5000)
    print("with a tensor loss:", ", ".join(f"{name} {us:.1f} µs" for name, us in times.items()))


def millisecond_of_training() -> Callable[[], object]:
    import torch

    torch.set_num_threads(1)
    layers = [m for _ in range(4) for m in (torch.nn.Linear(96, 96), torch.nn.ReLU())]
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


def steps_per_second(train: Callable[[], object], rec: trainmon.Recorder | None, seconds: float):
    began = time.perf_counter()
    for done, _ in enumerate(rec.batches(range(10**9)) if rec else range(10**9), start=1):
        loss = train()
        if rec:
            rec.step(loss=loss, samples=96)
        if (elapsed := time.perf_counter() - began) > seconds:
            return done / elapsed
    raise AssertionError


def relative_speed(train, route: str, options: list[str], pairs: int) -> tuple[float, float]:
    """The median over pairs of a bare and a recorded loop, and the slowest answer to a POST."""
    ratios, slowest_post = [], 0.0
    for _ in range(pairs):
        before = steps_per_second(train, None, 1)
        with recorder() as rec, contextlib.ExitStack() as clients:
            clients.enter_context(client(rec, route, *options))
            is_flood = "--clients=8" in options
            posts = clients.enter_context(client(rec, "/evaluate", "--post")) if is_flood else []
            steps_per_second(train, rec, 1 if is_flood else 0.1)  # spends the server's savings
            recorded = steps_per_second(train, rec, 2)
        ratios.append(2 * recorded / (before + steps_per_second(train, None, 1)))
        slowest_post = max([slowest_post, *posts])
    return statistics.median(ratios), slowest_post


def loop() -> None:
    train = millisecond_of_training()
    print(f"a bare step takes {1000 / steps_per_second(train, None, 2):.2f} ms")
    speed, _ = relative_speed(train, "/metrics", ["--pause=1"], pairs=21)
    print(f"scraped every second: {speed:.3f} of the bare loop's speed")
    for route in ("/metrics", "/status", "/history", "/", "/stacks", "/missing"):
        speed, post = relative_speed(train, route, ["--clients=8", "--pause=0"], pairs=3)
        print(f"8 clients on {route} back to back: {speed:.2f}; a POST took at most {post:.2f} s")


def latency() -> None:
    for name, train in (("torch", millisecond_of_training()), ("Python", lambda: sum(range(9999)))):
        with recorder() as rec, client(rec, "/metrics", "--pause=0.2") as seconds:
            steps_per_second(train, rec, 45)
        cuts = statistics.quantiles(seconds, n=100, method="inclusive")
        print(f"/metrics beside {name}: p50 {1e3 * cuts[49]:.0f} ms, p99 {1e3 * cuts[98]:.0f} ms")


def memory() -> None:
    with recorder() as rec:
        for more, total in ((10**6, "1 million"), (9 * 10**6, "10 million")):
            record(rec, more)
            gc.collect()
            resident = psutil.Process().memory_info().rss / 2**20
            print(f"after {total} steps: {resident:.1f} MiB, {sys.getallocatedblocks()} objects")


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
