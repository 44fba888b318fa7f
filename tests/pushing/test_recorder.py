"""Push in a whole run, which it never harms."""

import logging
import os
import socket
import subprocess
import sys
import threading

import pytest

from tests.pushing.support import STALE, finish_requests, values
from tests.support import eventually, free_port
from trainmon import Recorder

pytestmark = pytest.mark.slow


@pytest.fixture
def quick(monkeypatch):
    monkeypatch.setattr("trainmon.pushing.output.INTERVAL_SECONDS", 0.02)


def python(code, url):
    command, env = [sys.executable, "-c", code], os.environ | {"TRAINMON_PUSH": url}
    return subprocess.run(command, env=env, capture_output=True, text=True, timeout=120)


def test_the_final_values_are_repeated_until_they_are_taken(receiver):
    receiver.answers = [503, 429]
    with Recorder(push=receiver.url, serve=False) as rec:
        rec.step()
    assert receiver.answers == []
    assert receiver.steps()[-1][-2:] == [1, STALE]


@pytest.mark.parametrize("fault", ["down", "failing", "hanging", "trickling", "slow lookup"])
def test_the_run_goes_on_and_ends_whatever_the_receiver_does(
    fault, receiver, quick, warnings, monkeypatch
):
    """What blocks here does so until after the run's end."""
    monkeypatch.setattr("trainmon.pushing.output.END_SECONDS", 0.3)
    monkeypatch.setattr("trainmon.pushing.receiver.TIMEOUT_SECONDS", 3600)
    answer = {"hanging": receiver.hang, "trickling": receiver.trickle}.get(fault, 503)
    receiver.answers = [answer] * 1000
    url = f"http://127.0.0.1:{free_port()}/" if fault == "down" else receiver.url
    resolve, is_trying = socket.getaddrinfo, threading.Event()

    def look_up(*args):
        is_trying.set()
        if fault == "slow lookup":
            receiver.released.wait()
        return resolve(*args)

    monkeypatch.setattr(socket, "getaddrinfo", look_up)
    with Recorder(push=url, serve=False, total_steps=1000) as rec:
        is_trying.wait()
        for _ in rec.steps():
            rec.step(loss=1.0)
    assert rec.status().stop_reason == "completed"
    assert "did not take the final values" in warnings()[-1]
    assert [text for text in warnings() if "hangs" in text] == []
    receiver.released.set()
    finish_requests()
    assert [t.name for t in threading.enumerate() if t.name.startswith("trainmon")] == []


def test_the_url_is_in_no_log_status_file_or_metric(receiver, quick, caplog, run_dir, monkeypatch):
    caplog.set_level(logging.DEBUG)
    url = f"HTTP://ann:hunter2@{receiver.address}/hunter3"
    monkeypatch.setattr(sys, "orig_argv", ["python", "train.py", f"--push={url}", f" {url} "])
    receiver.answers = [401, 404, 500, b""]
    with Recorder(push=f" {url} ", serve=False) as rec:
        eventually(lambda: len(receiver.posts) > 5)
        rec.step(loss=1.0)
    files = [path.read_text("latin-1") for path in run_dir.rglob("*") if path.is_file()]
    everything = repr([caplog.text, rec.status(), files, [post.samples for post in receiver.posts]])
    assert "answered 401" in everything
    assert "--push=***" in everything
    assert "hunter" not in everything
    assert receiver.address not in everything


def test_no_random_state_changes_and_nothing_heavy_is_imported(receiver):
    receiver.answers = [503]
    code = """
import pickle, random, sys, numpy.random, trainmon
state = lambda: pickle.dumps([random.getstate(), numpy.random.get_state()])
before, rec = state(), trainmon.Recorder(serve=False, history=False)
print({"pyarrow", "prometheus_client", "http.client"} & set(sys.modules))
with rec:
    rec.step()
print(state() == before, {"fastapi", "httpx", "pandas", "torch"} & set(sys.modules))
"""
    assert python(code, receiver.url).stdout == "set()\nTrue set()\n"
    assert len(receiver.posts) > 1


def test_a_process_exits_while_its_last_request_trickles_on(receiver):
    receiver.answers = [receiver.trickle]
    script = python("import trainmon\nwith trainmon.Recorder(serve=False): pass", receiver.url)
    assert script.returncode == 0
    assert "did not take the final values within 3 s" in script.stderr


def test_a_run_that_the_watchdog_aborts_still_tells_its_end(receiver):
    code = """
import time, trainmon
with trainmon.Recorder(serve=False, stall_after="0.1s", abort_on_stall=True) as rec:
    for _ in range(30):
        rec.step()
    time.sleep(1000)
"""
    assert python(code, receiver.url).returncode == 1
    last = receiver.posts[-1].samples
    assert values(last, "stop_reason", trainmon_stop_reason="stalled")[-2:] == [1, STALE]
    assert values(last, "phase", trainmon_phase="ended")[-2:] == [1, STALE]
