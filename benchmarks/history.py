"""A long run's history: its bytes, and how soon its page is drawn, beside TensorBoard's.

Usage: python benchmarks/history.py [STEPS ...]    (default: 1000000 10000000)

A real recorder takes the steps, with 20 scalars of 32 bits that each have a spike of one step.
`trainmon ui` serves the run to Chromium. TensorBoard gets the same steps as one event each, which
is smaller and quicker for it than the 20 events that `add_scalar` would write.
"""

import contextlib
import logging
import os
import shutil
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import httpx
import numpy as np
from playwright.sync_api import sync_playwright
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary.writer.record_writer import RecordWriter

import trainmon
from trainmon.runs.find import find_history

NAMES = ["loss", *(f"metric_{number}" for number in range(1, 20))]
SPIKE = 99.0
BLOCK = 10_000
ROUNDS = 5

# True once the browser has painted every chart, and each one's range reaches the spike.
ALL_DRAWN = f"""async () => {{
    const drawn = () => [...document.querySelectorAll("[data-kind=scalar] [role=img]")]
        .filter((plot) => / to {SPIKE:g}(\\.0*)?$/.test(plot.getAttribute("aria-label"))).length;
    while (drawn() < {len(NAMES)}) await new Promise(requestAnimationFrame);
    await new Promise((painted) => requestAnimationFrame(() => setTimeout(painted)));
    return performance.now() / 1000;
}}"""


def spike_steps(steps: int) -> list[int]:
    return np.random.default_rng(1).integers(1, steps, len(NAMES)).tolist()


def rows(steps: int) -> Iterator[dict[str, float]]:
    """Noisy curves that fall, which compress no better than real ones."""
    noise = np.random.default_rng(0)
    for first in range(1, steps + 1, BLOCK):
        numbers = np.arange(first, min(first + BLOCK, steps + 1))[:, None]
        block = (1 + 9 * numbers**-0.3) * noise.lognormal(0, 0.1, (len(numbers), len(NAMES)))
        block[numbers == spike_steps(steps)] = SPIKE
        yield from (dict(zip(NAMES, row, strict=True)) for row in block.astype("f4").tolist())


def megabytes(folder: Path) -> float:
    return sum(path.stat().st_size for path in folder.rglob("*.*") if path.is_file()) / 1e6


@contextlib.contextmanager
def serving(*command: str | Path) -> Iterator[str]:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    arguments = [sys.executable, "-m", *command, "--host", "127.0.0.1", "--port", str(port)]
    with subprocess.Popen(
        arguments, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    ) as server:
        try:
            yield f"http://127.0.0.1:{port}"
        finally:
            server.terminate()


def wait_until(is_so: Callable[[], object]) -> None:
    while True:
        with contextlib.suppress(httpx.HTTPError):
            if is_so():
                return
        time.sleep(0.1)


def ours(steps: int) -> None:
    with trainmon.Recorder("long", total_steps=steps, serve=False, progress=False) as rec:
        for row in rows(steps):
            rec.step(**row)
    history = find_history("long")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        starts, draws = [], []
        for _ in range(ROUNDS):  # a new server and a new tab, so that neither has seen the run
            began = time.perf_counter()
            with serving("trainmon", "ui") as url, browser.new_context() as context:
                wait_until(lambda: httpx.get(f"{url}/healthz"))
                starts.append(time.perf_counter() - began)
                page = context.new_page()
                page.goto(f"{url}/runs/{history.key}/", wait_until="commit")
                draws.append(page.evaluate(ALL_DRAWN))
                curves = httpx.get(f"{url}/runs/{history.key}/curves", timeout=60).json()
    spikes = zip(NAMES, spike_steps(steps), strict=True)
    shown = sum(step in curves["series"][f"scalars/{name}"]["high_step"] for name, step in spikes)
    began = time.perf_counter()
    kept = len(trainmon.history("long")["step"])
    print(
        f"  trainmon: {megabytes(history.latest.path):.0f} MB; the server starts in "
        f"{statistics.median(starts):.1f} s and the page draws in {statistics.median(draws):.2f} s "
        f"(at most {max(draws):.2f}), with {shown} of {len(NAMES)} spikes and the gaps "
        f"{curves['gaps']}; history() gives {kept} rows in {time.perf_counter() - began:.1f} s"
    )


def tensorboard(steps: int, folder: Path) -> None:
    with (folder / "events.out.tfevents.0").open("wb") as file:
        writer = RecordWriter(file)
        for step, row in enumerate(rows(steps), 1):
            event = Event(step=step, wall_time=step)
            for name, value in row.items():
                event.summary.value.add(tag=name, simple_value=value)
            writer.write(event.SerializeToString())

    def points(name: str) -> list[list[float]]:
        route, query = f"{url}/data/plugin/scalars/scalars", {"run": ".", "tag": name}
        return httpx.get(route, params=query, timeout=60).raise_for_status().json()

    began = time.perf_counter()
    with serving("tensorboard.main", "--logdir", folder) as url:
        wait_until(lambda: httpx.get(url))
        started = time.perf_counter() - began
        wait_until(lambda: any(step == steps for _, step, _ in points(NAMES[-1])))
        seconds = time.perf_counter() - began
        shown = sum(any(value == SPIKE for *_, value in points(name)) for name in NAMES)
    print(
        f"  TensorBoard: {megabytes(folder):.0f} MB; the server starts in {started:.1f} s and has "
        f"the last step after {seconds:.1f} s in all, with {shown} of {len(NAMES)} spikes"
    )


if __name__ == "__main__":
    logging.getLogger("trainmon").setLevel(logging.WARNING)
    for count in map(int, sys.argv[1:] or (10**6, 10**7)):
        print(f"{count} steps of {len(NAMES)} scalars", flush=True)
        with tempfile.TemporaryDirectory() as os.environ["TRAINMON_DIR"]:
            ours(count)
        with tempfile.TemporaryDirectory() as logs:
            tensorboard(count, Path(logs))
