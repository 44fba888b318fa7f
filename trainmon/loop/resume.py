"""Carries a run from one process to the next: its state, and its journal in the run directory."""

import copy
import logging
import time
from typing import Any

from pydantic import ValidationError

from trainmon.core.state import FORMAT_VERSION, History, State, read_state
from trainmon.core.status import Checkpoint
from trainmon.loop.run import Run
from trainmon.loop.snapshot import add_known, job_share
from trainmon.runtime.directory.rundir import RunFolder

logger = logging.getLogger("trainmon")


def dump(run: Run) -> dict[str, Any]:
    with run.lock:
        run.fold()
        job = job_share(run)
        return State(
            format_version=FORMAT_VERSION,
            run_id=run.id,
            place=run.position.place(),
            samples=add_known(run.earlier_samples, job.samples),
            tokens=add_known(run.earlier_tokens, job.tokens),
            save_seconds=run.saves.longest_seconds,
            save_blocked_seconds=run.saves.blocked_seconds,
            history=history(run),
            forecast=run.forecast.state_dict(),
        ).model_dump()


def load(run: Run, data: object) -> None:
    """Changes nothing unless the whole state is sound."""
    if run.steps_here or run.position.batches != run.position.batches_at_step:
        raise RuntimeError("load_state_dict() must come before the first batch and step")
    state = read_state(data)
    forecast = copy.deepcopy(run.forecast)
    try:
        forecast.load_state_dict(state.forecast)
    except ValueError as error:
        raise ValueError(f"the trainmon state is damaged at forecast: {error}") from None
    with run.lock:
        run.id, run.forecast = state.run_id, forecast
        run.first_step = state.place.step
        run.position.move_to(state.place)
        run.earlier_samples, run.earlier_tokens = state.samples, state.tokens
        run.resumed_from = state.history
        run.past = state.history.restarted(None, run.started_timestamp)
        run.saves.last = Checkpoint(
            state.place.step, timestamp_seconds=state.history.timestamp_seconds
        )
        if state.save_seconds is not None:
            run.measure_save(state.save_seconds, state.save_blocked_seconds or 0.0)
    run.note("resume", f"Resumed at step {state.place.step}")
    run.alarm.ring()


def history(run: Run) -> History:
    with run.lock:
        seconds = run.timeline.totals(run.clock())
        return run.past.model_copy(
            update={
                "step": run.position.step,
                "timestamp_seconds": time.time(),
                "elapsed_seconds": run.past.elapsed_seconds + sum(seconds.values()),
                "productive_seconds": run.past.productive_seconds + seconds["compute"],
            }
        )


def copy_past_to_all_ranks(run: Run) -> None:
    """Only rank 0 reads the journal, but any rank's state may be the one that is stored."""
    if run.ranks.size > 1 and run.resumed_from:
        run.past = History.model_validate(run.ranks.share(run.past.model_dump()))


class Journal:
    """How far the run got after its last checkpoint, which is all that a SIGKILL leaves."""

    def __init__(self, run: Run, folder: RunFolder) -> None:
        self._run, self._folder = run, folder
        self._read_for: History | None = None

    def read(self) -> None:
        run = self._run
        if run.resumed_from:
            run.past = run.resumed_from.restarted(self._last_seen(), run.started_timestamp)
            self._read_for = run.resumed_from
            logger.info("resuming at step %d, restart %d", run.first_step, run.past.restarts)

    def write(self) -> None:
        run = self._run
        with run.lock:
            # Not over an earlier process's entry that is yet to be read.
            if not run.position.step or run.resumed_from is not self._read_for:
                return
            run_id, entry = run.id, history(run)
        self._folder.write_journal(run_id, entry.model_dump())

    def _last_seen(self) -> History | None:
        try:
            return History.model_validate(self._folder.read_journal(self._run.id))
        except ValidationError:
            return None
