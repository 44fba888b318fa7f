"""Logs, segments and the cap, against a plain account of the same values."""

import itertools
import json
import math
import os
import shutil
import uuid
from contextlib import suppress
from pathlib import Path
from unittest import mock

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from tests.support import sweep, tries
from trainmon.core.status import Status
from trainmon.runtime.directory import files
from trainmon.runtime.history import cap, event_log, reading, segments, writer
from trainmon.runtime.history.attempts import Attempt, RunHistory, history_folder
from trainmon.runtime.history.backlog import Backlog


class Process:
    """Drives the writer as the output does."""

    def __init__(self, run_id=None, first_step=0):
        self.run_id, self.step, self.writer = (
            run_id or uuid.uuid4().hex,
            first_step,
            writer.Writer(),
        )
        facts = {"name": "run", "host": "here", "command": (), "started_timestamp_seconds": 0.0}
        path, process_id = history_folder() / self.run_id, uuid.uuid4().hex
        self.writer.open(Attempt(path=path, process_id=process_id, first_step=first_step, **facts))

    def write(self, values, tidy=True):
        """None is a step without the value."""
        backlog, steps = Backlog(), range(self.step + 1, self.step + 1 + len(values))
        backlog.add("step_seconds", steps, [1.0] * len(values))
        if given := {s: v for s, v in zip(steps, values, strict=True) if v is not None}:
            backlog.add("scalars/x", list(given), list(given.values()))
        self.writer.append_values(backlog.series)
        self.step = steps[-1]
        facts = {"name": "run", "run_id": self.run_id, "host": "here", "timestamp_seconds": 0.0}
        self.writer.write_status(Status(phase="compute", step=self.step, **facts))
        if tidy:
            self.writer.tidy()

    @property
    def history(self):
        return RunHistory.of(self.run_id, "run")

    @property
    def folder(self):
        return self.history.latest.path

    def values(self):
        steps, values = reading.series(self.history).get("scalars/x", (np.empty(0),) * 2)
        return dict(zip(steps.tolist(), values.tolist(), strict=True))

    def size(self):
        return sum(path.stat().st_size for path in self.folder.parent.rglob("*.*"))


def bucket(points):
    finite = {step: value for step, value in points if math.isfinite(value)}
    low, high = (f(finite, key=finite.get, default=None) for f in (min, max))
    mean = pytest.approx(sum(finite.values()) / len(finite), abs=1e-9) if finite else None
    return (
        points[0][0],
        points[-1][0],
        len(finite),
        mean,
        finite.get(low),
        low,
        finite.get(high),
        high,
    )


VALUES = st.sampled_from([None, math.nan, math.inf]) | st.integers(-50, 50).map(float)
WRITES = st.lists(st.lists(VALUES, min_size=1, max_size=12), min_size=1, max_size=6)


