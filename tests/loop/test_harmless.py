"""trainmon never harms training, and leaves the process as it found it."""

import gc
import json
import logging
import multiprocessing.process
import os
import random
import re
import shutil
import signal
import subprocess
import sys
import threading
import time
import weakref
from contextlib import nullcontext, suppress
from pathlib import Path

import httpx
import numpy as np
import psutil
import pytest
import torch

from tests.support import ROOT, eventually
from trainmon import Recorder

pytestmark = pytest.mark.slow


def fit(rec=None, during=lambda: None):
    """Returns the weights, which depend on every global random generator."""
    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Dropout())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    loader = torch.utils.data.DataLoader(torch.rand(40, 4), 2, shuffle=True)
    with rec or nullcontext():
        for index, batch in enumerate(rec.batches(loader) if rec else loader):
            loss = model(batch * random.random() * np.random.rand()).sum()
            loss.backward()
            optimizer.step()
            if rec:
                rec.step(loss=loss)
            if index == 10:
                during()
    return model[0].weight.tolist()


def kill_the_server(rec, patch, run_dir):
    def crash(self, timeout):
        raise MemoryError

    patch.setattr("trainmon.server.pacing.PacedSelector.select", crash)
    eventually(lambda: "trainmon-server" not in [t.name for t in threading.enumerate()])


def remove_the_run_directory(rec, patch, run_dir):
    shutil.rmtree(run_dir, ignore_errors=True)
    eventually(lambda: list(run_dir.rglob("token")))


def fill_the_disk(rec, patch, run_dir):
    tried = []

    def refuse(*args, **kwargs):
        tried.append(args)
        raise OSError(28, "No space left on device")

    patch.setattr("pathlib.Path.replace", refuse)
    eventually(lambda: tried)


def close_the_terminal(rec, patch, run_dir):
    closed = (run_dir / "terminal").open("w")
    closed.close()
    patch.setattr(sys, "stdout", closed)
    patch.setattr(sys, "stderr", closed)


def turn_the_wall_clock_back(rec, patch, run_dir):
    wall = time.time
    patch.setattr(time, "time", lambda: wall() - 86400)


def turn_the_wall_clock_forward(rec, patch, run_dir):
    wall = time.time
    patch.setattr(time, "time", lambda: wall() + 86400)


def run_out_of_descriptors(rec, patch, run_dir):
    def refuse(*args, **kwargs):
        raise OSError(24, "Too many open files")

    patch.setattr(psutil, "Process", refuse)


def scrape(rec, patch, run_dir):
    for route in ("/", "/metrics", "/status", "/history"):
        httpx.get(rec.url + route).raise_for_status()


@pytest.mark.parametrize(
    "fault",
    [
        scrape,
        kill_the_server,
        remove_the_run_directory,
        fill_the_disk,
        close_the_terminal,
        turn_the_wall_clock_back,
        turn_the_wall_clock_forward,
        run_out_of_descriptors,
    ],
)
def test_training_goes_on_with_the_same_weights(fault, monkeypatch, run_dir, action, warnings):
    monkeypatch.setattr("trainmon.loop.publisher.PUBLISH_SECONDS", 0.02)
    save = action()
    rec = Recorder(save=save, save_every="1h", time_limit="2h", log_every="1 step", progress=True)
    with monkeypatch.context() as patch:
        weights = fit(rec, lambda: fault(rec, patch, run_dir))
    assert (weights, save.steps, rec.status().stop_reason) == (fit(), [20], "completed")
    assert len(warnings()) <= 1


@pytest.mark.parametrize("crashes", [False, True])
def test_the_process_is_left_as_it_was(capfd, crashes):
    def state():
        logger = logging.getLogger("trainmon")
        return (
            threading.enumerate(),
            psutil.Process().num_fds(),
            [signal.getsignal(number) for number in signal.Signals],
            (logger.level, logger.handlers[:], logging.root.handlers[:]),
            multiprocessing.process.BaseProcess.start,
            dict(os.environ),
        )

    fit(Recorder())  # imports what it needs
    before, rec = state(), Recorder(progress=True)
    try:
        fit(rec, lambda: 1 / (not crashes))
    except ZeroDivisionError:
        assert rec.exit_code == 1
    assert state() == before
    assert capfd.readouterr().out == ""


@pytest.mark.parametrize("ending", ["plan", "break", "error"])
def test_finished_trials_leave_no_model_alive_even_without_the_collector(ending):
    def trial():
        model = torch.nn.Linear(2, 2)

        def callback(_):
            model.train(rec.status().step > 0)

        rec = Recorder(total_steps=3, save=callback, evaluate=callback, log=callback)
        with suppress(ZeroDivisionError), rec:
            for batch in rec.batches(torch.ones(5, 2)):
                rec.step(loss=model(batch).sum() * (1 / (ending != "error")))
                if ending == "break":
                    break
        return weakref.ref(model), weakref.ref(rec)

    gc.disable()
    try:
        assert [held() for _ in range(3) for held in trial()] == [None] * 6
    finally:
        gc.enable()


