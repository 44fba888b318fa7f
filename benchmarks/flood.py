"""What HTTP clients cost a loop of 1 ms steps, with a recorder, its history and its guard on.

Each figure is the loop's speed under a load over its speed without, with a 95% confidence interval.
"""

import argparse
import contextlib
import gc
import itertools
import logging
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path

import psutil
import torch
import uvicorn
from fastapi import FastAPI, Response
from http_client import Answer, fetching
from prometheus_client import generate_latest
from server_time import ServerTime
from turns import Step, Stretch, Turn, alternate, other_threads_seconds, speed, undisturbed

import trainmon

STEP_SECONDS = 0.001
PLANTED_SPEED = 0.98
WARM_UP_SECONDS = 2.0  # of unbroken load, which spends the server's savings
EIGHT = ("--clients=8", "--pause=0")
ROUTES = ("/status", "/history", "/curves", "/events", "/", "/stacks", "/missing")


def training(depth: int) -> Step:
    """Small operators, each of which lets go of the GIL, as in a loop that launches GPU kernels."""
    layers = [m for _ in range(depth) for m in (torch.nn.Linear(64, 64), torch.nn.Tanh())]
    model, inputs = torch.nn.Sequential(*layers), torch.ones(64, 64)
    optimizer = torch.optim.SGD(model.parameters(), lr=0)

    def train() -> object:
        loss = model(inputs).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss

    return train


@cache
def millisecond_of_training() -> Step:
    """With as many layers as come closest to that on this machine."""

    def distance(train: Step) -> float:
        times = []
        for _ in range(50):
            began = time.perf_counter()
            train()
            times.append(time.perf_counter() - began)
        return abs(statistics.median(times) - STEP_SECONDS)

    torch.set_num_threads(1)
    return min(map(training, range(1, 25)), key=distance)


@contextlib.contextmanager
def recorded(train: Step) -> Iterator[tuple[trainmon.Recorder, Step]]:
    options = {"total_steps": 10**12, "evaluate": lambda step: None, "port": 0, "progress": False}
    with trainmon.Recorder("flood", **options) as rec:
        batches = iter(rec.batches(itertools.count()))

        def step() -> None:
            next(batches)
            rec.step(loss=train(), samples=64)

        gc.collect()  # or the full collection that the imports have made due would fall on a turn
        yield rec, step


def keep_stepping(step: Step, seconds: float) -> None:
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        step()


