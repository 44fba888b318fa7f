"""A run's start-up and the command's answers, in an empty run directory and among many runs.

Usage: python benchmarks/directory.py [RUNS]

The runs are copies of one real run that has ended, each with its own name, id and history.
"""

import logging
import os
import secrets
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from trainmon import Recorder

ORIGINAL = "run-original"
COMMANDS = (["list"], ["list", "--json"], ["status"], ["status", ORIGINAL])


def train_original() -> str:
    """Returns its id. With so many saves, its status has all the events that one can hold."""
    with Recorder(ORIGINAL, save=lambda step: f"/out/step-{step}", save_every="1 step") as rec:
        for step in range(100):
            rec.step(loss=1 / (step + 1), lr=3e-4)
    return rec.status().run_id


def copy_run(directory: Path, run_id: str, count: int) -> None:
    paths = (path for path in directory.rglob("*") if path.is_file())
    originals = {os.fsencode(path): path.read_bytes() for path in paths}
    for number in range(count):
        changes = {ORIGINAL: f"run-{number:08}", run_id: secrets.token_hex(16)}
        for name, content in originals.items():
            for old, new in changes.items():
                name, content = (it.replace(old.encode(), new.encode()) for it in (name, content))
            path = Path(os.fsdecode(name))
            path.parent.mkdir(0o700, parents=True, exist_ok=True)
            path.write_bytes(content)


def start_up_seconds() -> float:
    began = time.perf_counter()
    with Recorder("new", serve=False):
        return time.perf_counter() - began


def command_seconds(arguments: list[str]) -> float:
    began = time.perf_counter()
    command = [sys.executable, "-m", "trainmon", *arguments]
    subprocess.run(command, stdout=subprocess.DEVNULL, check=True)
    return time.perf_counter() - began


def measure() -> dict[str, float]:
    tasks: dict[str, Callable[[], float]] = {"a run's start-up": start_up_seconds}
    tasks |= {f"trainmon {' '.join(words)}": partial(command_seconds, words) for words in COMMANDS}
    return {name: statistics.median(task() for _ in range(5)) for name, task in tasks.items()}


def main() -> None:
    count = int(sys.argv[1]) if sys.argv[1:] else 2000
    logging.getLogger("trainmon").setLevel("WARNING")
    seconds = []
    for copies in (0, count - 1):
        with tempfile.TemporaryDirectory() as directory:
            os.environ |= {"TRAINMON_DIR": directory, "TRAINMON_PORT": "0"}
            copy_run(Path(directory), train_original(), copies)
            os.sync()  # or the first figure would be that of writing the copies
            seconds.append(measure())
    print(f"{'median of 5':30}{'1 run':>12}{f'{count} runs':>12}")
    for name in seconds[0]:
        print(f"{name:30}" + "".join(f"{each[name] * 1000:9.0f} ms" for each in seconds))


if __name__ == "__main__":
    main()
