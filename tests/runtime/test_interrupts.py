"""Ctrl-C while a real process enters the `with`. tests/ranks has the same for joining the ranks."""

import json
import signal
import subprocess
import sys

import pytest

from tests.support import ROOT
from trainmon import Recorder


@pytest.mark.slow
@pytest.mark.parametrize(
    ("stride", "settings"),
    [(1, {"serve": False}), (7, {"progress": True})],
    ids=["plain", "server"],
)
def test_ctrl_c_at_any_moment_of_entering_is_raised_and_leaves_nothing(stride, settings):
    command = [sys.executable, "-m", "tests.runtime.interrupted", str(stride), json.dumps(settings)]
    script = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=280)
    assert script.returncode == 0, script.stderr[-2000:]
    result = json.loads(script.stdout)
    assert result["moments"] > 100
    assert result["faults"] == []


@pytest.mark.slow
def test_ctrl_c_while_the_servers_models_are_first_built_is_no_pydantic_error():
    script = """
import signal, sys, threading, trainmon

def press_ctrl_c(frame, event, argument):
    if "generate_schema" in frame.f_code.co_name:
        sys.setprofile(None)
        signal.raise_signal(signal.SIGINT)

rec = trainmon.Recorder()
try:
    sys.setprofile(press_ctrl_c)
    with rec:
        print("entered")
except KeyboardInterrupt:
    print([thread.name for thread in threading.enumerate()], signal.getsignal(signal.SIGTERM).name)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout == "['MainThread'] SIG_DFL\n", done.stderr


def test_ctrl_c_that_is_among_the_signals_saves_and_gets_its_handler_back():
    saves = []
    with Recorder(serve=False, signals="SIGINT", save=saves.append) as rec:
        signal.raise_signal(signal.SIGINT)
        assert rec.step().stop
    assert (saves, signal.getsignal(signal.SIGINT)) == ([1], signal.default_int_handler)
