"""The output that keeps every step and event of a run in the run directory."""

import time
from array import array
from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from trainmon.core import events
from trainmon.core.events import Stamped
from trainmon.core.status import Status, json_numbers
from trainmon.loop.outputs import HUNG_SECONDS, MAX_QUEUED
from trainmon.loop.run import Run
from trainmon.runtime import process
from trainmon.runtime.history.attempts import Attempt, history_folder
from trainmon.runtime.history.backlog import STEP_SECONDS, TIMESTAMP, Backlog, Stretches
from trainmon.runtime.history.event_log import gap_event
from trainmon.runtime.history.origin import Origin
from trainmon.runtime.history.points import Array
from trainmon.runtime.history.writer import Writer
from trainmon.runtime.once import Once
from trainmon.runtime.terminal import text
from trainmon.runtime.terminal.prose import as_shown

WRITE_SECONDS = 2.0

_START_SECONDS = 0.25
_PHASE_MARKS = 200  # the totals are noted each time that the process has aged by this part
_RATES = ("samples_per_second", "tokens_per_second")


class History:
    """What a write fails on is kept and tried again, while later steps fill the run's backlog."""

    def __init__(self, run: Run, secrets: Sequence[str], warn: Once) -> None:
        self._folder = history_folder()
        # Named like the publisher, so that a disk that hangs both of them is reported once.
        self.name = f"the run directory {self._folder.parent}"
        self.heartbeat_seconds: float | None = WRITE_SECONDS
        self._run, self._writer, self._warn = run, Writer(), warn
        self._origin = Origin.of_this_process(secrets)
        self._asked_name = run.settings.name or process.script_name()
        self._git_commit: str | None = None
        self._has_started = self._is_complete = False
        self._written_step = 0
        self._unwritten: deque[Backlog] = deque()
        self._rolled_back_to: int | None = None
        earlier = map(vars, run.outputs.recent.copy())  # such as a resume before the `with`
        self._events: deque[dict[str, Any]] = deque(earlier, maxlen=MAX_QUEUED)
        self._clock_offset = time.time() - run.clock()
        self._rated_step, self._phases_noted_at = 0, 0.0

    def patience_seconds(self, event: events.RunEvent) -> float:
        if isinstance(event, events.Started | events.Resumed):
            return _START_SECONDS
        return HUNG_SECONDS if isinstance(event, events.Ended) else 0.0

    def write(self, happened: Sequence[Stamped], status: Status) -> None:
        self._events += filter(None, (_record(stamped, status) for stamped in happened))
        if self._is_complete and not self._events:
            return
        was_started = self._has_started
        if not was_started:
            # Until then the name may not be the run's own.
            if not any(isinstance(stamped.event, events.Started) for stamped in happened):
                return
            self._has_started, self._git_commit = True, self._origin.git_commit()
        try:
            self._note_figures(status)
            attempt = self._attempt()
            if self._writer.open(attempt) and self._written_step > attempt.first_step:
                self._note_gap(attempt.first_step + 1, self._written_step)  # it was deleted
            self._write_values(status)
            self._take_backlog()
            self._write_values(status)
            if self._events:
                self._writer.append_events(self._events)
                self._events.clear()
            self._writer.write_status(status)
            self._is_complete = status.phase == "ended"
            if was_started and status.phase != "ended":  # the loop waits for those two writes
                self._writer.tidy()
        except OSError as error:
            self._warn(
                f"can't write the history in {self._folder} ({error}). Training goes on, and if "
                "this lasts, the history has a gap. TRAINMON_DIR chooses another directory"
            )

    def close(self) -> None:
        pass

    def _attempt(self) -> Attempt:
        run, back_to = self._run, self._rolled_back_to
        with run.lock:
            return Attempt(
                path=self._folder / run.id,
                name=run.name,
                asked_name=self._asked_name,
                process_id=run.process_id,
                host=run.host,
                command=self._origin.command,
                working_directory=self._origin.working_directory,
                git_commit=self._git_commit,
                started_timestamp_seconds=run.started_timestamp,
                first_step=run.first_step if back_to is None else back_to,
                parent=run.parent_process_id if back_to is None else run.process_id,
            )

    def _note_figures(self, status: Status) -> None:
        """Those of the status that the page draws, and that no step brings."""
        figures: dict[str, float | None] = {}
        if status.counters.steps and status.step > self._rated_step:
            self._rated_step = status.step
            figures |= {name: getattr(status, name) for name in _RATES}
        has_aged = status.elapsed_seconds > self._phases_noted_at * (1 + 1 / _PHASE_MARKS)
        if status.counters.steps and (has_aged or status.phase == "ended"):
            self._phases_noted_at = status.elapsed_seconds
            figures |= {f"phase_seconds/{phase}": s for phase, s in status.phase_seconds.items()}
        with self._run.lock:
            is_undone = status.step > self._run.position.step
            for name, value in figures.items():
                if value is not None and self._run.backlog and not is_undone:
                    self._run.backlog.add(name, [status.step], [value])

    def _take_backlog(self) -> None:
        run = self._run
        with run.lock:
            run.fold()
            backlog, run.backlog = run.backlog, Backlog()
        # The run's clock may stand still while the machine sleeps. Timestamps never run backwards.
        if (offset := time.time() - run.clock()) > self._clock_offset + 1:
            self._clock_offset = offset
        while backlog:
            if steps := backlog.series.get(STEP_SECONDS):
                ends = _ends(backlog, steps) + self._clock_offset
                backlog.series[TIMESTAMP] = replace(steps, values=array("d", ends.tobytes()))
            self._unwritten.appendleft(backlog)
            backlog = backlog.earlier

    def _write_values(self, status: Status) -> None:
        while self._unwritten:
            backlog = self._unwritten[0]
            if backlog.rollback:  # as after a resume, the steps go on in an attempt of their own
                from_step, to_step = backlog.rollback
                self._writer.write_status(replace(status, step=from_step))
                self._writer.leave()
                self._rolled_back_to = self._written_step = self._rated_step = to_step
                backlog.rollback = None
                self._writer.open(self._attempt())
            if backlog.series:
                self._writer.append_values(backlog.series)
            self._unwritten.popleft()
            if steps := backlog.series.get(STEP_SECONDS):
                self._written_step = steps.first_steps[-1] + steps.lengths[-1] - 1
            if backlog.lost:
                self._note_gap(*backlog.lost)

    def _note_gap(self, first_step: int, last_step: int) -> None:
        """Ahead of the events that wait, so that the run's end stays its last."""
        at = self._events[0]["timestamp_seconds"] if self._events else time.time()
        if len(self._events) == MAX_QUEUED:
            self._events.popleft()  # or the newest would make room
        self._events.appendleft(gap := gap_event(first_step, last_step, at))
        if self._warn.is_first(""):  # and the event's kind keeps it from following a hang's warning
            words = f"{gap['text'].lower()}, as they could not be written or kept in {self._folder}"
            self._run.outputs.post([events.Warned(words, self.name)])