def test_torch_compile_traces_the_users_step_and_nothing_of_ours(recorder, action):
    graphs, save = [], action()

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    @torch.compile(backend=backend)
    def train_step(batch):
        loss = batch.square().sum()
        rec.record(norm=loss)
        return rec.step(loss=loss, samples=len(batch))

    torch.compiler.reset()
    compiled = torch._dynamo.convert_frame.input_codes
    with recorder(total_steps=30, save=save, save_every="10 steps") as rec:
        for batch in rec.batches(torch.arange(60.0).view(30, 2)):
            train_step(batch)
    files = {Path(code().co_filename) for code in compiled.seen if code()}
    assert {file for file in files if file.is_relative_to(ROOT / "trainmon")} == set()
    assert Path(__file__) in files
    assert (len(graphs), save.steps) == (1, [10, 20, 30])
    assert rec.status().scalars["loss"] == 58**2 + 59**2


def python(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=120)


def test_a_forked_child_that_unwinds_leaves_the_run_alone():
    script = python("""
import os, sys, httpx, trainmon
with trainmon.Recorder(save=print) as rec:
    rec.step()
    if not os.fork():
        sys.exit()
    os.wait()
    assert httpx.get(rec.url + "/status").json()["stop_reason"] is None
    assert os.listdir(os.environ["TRAINMON_DIR"] + "/targets")
    rec.step()
""")
    assert (script.returncode, script.stdout) == (0, "2\n"), script.stderr


def test_only_what_is_used_is_imported():
    script = python("""
import sys, trainmon
libraries = {"fastapi", "numpy", "pandas", "pydantic", "torch"}
heavy = lambda: print(sorted(libraries & set(sys.modules)))
heavy()
for history in (False, True):
    with trainmon.Recorder("run", serve=False, history=history) as rec:
        rec.step(loss=1.0)
    heavy()
trainmon.history("run")
heavy()
""")
    assert script.stdout == "[]\n['pydantic']\n" + 2 * "['numpy', 'pydantic']\n"


def test_a_time_limit_counts_from_the_start_of_the_process_for_its_first_recorder():
    script = python("""
import time
time.sleep(1)
import trainmon
print([trainmon.Recorder(time_limit="1h").status().deadline_seconds < 3599 for _ in "12"])
""")
    assert script.stdout == "[True, False]\n"


def test_what_is_particular_to_linux_switches_off():
    """A stand-in for macOS and Windows: their names for the platform, and what they lack."""
    script = python("""
import asyncio, os, signal, subprocess, sys, time, uuid, fastapi, platformdirs, psutil, uvicorn
sys.platform = "other"
del os.register_at_fork, os.sysconf, time.CLOCK_BOOTTIME, signal.sigwaitinfo, signal.SIGUSR1
del signal.SIGCHLD
import trainmon
with trainmon.Recorder(total_steps=2, save=print) as rec:
    for _ in rec.batches(range(5)):
        rec.step()
""")
    assert (script.returncode, script.stdout) == (0, "2\n"), script.stderr


def test_a_run_killed_outright_is_counted_at_its_resume(run_dir, tmp_path):
    script = python(f"""
import json, os, pathlib, time, trainmon
with trainmon.Recorder("killed", serve=False) as rec:
    for step in range(1, 31):
        rec.step()
        if step == 10:
            pathlib.Path({str(tmp_path / "state")!r}).write_text(json.dumps(rec.state_dict()))
    journals = pathlib.Path({str(run_dir)!r}).glob
    while not any('"step": 30' in p.read_text() for p in journals("journals/*.json")):
        time.sleep(0.05)
    os.kill(os.getpid(), 9)
""")
    assert script.returncode == -signal.SIGKILL, script.stderr
    # With no clock of its own, the first recorder of this process would date from the process.
    rec = Recorder("renamed", serve=False, clock=time.monotonic)
    rec.load_state_dict(json.loads((tmp_path / "state").read_text()))
    with rec:
        status = rec.status()
    assert (status.step, status.restarts, status.redone_steps) == (10, 1, 20)
    assert status.downtime_seconds > 0


def test_a_notebook_cell_can_be_interrupted_and_run_again():
    from jupyter_client.manager import start_new_kernel

    cell = """
import time, httpx, trainmon
with trainmon.Recorder(total_steps={steps}, time_limit="1h") as rec:
    for _ in rec.batches(range({steps})):
        rec.step()
        print(httpx.get(rec.url + "/status").json()["name"], flush=True)
        time.sleep(0.1)
"""
    kernel, client = start_new_kernel(startup_timeout=120, extra_arguments=["--ip=127.0.0.1"])
    printed = []

    def read(message):
        if message["content"].get("name") == "stdout":
            if not printed:
                kernel.interrupt_kernel()
            printed.extend(message["content"]["text"].split())

    try:
        replies = [
            client.execute_interactive(cell.format(steps=steps), output_hook=read, timeout=120)
            for steps in (1000, 2)
        ]
    finally:
        client.stop_channels()
        kernel.shutdown_kernel(now=True)
    assert [reply["content"].get("ename") for reply in replies] == ["KeyboardInterrupt", None]
    assert set(printed) == {"notebook"}


def test_a_short_soak_leaks_no_thread_or_descriptor():
    """Ten seconds say nothing of memory, and a save under way has a few of each."""
    command = [sys.executable, ROOT / "benchmarks/soak.py", "10"]
    soak = subprocess.run(command, capture_output=True, text=True, timeout=280)
    samples = re.findall(r"(\d+) threads, (\d+) descriptors", soak.stdout)
    assert len(samples) >= 10, soak.stderr
    for counts in zip(*samples, strict=True):
        assert min(map(int, counts[-3:])) <= min(map(int, counts[2:5])) + 5
