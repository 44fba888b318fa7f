"""Which cause a finding names. benchmarks/slowdowns.py plants them in real time."""

import gc
import itertools
import sys
import time
from concurrent.futures import Future

import pytest
import torch
from torch.utils.data import DataLoader, Dataset

from tests.diagnosis.support import feed, findings
from trainmon.core.device import DeviceHealth
from trainmon.core.status import Ranks, RankStatus
from trainmon.diagnosis import interpreter
from trainmon.diagnosis.host import Host, usable_cores

UNKNOWN = "nothing that trainmon measures explains it"


@pytest.fixture(autouse=True)
def host(monkeypatch):
    """A host of 8 cores, on which nothing happens unless the test says so."""
    host = Host()
    host.look = lambda: None
    monkeypatch.setattr("trainmon.diagnosis.meter.Host", lambda: host)
    monkeypatch.setattr("trainmon.diagnosis.diagnosis.usable_cores", lambda: 8)
    monkeypatch.setattr(interpreter, "has_compiler_given_up", lambda: False)
    return host


@pytest.fixture
def cause(recorder, clock):
    """Doubles the step time, and calls `during(run)` in each slow step."""

    def of(during, before=lambda run: None, **settings):
        with recorder(**settings) as rec:
            feed(rec, clock, [0] * 100, 1, lambda: before(rec._run))
            feed(rec, clock, [0] * 60, 2, lambda: during(rec._run))
            return findings(rec)["slowed"].message.split("; ")[1]

    return of


def add(owner, name, amount):
    return lambda run: setattr(owner, name, getattr(owner, name) + amount)


def test_garbage_collection(cause, monkeypatch):
    ticks = itertools.count(step=800_000_000)  # so that each collection takes 0.8 s
    monkeypatch.setattr(time, "perf_counter_ns", ticks.__next__)
    gc.disable()
    try:
        assert cause(lambda run: gc.collect(0)).startswith("garbage collection takes 800ms a step")
        assert cause(lambda run: gc.collect(0), lambda run: gc.collect(0)).startswith(UNKNOWN)
    finally:
        gc.enable()


def test_timing_the_collector_runs_no_python_code_and_leaves_nothing():
    collector, calls, before = interpreter.CollectorClock(), [], list(gc.callbacks)
    with collector.running():
        ours = gc.callbacks[-1]
        gc.collect()
    sys.setprofile(lambda frame, event, _: calls.append(event))
    ours("start", {})
    ours("stop", {})
    sys.setprofile(None)
    assert (collector.seconds() > 0, "call" in calls, gc.callbacks) == (True, False, before)


def test_recompiles(cause, monkeypatch):
    times = [30.0]
    monkeypatch.setattr(interpreter, "compile_times", lambda: times)
    assert cause(lambda run: times.append(0.9)).startswith("torch.compile has lately recompiled 2")


def test_a_compiler_that_has_given_up(cause, monkeypatch):
    def give_up(run):
        monkeypatch.setattr(interpreter, "has_compiler_given_up", lambda: True)

    assert "given up on a function" in cause(give_up)
    assert cause(give_up).startswith(UNKNOWN)  # it had done so before the slowdown


@pytest.mark.slow
def test_the_real_compiler_shows_its_compilations_and_its_limit(monkeypatch):
    monkeypatch.undo()
    torch._dynamo.reset()
    torch._dynamo.utils.counters.clear()
    double = torch.compile(lambda x: 2 * x, backend="eager", dynamic=False)
    before = len(interpreter.compile_times())
    try:
        for length in range(2, 5):
            double(torch.ones(length))
        assert len(interpreter.compile_times()) == before + 3
        assert not interpreter.has_compiler_given_up()
        for length in range(5, 12):
            double(torch.ones(length))
        assert interpreter.has_compiler_given_up()
    finally:
        torch._dynamo.reset()
        torch._dynamo.utils.counters.clear()


def test_busy_cores_count_only_if_they_explain_much(cause, host):
    assert cause(add(host, "queued_seconds", 0.9)).startswith("the loop waits 900ms a step")
    assert cause(add(host, "queued_seconds", 0.2)).startswith(UNKNOWN)


