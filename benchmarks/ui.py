"""The start-up and the answers of `trainmon ui`, with ten live runs among many that have ended.

Usage: python benchmarks/ui.py [RUNS]
"""

import logging
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import httpx
from directory import copy_run, train_original

from trainmon import Recorder

LIVE_RUNS = 10


@contextmanager
def ui(title: str) -> Iterator[httpx.Client]:
    began = time.perf_counter()
    command = [sys.executable, "-m", "trainmon", "ui", "--port=0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            _, url = process.stdout.readline(), process.stdout.readline().strip()
            print(f"{title:40}{(time.perf_counter() - began) * 1000:6.0f} ms")
            with httpx.Client(base_url=url, timeout=60, trust_env=False) as client:
                yield client
        finally:
            process.terminate()


def report(title: str, client: httpx.Client, route: str, times: int = 9) -> None:
    seconds = [client.get(route).raise_for_status().elapsed.total_seconds() for _ in range(times)]
    print(f"{title:40}{statistics.median(seconds) * 1000:6.0f} ms")


def main() -> None:
    count = int(sys.argv[1]) if sys.argv[1:] else 2000
    logging.getLogger("trainmon").setLevel("WARNING")
    with tempfile.TemporaryDirectory() as directory, ExitStack() as stack:
        os.environ |= {"TRAINMON_DIR": directory, "TRAINMON_SERVE": "false"}
        with ui("start-up, no runs"):
            pass
        copy_run(Path(directory), train_original(), count - 1)
        for number in range(LIVE_RUNS):
            stack.enter_context(Recorder(f"live-{number}", signals=False)).step(loss=1.0)
        client = stack.enter_context(ui(f"start-up, {count} ended runs"))
        report("the table, first time", client, "/runs", times=1)
        report("the table", client, "/runs")
        report("/metrics, all ended within the hour", client, "/metrics")
        for summary in Path(directory).glob("runs/*/summary.json"):
            os.utime(summary, (time.time() - 7200,) * 2)
        report("/metrics, all ended earlier", client, "/metrics")


if __name__ == "__main__":
    main()
