"""Starts real ranks on a function of tests/ranks/scenarios.py, and collects what they return."""

import json
import os
import subprocess
import sys
from contextlib import ExitStack, contextmanager

import psutil

from tests.support import ROOT


@contextmanager
def ranks(folder, *scenarios, size=2, prefixes=None):
    """Yields the processes. `prefixes` holds a command to put before each rank's."""
    environment = {k: v for k, v in os.environ.items() if not k.startswith(("TRAINMON_", "SLURM_"))}
    environment |= {
        "TRAINMON_DIR": str(folder / "runs"),
        "TRAINMON_PORT": "0",
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
        "WORLD_SIZE": str(size),
    }
    with ExitStack() as stack:
        processes = []
        for rank in range(size):
            command = [sys.executable, "-m", "tests.ranks.scenarios", folder, *scenarios]
            process = subprocess.Popen(
                [*(prefixes[rank] if prefixes else []), *command],
                env=environment | {"RANK": str(rank)},
                cwd=ROOT,
                stderr=stack.enter_context((folder / f"log-{rank}").open("w")),
            )
            stack.callback(process.wait)
            stack.callback(process.kill)
            processes.append(process)
        yield processes


def results(folder, scenario, size=2):
    paths = [folder / f"{scenario}-{rank}.json" for rank in range(size)]
    assert all(path.exists() for path in paths), logs(folder)
    return [json.loads(path.read_text()) for path in paths]


def connections():
    """This process's TCP sockets."""
    return {link for link in psutil.net_connections("tcp") if link.pid == os.getpid()}


def logs(folder):
    return "\n".join(path.read_text() for path in sorted(folder.glob("log-*")))
