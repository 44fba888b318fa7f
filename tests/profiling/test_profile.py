"""A profile of one process, with torch's real profiler."""

import errno
import logging
import math
import os
import signal
import stat
import threading
from pathlib import Path

import pytest
import torch

from tests.profiling.support import MATRIX, ask, events, names, slices, steps, work
from trainmon.profiling import capture
from trainmon.runtime.directory import files
from trainmon.runtime.directory.layout import PublishedRun, RunDirectory


def traces():
    return sorted(RunDirectory().folder("test").glob("profile-*"))


def test_the_trace_has_the_steps_and_the_phases_around_their_operators(recorder, caplog):
    def loader():
        for _ in range(10):
            yield torch.zeros(3)

    caplog.set_level(logging.INFO, "trainmon")
    with recorder() as rec:
        for number, _ in enumerate(rec.batches(loader()), 1):
            if number == 2:
                request = ask(rec, steps=3)
            work()
            rec.step()
    done, path = request(), request().path
    assert (done.state, done.step, done.profile.steps, done.profile.note) == ("done", 2, 3, None)
    assert names(path, "step") == ["step 3", "step 4", "step 5"]
    assert [name for name in names(path, "phase") if name != "other"][1:] == ["data", "compute"] * 3

    def around(event, category):
        middle = event["ts"] + event["dur"] / 2
        return [m["name"] for m in slices(path, category) if 0 <= middle - m["ts"] < m["dur"]]

    for name, phase in (("aten::zeros", "data"), ("aten::mm", "compute")):
        found = [event for event in slices(path, "operator") if event["name"] == name]
        assert [around(event, "phase") for event in found] == [[phase]] * 3
        assert [around(event, "step") for event in found] == [["step 3"], ["step 4"], ["step 5"]]
    [product] = [operator for operator in done.profile.operators if operator.name == "aten::mm"]
    assert (product.calls, product.device_seconds) == (3, None)
    assert stat.S_IMODE(Path(path).stat().st_mode) == 0o600
    assert f"profiled 3 steps: {path}" in caplog.messages


def test_a_range_does_not_count_a_save_as_its_own_time(recorder):
    with recorder(save=lambda step: None, save_every="2 steps") as rec:
        request = ask(rec, steps=2)
        rec.step()
        with torch.profiler.record_function("around"):
            steps(rec, 1)
            work()
        steps(rec, 1)
    seen = slices(request().path, "operator")
    around, *operators = (event for event in seen if event["name"] in ("around", "aten::mm"))
    assert [e["ts"] < around["ts"] + around["dur"] for e in operators] == [True, False, False]


def test_the_slices_of_each_track_nest_as_perfetto_requires(recorder):
    model = torch.nn.TransformerEncoderLayer(32, 4, 64)
    optimizer = torch.optim.AdamW(model.parameters())
    with recorder() as rec:
        request = ask(rec, steps=3)
        for batch in rec.batches(torch.utils.data.DataLoader(torch.ones(6, 4, 32))):
            with torch.profiler.record_function("open at the end"):
                model(batch).sum().backward()
                optimizer.step()
                rec.step()
    whole = [event for event in events(request().path) if event["ph"] == "X"]
    assert [event["name"] for event in whole].count("open at the end") == 3
    ends_by_track = {}
    for event in whole:
        start, length = round(event["ts"] * 1000), round(event["dur"] * 1000)
        ends = ends_by_track.setdefault((event["pid"], event["tid"]), [3600 * 10**9])
        while ends[-1] <= start:
            ends.pop()
        assert 0 <= start <= start + length <= ends[-1], event
        ends.append(start + length)


def test_only_the_profiled_steps_leave_the_fast_path(recorder):
    crossings = []
    with recorder() as rec:
        steps(rec, 3)
        rec._dispatcher.extensions.append(
            lambda run, _: crossings.append((run.position.step, run.is_profiled))
        )
        ask(rec, steps=2)
        steps(rec, 20)
        assert crossings == [(4, True), (5, True), (6, False)]
        assert rec._run.probes == []


def test_a_name_with_quotes_leaves_the_trace_readable(recorder):
    name = 'a "b" \\ \n é'
    with recorder() as rec:
        request = ask(rec, steps=1)
        rec.step()
        with torch.profiler.record_function(name):
            work()
        rec.step()
    assert name in names(request().path, "operator")


def test_a_profile_fails_if_rank_0_has_parted_from_the_profiled_rank(recorder):
    with recorder() as rec:
        request = ask(rec, rank=1, steps=2)
        rec._run.peers.size = 2
        rec.step()
        rec._run.peers.size = 1
        steps(rec, 2)
    assert request().error == "the profiled rank has left"


