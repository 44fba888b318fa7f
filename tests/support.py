"""Small helpers that tests of every part share."""

import math
import os
import shutil
import socket
import time
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
_ONE_IN = 10 if os.environ.get("QUICK") else 1


class FakeClock:
    def __init__(self):
        self.now = 0.0

    def __call__(self):
        return self.now

    def advance(self, seconds):
        self.now += seconds


def tries(count):
    """For a test that is the surer the more it tries. `make quick` takes a tenth."""
    return math.ceil(count / _ONE_IN)


def sweep(cases):
    """All of them, or for `make quick` every tenth, from the middle of the first ten."""
    cases = list(cases)
    return cases[min(len(cases), _ONE_IN) // 2 :: _ONE_IN]


def missing(what):
    """Skips on a user's machine, and fails in CI."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}")


def program(name):
    """The path of a real program that the test needs."""
    return shutil.which(name) or missing(name)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def eventually(condition, seconds=60):
    """Polls until `condition()` is true, and returns its value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"not true within {seconds} s"
        time.sleep(0.05)
    return value
