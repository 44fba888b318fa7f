"""Runs the demo and reads its checkpoints."""

import json
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

from typer.testing import CliRunner

from trainmon import Checkpoints
from trainmon.cli.commands import create_app

DEMO = [sys.executable, "-m", "trainmon", "demo"]
ENDLESS = "--steps=1000000"


def command(*arguments, exit_code=0):
    """Runs `trainmon` in this process, which spares importing torch again."""
    result = CliRunner().invoke(create_app(), list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == exit_code, result.output
    return result.stdout


def status():
    return json.loads(command("status", "--json"))


@contextmanager
def running(*command):
    with subprocess.Popen(command) as process:
        try:
            yield process
        finally:
            process.terminate()


def load(checkpoint):
    import torch

    return {
        path.stem: torch.load(path, weights_only=True) for path in Path(checkpoint).glob("*.pt")
    }


def latest(output):
    return load(Checkpoints(output).latest())


def steps_in(state):
    """By the optimizer's own count."""
    return int(state["optimizer"]["state"][0]["step"])


def weights_in(state):
    return {name: tensor.numpy().tobytes() for name, tensor in state["model"].items()}
