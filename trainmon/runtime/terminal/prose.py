"""Events in words, for the log and for `Status.events`."""

import logging
from typing import NamedTuple

from trainmon.core import events
from trainmon.core.intervals import format_duration, plural
from trainmon.core.status import Event, EventKind, FindingKind
from trainmon.runtime.terminal.text import SCALARS_IN_A_LINE, first_few, join, scalars

_RESHUFFLED = (
    ". With shuffle=True these are other batches than before, unless each epoch is seeded. "
    "Recorder(state=...) keeps the order"
)
_JUMP = '. rec.batches(loader, skip="indices") would jump there without loading them'
_GO_ON = ". To go on, plan more steps or epochs. To start afresh, use another checkpoint folder"
_KEEP_PLACE = ". A loader that keeps its own place, such as a StatefulDataLoader, needs no skipping"

# A stall and a failed save have lines of their own in the log.
_FINDINGS: dict[FindingKind, tuple[int, str]] = {
    "diverged": (logging.WARNING, "recovered from the divergence"),
    "stalled": (logging.DEBUG, "recovered from the stall"),
    "save_failing": (logging.DEBUG, "saving again after the trouble"),
    "straggler": (logging.WARNING, "the ranks are even again after the lag"),
    "will_not_fit": (logging.INFO, "on time for the deadline again after the shortfall"),
    "slowed": (logging.WARNING, "back at the usual pace after the slowdown"),
    "input_bound": (logging.WARNING, "the data keeps up again after the waiting"),
}


class Prose(NamedTuple):
    kind: EventKind | None  # None keeps it out of the status
    level: int  # in the log
    text: str
    details: str = ""  # for the log alone


def as_shown(stamped: events.Stamped) -> Event | None:
    """As the status has it. Some events are for the log alone."""
    kind, _, text, _ = describe(stamped.event)
    if kind is None:
        return None
    text = text if kind in ("warning", "stall") else text[0].upper() + text[1:]
    return Event(kind, stamped.step, stamped.timestamp_seconds, text)


def describe(event: events.RunEvent) -> Prose:
    match event:
        case events.Started(host):
            return Prose("start", logging.DEBUG, f"started on {host}")
        case events.Resumed(step, None):
            return Prose("resume", logging.DEBUG, f"resumed at step {step}")
        case events.Resumed(step, path):
            return Prose("resume", logging.INFO, f"resumed at step {step} from {path}")
        case events.Damaged(path, cause, kept_at):
            text = f"{path} is damaged, so the run goes back to the checkpoint before: {cause}"
            return Prose("warning", logging.ERROR, text, f". Its files are kept in {kept_at}")
        case events.FoundComplete(step):
            text = f"the run is already complete at step {step}, so there is nothing to train"
            return Prose(None, logging.INFO, text, _GO_ON)
        case events.StillSkipping(done, batches, seconds, can_jump):
            text = f"skipped {done} of {batches} batches, {format_duration(seconds)} left"
            return Prose(None, logging.INFO, text, _JUMP if can_jump else _KEEP_PLACE)
        case events.Skipping(batches, epoch, reshuffled):
            text = f"skipping {batches} batches of epoch {epoch + 1} to resume"
            return Prose(None, logging.INFO, text, _RESHUFFLED if reshuffled else "")
        case events.Progress() | events.Ended():  # the status says it all
            return Prose(None, logging.INFO, "")
        case events.Saved(checkpoint):
            where = f" to {checkpoint.path}" if checkpoint.path else ""
            took = format_duration(checkpoint.duration_seconds or 0.0)
            return Prose("save", logging.INFO, f"saved step {checkpoint.step}{where} in {took}")
        case events.KeptBest(step, path):
            return Prose("save", logging.INFO, f"kept step {step} for its best score in {path}")
        case events.SaveFailed(step, cause, seconds, traceback):
            retry = "" if seconds is None else f", trying again in {format_duration(seconds)}"
            text = f"the save of step {step} failed{retry}: {cause}"
            return Prose("warning", logging.ERROR, text, f"\n{traceback}" if traceback else "")
        case events.Evaluated(step, seconds, scores):
            took, shown = format_duration(seconds), join(*first_few(scores, "score"))
            text = join(f"evaluated step {step} in {took}", shown, separator=": ")
            rest = join(*scalars(scores)[SCALARS_IN_A_LINE:])
            level = logging.INFO if scores else logging.DEBUG
            return Prose("evaluate", level, text, rest and f": {rest}")
        case events.EvaluationCut(step):
            text = f"cut the evaluation at step {step} short, to save in time"
            return Prose("evaluate", logging.INFO, text)
        case events.Profiled(steps, rank, path):
            whose = "" if rank is None else f" of rank {rank}"
            return Prose(None, logging.INFO, f"profiled {plural(steps, 'step')}{whose}: {path}")
        case events.Rescheduled(setting, every):
            return Prose("schedule", logging.INFO, f"set {setting} to {every}")
        case events.Stopping(reason):
            return Prose("stop", logging.DEBUG, f"stopping: {reason.replace('_', ' ')}")
        case events.Stalled(rank, phase, step, seconds, stacks):
            text = (
                f"{'' if rank is None else f'rank {rank} '}stalled in phase '{phase}' after "
                f"step {step}: no progress for {format_duration(seconds)}"
            )
            return Prose("stall", logging.ERROR, text, f". The stacks: {stacks}")
        case events.Found(finding):
            return Prose("finding", _FINDINGS[finding.kind][0], finding.message)
        case events.Recovered(finding):
            level, words = _FINDINGS[finding.kind]
            text = f"{words} that began at step {finding.since_step}"
            return Prose("recovery", min(level, logging.INFO), text)
        case events.RolledBack(_, from_step, checkpoint, _):
            text = f"rolled back from step {from_step} to step {checkpoint.step}"
            return Prose("rollback", logging.WARNING, text, ", and going on with the next batch")
        case events.Warned(text):
            return Prose("warning", logging.WARNING, text)