def test_what_happens_in_an_evaluation_is_no_evidence(cause, host, clock):
    def evaluate(step):
        clock.advance(20)
        host.queued_seconds += 20 * (step > 100)

    often = {"evaluate": evaluate, "eval_every": "3 steps"}
    assert cause(lambda run: None, **often).startswith(UNKNOWN)
    assert cause(add(host, "queued_seconds", 0.9), **often).startswith("the loop waits 900ms")


@pytest.mark.parametrize(("wait", "culprit"), [(0, "that host"), (1, "its loader and its disk")])
def test_the_slowest_rank(cause, wait, culprit):
    def lag(run):
        run.peers.summary = Ranks(RankStatus(3, "node9", 1.0, wait), 0, 0, wait)

    assert cause(lag).startswith(f"rank 3 on node9 is 1s behind in each step, so look at {culprit}")


def health(**figures):
    return lambda run: setattr(run, "device_health", DeviceHealth(**figures))


def test_a_throttled_gpu_but_not_one_that_merely_sits_at_its_power_cap(cause):
    hot = health(throttle_reasons=("sw_thermal_slowdown",), temperature_celsius=91, clock_ratio=0.4)
    facts = "(sw_thermal_slowdown, 91 °C, 40% of its top clock rate)"
    assert cause(hot).startswith(f"the GPU is throttled {facts}")
    assert cause(health(throttle_reasons=("sw_power_cap",), clock_ratio=0.9)).startswith(UNKNOWN)
    assert "throttled" in cause(health(throttle_reasons=("sw_power_cap",), clock_ratio=0.5))


def test_allocator_retries(cause):
    assert "retried" in cause(lambda run: health(allocator_retries=run.position.step)(run))
    assert cause(health(allocator_retries=3)).startswith(UNKNOWN)

    def as_ever(run):
        health(allocator_retries=run.position.step)(run)

    assert cause(as_ever, as_ever).startswith(UNKNOWN)


def test_a_wait_for_data_is_not_blamed_on_the_gpu_or_on_a_rank(recorder, clock):
    def distract():
        health(throttle_reasons=("hw_slowdown",))(rec._run)
        rec._run.peers.summary = Ranks(RankStatus(0, "node0", 1.0, 1.0), 0, 0, 1.0)

    with recorder() as rec:
        feed(rec, clock, [0] * 100)
        feed(rec, clock, [1] * 60, each=distract)
        assert "; the loader has no workers" in findings(rec)["slowed"].message


def test_an_evaluation_that_the_loop_does_not_declare(recorder, train):
    with recorder() as rec:
        train(rec, 2000)
        for _ in range(12):
            train(rec, 199)
            train(rec, 1, 150)
        assert "inside rec.evaluating()" in findings(rec)["slowed"].message


def test_what_held_before_a_restart_too_is_not_its_cause(recorder, clock, host):
    def run(seconds, state=None):
        with recorder() as rec:
            if state:
                rec.load_state_dict(state)
            for _ in range(500):
                clock.advance(seconds)
                host.queued_seconds += 0.5
                rec.step()
            return rec.state_dict(), findings(rec)

    assert "began with the restart" in run(2, run(1)[0])[1]["slowed"].message


def test_the_cores_are_those_of_one_rank_in_its_container(tmp_path, monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda pid: range(64))
    (tmp_path / "sys/fs/cgroup").mkdir(parents=True)
    (tmp_path / "sys/fs/cgroup/cpu.max").write_text("max 100000\n")
    assert usable_cores(tmp_path) == 64
    (tmp_path / "sys/fs/cgroup/cpu.max").write_text("1600000 100000\n")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    assert usable_cores(tmp_path) == 4


def test_memory_that_runs_out_before_the_end(cause, host):
    def leak(own_bytes=10**8, **settings):
        def grow(run):
            host.spare_bytes -= 10**8
            host.held_bytes += own_bytes

        host.spare_bytes, host.held_bytes = 50 * 10**9, 10**9
        return cause(grow, **settings)

    assert leak().startswith("free host memory is down to 44.")
    assert " and runs out in 14m " in leak()
    assert leak(total_steps=200).startswith(UNKNOWN)
    assert leak(own_bytes=0).startswith(UNKNOWN)  # another program's


