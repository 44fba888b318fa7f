"""Real processes whose run directory or stderr hangs. Each must train, obey SIGTERM and exit."""

import os
import subprocess
import sys
from contextlib import contextmanager, suppress

import pytest

from trainmon.runtime.directory.layout import PublishedRun

pytestmark = pytest.mark.slow

# It prints "training" at step 100, and the step of its last save.
SCRIPT = """
import logging, os, sys, threading, time, trainmon
from trainmon.loop import outputs
outputs.HUNG_SECONDS = 1.0

def hang_the_run_directory():
    def hang(event, arguments):
        if event in ("open", "os.mkdir", "os.listdir", "os.scandir", "os.remove"):
            if str(arguments[0]).startswith(os.environ["TRAINMON_DIR"]):
                threading.Event().wait()
    sys.addaudithook(hang)

settings = {{"serve": False, "save": print}}
{before}
with trainmon.Recorder("job", **settings) as rec:
    {inside}
    for step in rec.batches(range(10**9)):
        rec.step()
        time.sleep(0.001)
        if step == 100:
            print("training", flush=True)
{after}
sys.exit(rec.exit_code)
"""


@contextmanager
def started(stderr=subprocess.PIPE, before="", inside="pass", after=""):
    script = SCRIPT.format(before=before, inside=inside, after=after)
    command, environment = [sys.executable, "-c", script], os.environ | {"PYTHONUNBUFFERED": ""}
    pipes = {"stdout": subprocess.PIPE, "stderr": stderr}
    with subprocess.Popen(command, env=environment, text=True, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


def terminate(process):
    """Checks that it trains, and then saves and exits on SIGTERM. Returns its warnings."""
    assert process.stdout.readline() == "training\n"
    process.terminate()
    saved, log = process.communicate(timeout=60)
    assert (process.returncode, int(saved) > 100) == (75, True), log
    return [line for line in (log or "").splitlines() if "warning" in line]


def test_a_fifo_as_the_claim_costs_one_warning(run_dir):
    (run_dir / "runs/job").mkdir(parents=True)
    os.mkfifo(run_dir / "runs/job/claim-1.json")
    with started() as process:
        [warning] = terminate(process)
    assert "claim-1.json" in warning
    assert PublishedRun.at(run_dir / "runs/job").read("summary.json")["stop_reason"] == "signal"


@pytest.mark.parametrize("name", ["status.json", "token", "summary.json", "commands/1.json"])
def test_a_fifo_as_another_file_holds_nothing_up(run_dir, name):
    path = run_dir / "runs/job" / name
    inside = f"os.makedirs('{path.parent}', exist_ok=True); os.mkfifo('{path}.new')"
    with started(inside=f"{inside}; os.replace('{path}.new', '{path}')") as process:
        assert terminate(process) == []


@pytest.mark.parametrize("when", ["before", "inside"])
def test_a_file_system_that_hangs_costs_one_warning(run_dir, when):
    with started(**{when: "hang_the_run_directory()"}) as process:
        warnings = terminate(process)
    assert warnings == [
        f"trainmon: warning: the run directory {run_dir} hangs, and training goes on"
    ]


def test_a_stall_is_reported_with_its_stacks_when_the_run_directory_hangs_too():
    inside = "rec.step(); rec.step(); hang_the_run_directory(); time.sleep(600)"
    with started(before="settings['stall_after'] = '0.1s'", inside=inside) as process:
        report = next(line for line in process.stderr if "error" in line)
        assert "stalled in phase 'compute' after step 2" in report
        assert process.stderr.readline().startswith("Thread MainThread")


@pytest.fixture
def full_pipe():
    """Its two ends. A write blocks until somebody reads."""
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    with suppress(BlockingIOError):
        while True:
            os.write(writer, b"\n" * 4096)
    os.set_blocking(writer, True)
    with os.fdopen(reader) as reading, os.fdopen(writer, "w") as writing:
        yield reading, writing


@pytest.mark.parametrize(
    "script",
    [
        {"before": "settings['log_every'] = '1 step'"},
        {"before": "settings['progress'] = True"},
        {"before": "logging.basicConfig()"},
        {"before": "os.environ['TRAINMON_MISSPELT'] = '1'"},
        {"inside": "logging.getLogger('trainmon').warning('as Checkpoints does')"},
        {"after": "with trainmon.Recorder(serve=False): pass"},
    ],
    ids=["lines", "bar", "user's handler", "entering", "training thread", "second run"],
)
def test_a_full_stderr_holds_up_neither_the_loop_nor_the_exit(full_pipe, run_dir, script):
    with started(stderr=full_pipe[1], **script) as process:
        terminate(process)
    assert PublishedRun.at(run_dir / "runs/job").state() == "ended"


def test_a_stderr_that_hangs_in_the_middle_of_a_line_does_not_hold_up_the_exit(full_pipe):
    reader, writer = full_pipe
    os.read(reader.fileno(), 8192)
    inside = "rec.request_checkpoint(); rec.step()"
    long_path = "settings['save'] = lambda step: print(step) if step > 1 else 'x' * 10**5"
    with started(stderr=writer, before=long_path, inside=inside) as process:
        terminate(process)


def test_lines_wait_for_a_stderr_that_is_only_paused(full_pipe):
    reader, writer = full_pipe
    with started(stderr=writer, before="settings['log_every'] = '50 steps'") as process:
        writer.close()
        assert process.stdout.readline() == "training\n"
        lines = (line for line in reader if line.startswith("trainmon: "))
        assert next(lines) == "trainmon: job is running\n"
        assert any(line.startswith("trainmon: step") for line in lines)
