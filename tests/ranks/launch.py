"""Starts real ranks on a function of tests/ranks/scenarios.py, and collects what they return."""

import json
import os
import signal
import subprocess
import sys
from contextlib import ExitStack, contextmanager, suppress

import psutil

from tests.support import ROOT


def start(stack, folder, scenarios, size, rank=None, prefix=()):
    """Without a `rank`, the process forks them all. Leaving `stack` ends its process group."""
    environment = {k: v for k, v in os.environ.items() if not k.startswith(("TRAINMON_", "SLURM_"))}
    environment |= {
        "TRAINMON_DIR": str(folder / "runs"),
        "TRAINMON_PORT": "0",
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
        "WORLD_SIZE": str(size),
    }
    process = subprocess.Popen(
        [*prefix, sys.executable, "-m", "tests.ranks.scenarios", folder, *scenarios],
        env=environment | ({} if rank is None else {"RANK": str(rank)}),
        cwd=ROOT,
        stderr=stack.enter_context((folder / f"log-{rank or 0}").open("a")),
        start_new_session=True,
    )

    @stack.callback
    def end():
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()

    return process


@contextmanager
def ranks(folder, *scenarios, prefixes=((), ())):
    """Yields two processes. `prefixes` holds a command to put before each rank's."""
    with ExitStack() as stack:
        yield [start(stack, folder, scenarios, 2, *each) for each in enumerate(prefixes)]


@contextmanager
def forked_ranks(folder, *scenarios, size):
    """Yields their parent, which imports torch once for all, and writes exit-codes.json."""
    with ExitStack() as stack:
        yield start(stack, folder, scenarios, size)


def results(folder, scenario, size=2):
    paths = [folder / f"{scenario}-{rank}.json" for rank in range(size)]
    assert all(path.exists() for path in paths), logs(folder)
    return [json.loads(path.read_text()) for path in paths]


def connections():
    """This process's TCP sockets."""
    return {link for link in psutil.net_connections("tcp") if link.pid == os.getpid()}


def logs(folder):
    return "\n".join(path.read_text() for path in sorted(folder.glob("log-*")))
