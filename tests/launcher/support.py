"""Runs scripts under `trainmon run`, and reads what their runs left."""

import json
import os
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

from tests.support import ROOT

SCRIPTS = Path(__file__).parent / "scripts"
TRAINMON = [sys.executable, "-m", "trainmon"]


def _environment(variables):
    return {**os.environ, "PYTHONPATH": str(ROOT), **variables}


def execute(*command, cwd=None, **variables):
    return subprocess.run(
        list(map(str, command)),
        cwd=cwd,
        env=_environment(variables),
        capture_output=True,
        text=True,
        timeout=280,
    )


def watched(*arguments, **options):
    return execute(*TRAINMON, "run", *arguments, **options)


def unwatched(*arguments, **options):
    return execute(sys.executable, *arguments, **options)


@contextmanager
def watching(*arguments, cwd=None, launcher=TRAINMON, **variables):
    command = list(map(str, [*launcher, "run", *arguments]))
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    environment = _environment(variables)
    with subprocess.Popen(
        command, cwd=cwd, env=environment, start_new_session=True, **pipes
    ) as job:
        try:
            yield job
        finally:
            with suppress(ProcessLookupError):
                os.killpg(job.pid, signal.SIGKILL)


def status_of(name, folder=None):
    """As its run last published it, or {}."""
    path = Path(folder or os.environ["TRAINMON_DIR"]) / "runs" / name / "status.json"
    return json.loads(path.read_text())["status"] if path.exists() else {}


def run_names():
    return sorted(path.name for path in Path(os.environ["TRAINMON_DIR"]).glob("runs/*"))