@settings(max_examples=tries(80))
@given(
    attempts=st.lists(st.tuples(st.floats(0.01, 1), WRITES), min_size=1, max_size=3),
    appends=st.integers(1, 4),
    small=st.sampled_from([0, 10**6]),
    first=st.integers(0, 20),
    span=st.integers(0, 100),
    points=st.sampled_from([2, 5, 1000]),
)
def test_both_readers_agree_with_a_plain_account(attempts, appends, small, first, span, points):
    expected, process = {}, None
    with (
        mock.patch.object(writer, "LOG_APPENDS", appends),
        mock.patch("trainmon.runtime.history.points._POINTS_AT_ONCE", 7),
        mock.patch.multiple(segments, SUMMARY_WIDTH=4, SMALL_SEGMENT_VALUES=small),
    ):
        for share, writes in attempts:
            if process:
                resumed = process.history.latest.first_step
                resumed += math.ceil(share * (process.step - resumed))
            process = Process(process.run_id, resumed) if process else Process()
            expected = {step: value for step, value in expected.items() if step <= process.step}
            for values in writes:
                expected |= {s: v for s, v in enumerate(values, process.step + 1) if v is not None}
                process.write(values)

    assert repr(process.values()) == repr(expected)
    drawn = reading.curves(process.history, first=first, last=first + span, points=points)
    json.dumps(drawn, allow_nan=False)
    width, last = drawn["width"], min(first + span, process.step)
    shown = [p for p in expected.items() if first // width <= p[0] // width <= last // width]
    groups = [list(group) for _, group in itertools.groupby(shown, lambda p: p[0] // width)]
    curve = drawn["series"].get("scalars/x", {"not_finite": []})
    faults = [[step for step, value in group if not math.isfinite(value)] for group in groups]
    assert curve.pop("not_finite") == [[steps[0], len(steps)] for steps in faults if steps]
    assert list(zip(*curve.values(), strict=True)) == list(map(bucket, groups))
    assert (drawn["last_step"], drawn["gaps"], len(groups) <= points) == (process.step, [], True)


def test_the_mean_of_huge_values_is_finite():
    process = Process()
    process.write([1.7e308] * 63)
    assert reading.curves(process.history, width=64)["series"]["scalars/x"]["mean"] == [1.7e308]


@pytest.mark.parametrize("filler", [b"", b"\0", b"\xff"], ids=["cut", "zeros", "ones"])
def test_a_torn_end_is_ignored(filler):
    process = Process()
    process.write([1.0, 2.0])
    log = process.folder / "log-1.arrows"
    whole = log.stat().st_size
    process.write([3.0])
    data = log.read_bytes()
    for size in sweep(range(0, len(data) - 8, 3)):
        log.write_bytes(data[:size].ljust(len(data), filler) if filler else data[:size])
        if not whole - 8 < size < whole:  # where only the zeros of a small number are missing
            assert process.values() == ({1: 1, 2: 2} if size >= whole else {}), size


def test_a_torn_line_among_the_events_is_passed_over():
    process = Process()
    event = {"kind": "save", "step": 1, "timestamp_seconds": 0.0, "text": "é\n\u2028"}
    process.writer.append_events([event])
    with (process.folder / "events.jsonl").open("ab") as file:
        file.write(b'[1]\n\xff\x00\n{"kind": "sa')
    assert process.history.events() == [event | {"attempt": 1}]


def test_a_kill_at_any_change_of_a_seal_loses_nothing(monkeypatch, tmp_path):
    monkeypatch.setattr(writer, "LOG_APPENDS", 1)
    process, moments = Process(), []
    process.write([1.0, 2.0])
    process.write([3.0], tidy=False)
    folder = process.folder

    def copied_before(change):
        def changed(*args, **kwargs):
            moments.append(shutil.copytree(folder, tmp_path / str(len(moments))))
            return change(*args, **kwargs)

        return changed

    with monkeypatch.context() as patch:
        for name in ("replace", "unlink"):
            patch.setattr(Path, name, copied_before(getattr(Path, name)))
        process.writer.tidy()
    assert len(moments) == 5
    for moment in moments:
        shutil.rmtree(folder.parent)
        shutil.copytree(moment, folder)
        assert process.values() == {1: 1, 2: 2, 3: 3}
        Process(process.run_id, 3).write([4.0])
        assert process.values() == {1: 1, 2: 2, 3: 3, 4: 4}
        assert len(list(folder.iterdir())) == 4  # the attempt, its status and one segment


def test_a_reader_follows_a_seal_that_takes_its_log_away(monkeypatch):
    process, listed = Process(), segments.Contents.of
    process.write([1.0, 2.0])

    def seal_after_listing(folder):
        monkeypatch.undo()
        contents = listed(folder)
        segments.seal(folder)
        return contents

    history = process.history
    monkeypatch.setattr(segments.Contents, "of", seal_after_listing)
    assert reading.series(history)["scalars/x"][1].tolist() == [1, 2]


def test_past_the_cap_the_oldest_steps_are_thinned_and_every_spike_stays(monkeypatch):
    monkeypatch.setattr(cap, "MAX_RUN_BYTES", 100_000)
    monkeypatch.setattr(writer, "LOG_APPENDS", 1)
    monkeypatch.setattr(segments, "SMALL_SEGMENT_VALUES", 0)
    values = np.random.default_rng(0).random(200_000)
    spikes = {step: (-1) ** step * 9.0 for step in range(5, 200_000, 9001)}
    values[np.array([*spikes]) - 1], values[12_344] = list(spikes.values()), math.nan
    process = Process()
    for index, part in enumerate(values.reshape(100, -1)):
        if index == 30:
            process = Process(process.run_id, process.step)
        process.write(part.tolist())
        assert process.size() <= cap.MAX_RUN_BYTES

    kept = process.values()
    assert_array_equal(list(kept.values()), values[np.array([*kept]) - 1])
    assert {*spikes, 12_345, *range(198_001, 200_001)} <= kept.keys()
    for first, last in ((None, None), (9000, 9010)):
        drawn = reading.curves(process.history, first=first, last=last)
        x = drawn["series"]["scalars/x"]
        shown = {*x["low_step"], *x["high_step"]}
        assert shown >= (spikes.keys() if first is None else {9006})
        assert drawn["gaps"] == []
    assert sum(reading.curves(process.history)["series"]["scalars/x"]["count"]) == 199_999


def test_a_resume_into_a_thinned_stretch_shows_no_step_that_it_undid():
    process = Process()
    process.write([1.0] * 9 + [5.0] + [1.0] * 20 + [99.0])
    segments.seal(process.folder)
    (process.folder / "steps-1-1.arrows").unlink()
    Process(process.run_id, 20).write([2.0])
    assert process.values() == {1: 1, 21: 2}
    assert max(reading.curves(process.history)["series"]["scalars/x"]["high"]) == 2


def test_past_their_share_the_most_frequent_events_are_thinned(monkeypatch):
    monkeypatch.setattr(cap, "MAX_RUN_BYTES", 128 * 5000)
    process = Process()
    kinds = ["start", *["save"] * 500, "warning", "save"]
    process.writer.append_events(
        [{"kind": k, "step": n, "timestamp_seconds": 0.0, "text": ""} for n, k in enumerate(kinds)]
    )
    process.writer.tidy()
    steps = [event["step"] for event in process.history.events()]
    assert (steps[:2], steps[-2:]) == ([0, 1], [501, 502])
    assert 2500 < (process.folder / "events.jsonl").stat().st_size <= 5000


def test_events_that_cannot_be_read_are_not_thinned_to_nothing(tmp_path):
    path = tmp_path / "events.jsonl"
    events = [{"kind": "save", "step": n, "timestamp_seconds": 0.0, "text": ""} for n in range(9)]
    event_log.append_events(path, events)
    stale = mock.patch.object(files, "reading", side_effect=OSError("Stale file handle"))
    with stale, suppress(OSError):
        event_log.thin_events(path)
    assert list(event_log.read_events(path)) == events


def test_the_files_open_in_plain_pyarrow():
    process = Process()
    process.write([0.5, None, 0.25])
    segments.seal(process.folder)
    rows = pa.ipc.open_stream(os.fspath(process.folder / "steps-1-1.arrows")).read_all().to_pylist()
    assert rows[1] == {
        "series": "scalars/x", "first_steps": [1, 3], "lengths": [1, 1], "values": [0.5, 0.25]
    }  # fmt: skip