def test_a_rank_that_does_not_exist_is_refused_at_the_next_step(recorder):
    with recorder() as rec:
        request = ask(rec, rank=1)
        rec.step()
        assert request().error == "there is no rank 1: the run has only rank 0"
        assert not rec._run.is_profiled


def test_equal_requests_share_a_profile_and_others_are_refused(recorder):
    with recorder() as rec:
        first, other, same = ask(rec, steps=3), ask(rec, steps=4), ask(rec, steps=3)
        steps(rec, 2)
        late = ask(rec, steps=3)
        steps(rec, 3)
        again = ask(rec, steps=1)
        steps(rec, 2)
    assert other().error == late().error == "another profile is under way"
    assert first().path == same().path != again().path
    assert (first().profile.steps, again().profile.steps) == (3, 1)


def test_a_save_and_an_evaluation_are_marked_but_not_recorded(recorder):
    def callback(step):
        MATRIX.tanh()

    with recorder(save=callback, evaluate=callback, save_every="2 steps") as rec:
        request = ask(rec, steps=3)
        steps(rec, 2)
        rec.request_evaluation()
        steps(rec, 2)
    assert {"save", "evaluate"} < set(names(request().path, "phase"))
    operators = names(request().path, "operator")
    assert (operators.count("aten::mm"), operators.count("aten::tanh")) == (3, 0)


@pytest.mark.parametrize("ending", ["plan", "request", "leaving"])
def test_a_run_that_ends_gives_the_steps_that_it_had(recorder, action, ending):
    save = action()
    with recorder(total_steps=3 if ending == "plan" else None, save=save) as rec:
        request = ask(rec, steps=50)
        steps(rec, 2)
        if ending == "request":
            rec.request_stop()
        steps(rec, 1)
    assert request().profile.note == "Training ended after 2 of 50 steps."
    assert (names(request().path, "step"), save.steps) == (["step 2", "step 3"], [3])


def test_a_request_at_the_last_step_fails(recorder):
    with recorder(total_steps=1) as rec:
        request = ask(rec)
        rec.step()
    assert (request().error, traces()) == ("training ended before another step", [])


def test_an_error_in_the_loop_ends_the_profile(recorder):
    with pytest.raises(ZeroDivisionError), recorder() as rec:  # noqa: PT012
        request = ask(rec)
        steps(rec, 2)
        raise ZeroDivisionError("oops")
    assert request().error == "the run ended first (ZeroDivisionError: oops)"


def test_it_goes_on_through_a_rollback(recorder, tmp_path):
    state, settings = {"model": torch.nn.Linear(1, 1)}, {"save_every": "10 steps"}
    with recorder(state=state, checkpoints=tmp_path, on_divergence="rollback", **settings) as rec:
        for number in range(1, 80):
            rec._dispatcher.saver.finish()
            if number == 30:
                request = ask(rec, steps=40)
            work()
            rec.step(loss=math.nan if number > 35 and not rec._run.undone_steps else 1.0)
    numbers = [int(name.split()[1]) for name in names(request().path, "step")]
    assert (len(numbers), request().profile.steps) == (40, 40)
    assert numbers.count(31) == 2


def test_a_signals_save_waits_for_neither_stopping_nor_exporting(recorder):
    was_on = []
    with recorder(save=lambda step: was_on.append(torch.autograd._profiler_enabled())) as rec:
        request = ask(rec, steps=2)
        steps(rec, 2)
        signal.raise_signal(signal.SIGTERM)
        steps(rec, 1)
    assert (was_on, traces()) == ([True], [])
    assert request().error == "given up, as the run is saving and stopping"


def test_a_signal_ends_an_export(recorder, action, monkeypatch):
    def signalling(spans):
        signal.raise_signal(signal.SIGTERM)
        return top_operators(spans)

    top_operators, save = capture.top_operators, action()
    monkeypatch.setattr(capture, "top_operators", signalling)
    with recorder(save=save) as rec:
        request = ask(rec, steps=1)
        while not rec.due.stop:
            steps(rec, 1)
    assert (request().state, traces(), rec.exit_code) == ("failed", [], 75)
    assert save.steps == [3]