@contextlib.contextmanager
def plain_fastapi() -> Iterator[str]:
    """What a user would write by hand: prometheus-client's default metrics, from a thread."""
    app = FastAPI()

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest())

    server = uvicorn.Server(uvicorn.Config(app, loop="asyncio", log_level="error"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            thread.join()


def describe(loaded: list[Turn], quiet: list[Turn]) -> str:
    def others(turns: list[Turn]) -> float:
        return sum(t.other_threads_seconds for t in turns) / sum(t.seconds for t in turns)

    step_seconds = sum(turn.seconds for turn in quiet) / sum(turn.steps for turn in quiet)
    return (
        f"{speed(loaded, quiet)}, steps of {1000 * step_seconds:.2f} ms, "
        f"other threads {others(loaded):.1%} of a core against {others(quiet):.1%}"
    )


def count(answers: list[Answer], began: float, ended: float) -> int:
    codes = [answer.code for answer in answers if began < answer.at < ended]
    if not codes or max(codes) >= 500:
        raise RuntimeError(f"the load was not what it should be: the answers were {set(codes)}")
    return len(codes)


def served(routes: list[str], options: tuple[str, ...], seconds: float, plain: bool = False) -> str:
    clock = ServerTime()
    with contextlib.ExitStack() as stack:
        stack.enter_context(clock.installed())
        rec, step = stack.enter_context(recorded(millisecond_of_training()))
        url = stack.enter_context(plain_fastapi()) if plain else rec.url
        clients = [stack.enter_context(fetching(url + r, rec.token, *options)) for r in routes]
        keep_stepping(step, WARM_UP_SECONDS)
        with clock.stopped():
            began = time.monotonic()
            loaded, quiet = alternate(step, clock.turn, seconds)
            ended = time.monotonic()
    loaded_seconds = sum(turn.seconds for turn in loaded)
    rates = " and ".join(f"{count(c, began, ended) / loaded_seconds:.1f}" for c in clients)
    return f"{describe(loaded, quiet)}, {rates} answers a second"


def unserved(loaded: Stretch, seconds: float) -> str:
    with recorded(millisecond_of_training()) as (_, step):
        keep_stepping(step, WARM_UP_SECONDS)
        return describe(*alternate(step, loaded, seconds))


def planted(step: Step) -> int:
    began = time.perf_counter()
    steps = undisturbed(step)
    end = began + (time.perf_counter() - began) / PLANTED_SPEED
    while time.perf_counter() < end:
        pass
    return steps


def clients_alone(seconds: float) -> str:
    """The clients get one answer in each loaded turn, from another process that has no work to do.

    That is more than a flood gets, so it bounds what they cost by sharing the loop's machine.
    """

    def turn(step: Step) -> int:
        os.write(server.stdin.fileno(), b".")
        return undisturbed(step)

    command = [sys.executable, Path(__file__).with_name("idle_server.py"), "8"]
    with (
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as server,
        fetching(f"{server.stdout.readline().decode().strip()}/metrics", None, *EIGHT),
        server.stdin,  # closed first, so that the clients get their last answers
    ):
        return unserved(turn, seconds)


def answer_times(seconds: float) -> str:
    """In a flood on the real clock, without turns. So its rate also checks that of `eight`."""
    loads = {
        "a scrape": ("/metrics", "--prometheus", "--pause=0.7"),
        "a POST": ("/evaluate", "--post", "--pause=0.9"),
        "the flood": ("/metrics", *EIGHT),
    }
    with recorded(millisecond_of_training()) as (rec, step), contextlib.ExitStack() as stack:
        clients = {
            name: stack.enter_context(fetching(rec.url + route, rec.token, *options))
            for name, (route, *options) in loads.items()
        }
        keep_stepping(step, WARM_UP_SECONDS)
        began, others = time.monotonic(), other_threads_seconds()
        keep_stepping(step, seconds)
        others = other_threads_seconds() - others
    figures = []
    for name, answers in clients.items():
        times = [1000 * answer.seconds for answer in answers if 0 < answer.at - began < seconds]
        figures.append(f"{name} {statistics.median(times):.0f} ms (at most {max(times):.0f})")
    rate = sum(count(answers, began, began + seconds) for answers in clients.values()) / seconds
    figures += [f"other threads {others / seconds:.1%} of a core", f"{rate:.1f} answers a second"]
    return ", ".join(figures)


# Each part has its seconds. Those that must resolve the least have the most.
PARTS: dict[str, tuple[Callable[[float], str], float]] = {
    "null": (partial(unserved, undisturbed), 30),
    "planted": (partial(unserved, planted), 30),
    "plain": (partial(served, ["/metrics"], ("--pause=0",), plain=True), 6),
    "clients": (clients_alone, 30),
    # Half of the time is quiet, so a pause of two seconds makes one scrape a loaded second.
    "scrape": (partial(served, ["/metrics"], ("--prometheus", "--pause=2")), 60),
    "one": (partial(served, ["/metrics"], ("--pause=0",)), 30),
    "eight": (partial(served, ["/metrics"], EIGHT), 30),
    "reconnecting": (partial(served, ["/metrics"], (*EIGHT, "--reconnect")), 15),
    **{route: (partial(served, [route], EIGHT), 15) for route in ROUTES},
    # Reads of the history have a thread and a budget of their own, so this spends both budgets.
    "mixed": (partial(served, ["/metrics", "/curves"], ("--clients=4", "--pause=0")), 50),
    "answers": (answer_times, 20),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)}; by default all")
    parser.add_argument("--seconds", type=float, help="for each part; four times halve an interval")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"no such part: {', '.join(sorted(unknown))}")
    logging.getLogger("trainmon").setLevel(logging.ERROR)
    millisecond_of_training()
    with tempfile.TemporaryDirectory() as os.environ["TRAINMON_DIR"]:
        for name in options.parts or PARTS:
            measure, seconds = PARTS[name]
            psutil.cpu_percent()
            figures = measure(options.seconds or seconds)
            busy = psutil.cpu_percent() / 100 * psutil.cpu_count()
            print(f"{name}: {figures}; {busy:.1f} cores busy", flush=True)


if __name__ == "__main__":
    main()