def test_memory_that_is_used_up(cause, host):
    host.spare_bytes = 50 * 10**9
    named = cause(lambda run: setattr(host, "spare_bytes", 2 * 10**8))
    assert named.startswith("free host memory is down from 50.0 GB to 200 MB")


def test_a_save_in_the_background(recorder, train):
    written = Future()
    with recorder(save=lambda step: written) as rec:
        train(rec, 100)
        rec.request_checkpoint()
        train(rec, 60, 2)
        message = findings(rec)["slowed"].message
        written.set_result(None)
    assert "a save was being written during 100% of these steps" in message


@pytest.mark.parametrize(("steps_of_ten", "words"), [(8, "written during 8"), (1, UNKNOWN)])
def test_saves_count_for_the_steps_that_they_last(recorder, train, steps_of_ten, words):
    written = Future()
    with recorder(save=lambda step: written) as rec:
        train(rec, 100)
        for _ in range(10):
            written = Future()
            rec.request_checkpoint()
            train(rec, steps_of_ten, 2)
            written.set_result(None)
            train(rec, 10 - steps_of_ten, 2)
        assert words in findings(rec)["slowed"].message


def test_idle_workers_beside_a_save(recorder, clock, host):
    written = Future()
    with recorder(save=lambda step: written) as rec:
        rec.request_checkpoint()
        feed(rec, clock, [1] * 50, 1, lambda: add(host, "worker_looks", 1)(None), num_workers=1)
        message = findings(rec)["input_bound"].message
        written.set_result(None)
    assert "a save was being written" in message


@pytest.mark.parametrize(
    ("workers", "busy", "words"),
    [
        (2, 2, "the loader's 2 workers are busy, so try num_workers=5."),
        (8, 8, "the loader's 8 workers are busy on 8 cores, so ask for more cores"),
        (8, 1, "the loader's 8 workers are mostly idle, as when waiting for storage"),
    ],
)
@pytest.mark.filterwarnings("ignore:This DataLoader")
def test_the_loaders_workers(recorder, clock, host, workers, busy, words):
    def look():
        host.worker_looks += host.workers_to_watch
        host.busy_worker_looks += min(busy, host.workers_to_watch)

    with recorder() as rec:
        feed(rec, clock, [1] * 50, 1, look, num_workers=workers)
        assert words in findings(rec)["input_bound"].message


@pytest.mark.parametrize(("persist", "words"), [(False, "persistent_workers"), (True, "longer")])
def test_a_wait_at_the_start_of_each_epoch(recorder, clock, persist, words):
    with recorder() as rec:
        for _ in range(20):
            feed(rec, clock, [20] + [0] * 19, num_workers=1, persistent_workers=persist)
        finding = findings(rec)["input_bound"]
    assert (words in finding.message, finding.since_step <= 21) == (True, True)


def test_a_loader_that_is_not_torchs(recorder, clock):
    with recorder() as rec:
        for _ in rec.batches(clock.advance(1) for _ in range(50)):
            clock.advance(1)
            rec.step()
        assert "no DataLoader that trainmon can see" in findings(rec)["input_bound"].message


class Endless(Dataset):
    def __init__(self, is_busy):
        self.is_busy = is_busy

    def __len__(self):
        return 1

    def __getitem__(self, index):
        while True:
            time.sleep(1000) if not self.is_busy else None


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
@pytest.mark.parametrize("is_busy", [True, False])
def test_the_real_host_tells_a_busy_worker_from_an_idle_one(is_busy):
    host, batches = Host(), iter(DataLoader(Endless(is_busy), num_workers=1))
    host.workers_to_watch, streak = 1, 0
    try:
        while streak < 20:  # a worker is busy while it starts, and may pause for a moment
            before = host.busy_worker_looks
            host.look()
            streak = streak + 1 if host.busy_worker_looks - before == is_busy else 0
            time.sleep(0.01)
    finally:
        batches._workers[0].terminate()
        batches._shutdown_workers()
    assert (host.worker_looks >= 20, min(host.spare_bytes, host.held_bytes) > 10**6) == (True, True)
