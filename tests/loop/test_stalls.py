import json
import subprocess
import sys
from concurrent.futures import Future

import pytest

from tests.support import eventually


@pytest.fixture(autouse=True)
def quick_watchdog(monkeypatch):
    monkeypatch.setattr("trainmon.loop.services.WATCHDOG_SECONDS", 0.01)


def test_slow_firsts_are_normal_and_a_save_that_never_ends_is_not(
    recorder, train, clock, warnings, run_dir
):
    with recorder() as rec:
        clock.advance(120)
        assert not rec.status().stalled
        train(rec, 20)
        with rec.saving():
            clock.advance(300)
            assert not rec.status().stalled
        train(rec, 20)
        with rec.saving():
            clock.advance(1499)
            assert not rec.status().stalled
            clock.advance(2)
            assert rec.status().stalled
            eventually(warnings)
        assert not rec.status().stalled
    assert ["stalled in phase 'save' after step 40" in text for text in warnings()] == [True]
    [stacks] = run_dir.rglob("stacks-rank-0.txt")
    assert "test_stalls.py" in stacks.read_text()


@pytest.mark.parametrize(("step_seconds", "patience"), [(1, 300), (400, 2000)])
def test_patience_follows_the_longest_step(recorder, train, clock, step_seconds, patience):
    with recorder() as rec:
        train(rec, 1, seconds=1000)
        train(rec, 3, seconds=step_seconds)
        clock.advance(patience)
        assert not rec.status().stalled
        clock.advance(1)
        assert rec.status().stalled


def test_a_long_evaluation_that_makes_progress_is_no_stall(recorder, train, clock):
    with recorder() as rec, rec.evaluating():
        for _ in rec.batches(range(100)):
            clock.advance(200)
            assert not rec.status().stalled


def test_a_background_save_can_stall_while_steps_go_on(recorder, train, warnings):
    future = Future()
    with recorder(save=lambda step: future) as rec:
        rec.request_checkpoint()
        train(rec, 1900)
        assert "phase 'save'" in eventually(warnings)[0]
        future.set_result(None)


ABORTING = """
import ctypes, sys, time, trainmon
from trainmon.loop import services
services.WATCHDOG_SECONDS = 0.5
with trainmon.Recorder("job", serve=False, stall_after="1s", abort_on_stall=True) as rec:
    rec.step()
    rec.step()
    {hang}
    rec.step()
    time.sleep(0.7)
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("hang", "code", "reason"),
    [("time.sleep(100)", 1, "stalled"), ("ctypes.PyDLL(None).sleep(3)", 0, "completed")],
    ids=["a hang", "a native call that holds the GIL"],
)
def test_aborting(run_dir, hang, code, reason):
    script = subprocess.run([sys.executable, "-c", ABORTING.format(hang=hang)], timeout=60)
    [summary] = run_dir.rglob("summary.json")
    assert (script.returncode, json.loads(summary.read_text())["stop_reason"]) == (code, reason)