def _ends(backlog: Backlog, steps: Stretches) -> Array:
    """The clock at the end of each step, which `step()` has no time to note."""
    counts, worked = np.array(backlog.step_counts), np.cumsum(steps.values)
    worked_before = np.append(0.0, worked)[counts.cumsum() - counts]
    ends: Array = worked + np.repeat(np.array(backlog.beginnings) - worked_before, counts)
    return ends


def _record(stamped: Stamped, status: Status) -> dict[str, Any] | None:
    record = {"step": stamped.step, "timestamp_seconds": stamped.timestamp_seconds}
    if isinstance(stamped.event, events.Ended):
        ending = text.join(text.ending(status).capitalize(), status.error, separator=": ")
        return {
            "kind": "end",
            **record,
            "text": ending.removesuffix(": "),
            "stop_reason": status.stop_reason,
        }
    if (shown := as_shown(stamped)) is None:
        return None
    details: dict[str, Any] = {}
    match stamped.event:
        case events.Saved(checkpoint):  # one in the background is done at a later step
            details = {"step": checkpoint.step, "path": checkpoint.path}
        case events.Resumed(step, path) | events.KeptBest(step, path):
            details = {"step": step, "path": path}
        case events.Found(finding) | events.Recovered(finding):
            details = {"finding": finding.kind, "since_step": finding.since_step}
        case events.RolledBack(onset, from_step, to):
            details = {"step": to.step, "from_step": from_step, "onset_step": onset}
        case events.Evaluated(step, _, scores):
            details = {"step": step, "scores": json_numbers(scores)}
    return vars(shown) | {key: value for key, value in details.items() if value is not None}
