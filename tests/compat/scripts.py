"""The demo and the plain example, run in this process, alike by a release and by today's code."""

import os
import runpy
import tempfile
from contextlib import suppress
from pathlib import Path
from unittest import mock

from tests.demo_support import command
from tests.support import ROOT
from trainmon import Recorder
from trainmon.cli import demo_model

STOP_STEP = 6  # amid an epoch of either


def run_demo(output, steps, text=bytes(range(256)) * 20):
    """With a narrower model, whose checkpoint is small enough to commit."""
    with (
        tempfile.NamedTemporaryFile() as data,
        mock.patch.object(demo_model, "WIDTH", demo_model.WIDTH // 16),
        mock.patch.dict(os.environ, CUDA_VISIBLE_DEVICES=""),
    ):
        Path(data.name).write_bytes(text)
        command("demo", "--data", data.name, "--steps", steps, "--output", output, "--workers=0")


def run_plain_example(folder, stop_step):
    """Its checkpoints go to `folder`/checkpoints."""
    before, plain_step = Path.cwd(), Recorder.step

    def step(recorder, **numbers):
        if recorder.status().step + 1 >= stop_step:
            recorder.request_stop()
        return plain_step(recorder, **numbers)

    Path(folder).mkdir(exist_ok=True)
    os.chdir(folder)
    try:
        with mock.patch.object(Recorder, "step", step), suppress(SystemExit):
            runpy.run_path(str(ROOT / "examples/plain_loop.py"), run_name="__main__")
    finally:
        os.chdir(before)
