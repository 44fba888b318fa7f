"""A history as one of TensorBoard's event files."""

import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary.writer.record_writer import RecordWriter

from trainmon.runtime.directory.layout import folder_name
from trainmon.runtime.history.attempts import RunHistory
from trainmon.runtime.history.backlog import TIMESTAMP
from trainmon.runtime.history.reading import recorded_columns

_ROWS_AT_ONCE = 4096


def write_event_file(history: RunHistory, folder: Path) -> Path:
    """The file is named after the run, so a second export replaces the first and nothing else."""
    path = _place(history, folder)
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".trainmon-{secrets.token_hex(8)}.tmp")
    try:
        with draft.open("xb") as file:
            writer = RecordWriter(file)
            for event in _events(history):
                writer.write(event.SerializeToString())
        return draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _place(history: RunHistory, folder: Path) -> Path:
    """TensorBoard joins a folder's event files into one run, so this one keeps clear of others."""
    file_name = f"events.out.tfevents.trainmon.{history.key}"
    apart = folder / f"{folder_name(history.name)}-{history.run_id[:8]}" / file_name
    if (folder / file_name).exists():
        return folder / file_name
    return apart if apart.exists() or any(folder.glob("*tfevents*")) else folder / file_name


def _events(history: RunHistory) -> Iterator[Any]:
    """One for each step. A score at step 0 gets the time at which the run began."""
    began = history.parts()[0].attempt.started_timestamp_seconds
    rows, recorded = recorded_columns(history)
    timed_steps, times = recorded.pop(TIMESTAMP)
    wall_times = np.interp(rows, np.append(0, timed_steps), np.append(began, times))
    yield Event(wall_time=began, file_version="brain.Event:2")
    for start in range(0, len(rows), _ROWS_AT_ONCE):
        some = slice(start, start + _ROWS_AT_ONCE)
        moments = zip(rows[some].tolist(), wall_times[some].tolist(), strict=True)
        events = {step: Event(step=step, wall_time=time) for step, time in moments}
        for tag, (steps, values) in recorded.items():
            within = slice(*steps.searchsorted([min(events), max(events) + 1]))
            for step, value in zip(steps[within].tolist(), values[within].tolist(), strict=True):
                events[step].summary.value.add(tag=tag, simple_value=value)
        yield from events.values()
