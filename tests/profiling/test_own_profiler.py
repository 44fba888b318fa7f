"""The script's own profiler always wins. Two at once would crash the process."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.profiler import profile, schedule

from tests.profiling.support import ask, steps, work
from tests.support import eventually
from trainmon.profiling import recording

RUNNING = "the script's own profiler is running, and torch allows only one"
MADE_WAY = "the script's own profiler has started, so this one made way"


def products(own):
    return [event.name for event in own.events()].count("aten::mm")


def test_one_that_runs_already(recorder):
    with recorder() as rec:
        with profile() as own:
            refused = ask(rec)
            steps(rec, 3)
        later = ask(rec, steps=1)
        steps(rec, 2)
    assert (refused().error, products(own), later().state) == (RUNNING, 3, "done")


@pytest.mark.parametrize(
    ("at", "error"), [(0, MADE_WAY), (3, RUNNING), (5, RUNNING), (8, None)], ids=str
)
def test_one_with_a_schedule_that_waits_warms_up_records_or_is_done(recorder, at, error):
    seen = []
    phases = schedule(wait=3, warmup=2, active=2, repeat=1)
    own = profile(schedule=phases, on_trace_ready=lambda own: seen.append(products(own)))
    with recorder() as rec, own:
        for number in range(16):
            if number == at:
                request = ask(rec)
            steps(rec, 1)
            own.step()
    assert (request().is_open, request().error, seen) == (False, error, [2])


@pytest.mark.parametrize("in_an_evaluation", [False, True])
def test_one_that_starts_meanwhile(recorder, in_an_evaluation):
    def use_own(step=None):
        seen.append(profile_a_product())

    seen = []
    with recorder(evaluate=use_own) as rec:
        request = ask(rec, steps=50)
        steps(rec, 2)
        rec.request_evaluation() if in_an_evaluation else use_own()
        steps(rec, 2)
        assert (request().error, seen, rec._run.is_profiled) == (MADE_WAY, [1], False)


def test_one_that_starts_meanwhile_and_outlasts_the_run(recorder):
    with recorder() as rec:
        ask(rec, steps=50)
        steps(rec, 2)
        (own := profile()).start()
        steps(rec, 2)
    assert torch.autograd.profiler._is_profiler_enabled
    work()
    own.stop()
    assert products(own) == 3


def profile_a_product():
    with profile() as own:
        work()
    return products(own)


def test_one_on_another_thread_waits_for_the_loop_to_make_way(recorder):
    with recorder() as rec, ThreadPoolExecutor() as pool:
        request = ask(rec, steps=100)
        steps(rec, 2)
        own = pool.submit(profile_a_product)
        eventually(lambda: rec._profiler._capture.has_stopped)
        steps(rec, 1)
    assert (request().error, own.result()) == (MADE_WAY, 1)


def test_one_on_a_thread_that_the_loop_waits_for_gets_an_error_and_no_crash(recorder, monkeypatch):
    monkeypatch.setattr(recording, "WAY_SECONDS", 0)
    with recorder() as rec, ThreadPoolExecutor() as pool:
        ask(rec, steps=100)
        steps(rec, 2)
        with pytest.raises(RuntimeError, match="only the loop can end it"):
            pool.submit(profile_a_product).result()
        steps(rec, 1)
        assert pool.submit(profile_a_product).result() == 1


def test_a_script_that_stops_whatever_profiler_runs(recorder):
    with recorder() as rec:
        request = ask(rec, steps=2)
        steps(rec, 2)
        torch.autograd._disable_profiler()
        steps(rec, 1)
    assert request().error == "the script has stopped torch's profiler"