def test_a_full_disk_fails_the_request_and_leaves_no_file(recorder, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    with recorder(history=False) as rec:
        monkeypatch.setattr(os, "fsync", full)
        request = ask(rec, steps=1)
        steps(rec, 4)
    assert request().error.endswith("No space left on device")
    assert traces() == list(RunDirectory().folder("test").glob(files.DRAFTS)) == []
    assert rec.status().stop_reason == "completed"


def test_a_run_directory_that_cannot_be_made(recorder, monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("TRAINMON_DIR", str(tmp_path / "file" / "below"))
    with recorder() as rec:
        request = ask(rec, steps=1)
        steps(rec, 4)
    assert request().error.startswith("can't write the trace on ")


def test_a_disk_that_hangs_is_given_up(recorder, monkeypatch):
    is_over = threading.Event()
    monkeypatch.setattr(capture, "write_trace", lambda *_: is_over.wait())
    monkeypatch.setattr(capture, "WRITE_SECONDS", 0)
    with recorder() as rec:
        request = ask(rec, steps=1)
        steps(rec, 4)
    is_over.set()
    assert request().error.endswith("the disk hangs")


def test_five_traces_are_kept_and_go_with_the_runs_folder(recorder):
    paths = []
    with recorder() as rec:
        for number in range(7):
            request = ask(rec, steps=1)
            steps(rec, 2)
            paths.append(Path(request().path))
            os.utime(paths[-1], (number, number))
    assert set(traces()) == set(paths[2:])
    RunDirectory().remove(PublishedRun.at(paths[0].parent))
    assert not paths[0].parent.exists()


@pytest.mark.parametrize(("accumulation", "whole_steps"), [(1, 2), (50, 0)])
@pytest.mark.slow
def test_a_profile_that_fills_the_memory_ends_early(
    recorder, monkeypatch, accumulation, whole_steps
):
    used = [0]
    monkeypatch.setattr(capture, "_private_bytes", lambda: used[0])
    with recorder() as rec:
        request = ask(rec, steps=100)
        for batch in rec.batches(range(1, 101)):
            used[0] += 40 * 2**20
            work()
            if batch % accumulation == 0:
                rec.step()
                assert request().is_open == (batch < accumulation * (1 + max(1, whole_steps)))
    assert request().profile.note.endswith(f"grown too much after {whole_steps} of 100 steps.")
    assert names(request().path, "operator").count("aten::mm") == (whole_steps or 5)


def test_a_trace_has_a_limit_of_events(recorder, monkeypatch):
    monkeypatch.setattr(capture, "MAX_EVENTS", 250)
    with recorder() as rec:
        request = ask(rec)
        for _ in range(6):
            for _ in range(100):
                MATRIX.neg()
            rec.step()
    assert names(request().path, "operator") == ["aten::neg"] * 250
    profile = request().profile
    assert (profile.steps, "the first 250 of 500 events" in profile.note) == (2, True)


def slow_to_start_and_export(monkeypatch, clock, each_part=lambda: None):
    def slowed(call):
        def slow(*args, **kwargs):
            clock.advance(1000)
            each_part()
            return call(*args, **kwargs)

        return slow

    for name in ("top_operators", "compressed"):
        monkeypatch.setattr(capture, name, slowed(getattr(capture, name)))
    monkeypatch.setattr(capture, "Marks", slowed(capture.Marks))


@pytest.mark.slow
def test_the_eta_is_that_of_a_run_without_profiles(recorder, clock, monkeypatch):
    def eta(is_profiled):
        with recorder(total_steps=1000) as rec:
            for _ in range(4):  # a rhythm, which the ETA would expect to go on
                steps(rec, 49, clock)
                request = is_profiled and ask(rec, steps=20)
                steps(rec, 1, clock)
                steps(rec, 20, clock, 9 if is_profiled else 1)
                assert not request or request().state == "done"
            return rec.status()

    slow_to_start_and_export(monkeypatch, clock)
    profiled, plain = eta(True), eta(False)
    assert profiled.eta_seconds == pytest.approx(plain.eta_seconds)
    assert profiled.eta_high_seconds == pytest.approx(plain.eta_high_seconds)
    assert profiled.phase_seconds["other"] == 4 * 3000
    assert profiled.counters.step_seconds == 4 * (50 + 20 * 9)


def test_a_long_export_is_no_stall_and_adds_no_patience(recorder, clock, monkeypatch):
    stalled = []
    with recorder(stall_after="200s") as rec:  # a pause has six times that
        slow_to_start_and_export(monkeypatch, clock, lambda: stalled.append(rec.status().stalled))
        ask(rec, steps=1)
        for _ in rec.batches(range(3)):
            steps(rec, 1, clock)
        clock.advance(1201)
        assert (stalled, rec.status().stalled) == ([False] * 3, True)
