"""What the messages say: which run, what happened at which step, what to do, and where it ran."""

import shlex
from collections.abc import Sequence

from trainmon.core.events import RolledBack
from trainmon.core.intervals import format_duration, plural
from trainmon.core.status import RUN_ME_AGAIN, Checkpoint, Finding, FindingKind, Status, exit_code
from trainmon.notifying.message import Level, Message
from trainmon.runtime.terminal import text

_RUNS_IN_A_MESSAGE = 10
_TROUBLES: dict[FindingKind, str] = {
    "diverged": "diverged",
    "stalled": "stalled",
    "save_failing": "is failing to save",
    "straggler": "has a slow rank",
    "will_not_fit": "will not finish in time",
    "slowed": "slowed down",
    "input_bound": "began to wait for data",
}


def found(finding: Finding, status: Status, page: str | None) -> Message:
    is_divergence = finding.kind == "diverged"
    title = f"{status.name} {_TROUBLES[finding.kind]} at step {finding.since_step}"
    checkpoint = _last_good(status) if is_divergence else _last(status)
    level: Level = "failure" if finding.kind in text.GRAVE_KINDS else "warning"
    return Message(level, title, [finding.message, checkpoint, *_where(status, page)])


def rolled_back(event: RolledBack, status: Status, page: str | None) -> Message:
    lines = [
        f"It went back from step {event.from_step} to step {event.checkpoint.step}, and trains on "
        f"with later data. Rollbacks left before it stops: {event.tries_left}.",
        "There is nothing to do now. If it happens again, look at the learning rate and the data.",
    ]
    title = f"{status.name} diverged at step {event.onset_step} and was rolled back"
    return Message("warning", title, [*lines, *_where(status, page)])


def ended(status: Status) -> Message:
    divergence = text.divergence(status)
    code, ending = exit_code(status.stop_reason), text.ending(status)
    title = f"{status.name} {ending} at step {status.step}"
    if divergence and not status.error:
        title = f"{status.name} diverged at step {divergence.since_step}"
    has_diverged = divergence is not None or status.stop_reason == "diverged"
    lasted = format_duration(status.elapsed_seconds)
    lines = [
        f"It {ending} at step {text.steps(status)} after {lasted}.",
        status.error,
        *(finding.message for finding in status.findings),
        None if has_diverged else _what_next(status),  # the finding says it
        _last_good(status) if has_diverged else _last(status),
        text.join(*text.first_few(status.scalars, "scalar")),
    ]
    level: Level = "failure" if code == 1 or has_diverged else "warning" if code else "success"
    return Message(level, title, [*filter(None, lines), *_where(status)])


def lost(runs: Sequence[tuple[Status, bool]]) -> Message:
    """Takes the last status of each run, and whether its process is known to be dead."""
    advice = (
        "Look in the job's log for a lack of memory or a failed node, and run it again "
        "unless it is queued or still exists."
    )
    fates = [
        f"{status.name} {'was killed' if is_dead else 'went silent'} after step {status.step}"
        for status, is_dead in runs
    ]
    if len(runs) == 1:
        return Message("failure", fates[0], [advice, _last(runs[0][0]), *_where(runs[0][0])])
    lines = [f"{fate} on {_place(status)}." for fate, (status, _) in zip(fates, runs, strict=True)]
    if rest := lines[_RUNS_IN_A_MESSAGE:]:
        lines[_RUNS_IN_A_MESSAGE:] = [f"And {plural(len(rest), 'more run')}."]
    title = f"{len(runs)} runs were killed or went silent"
    return Message("failure", title, [*lines, advice, "To see them: trainmon list"])


def trial(host: str) -> Message:
    return Message("info", "A trial from trainmon", [f"Messages from {host} arrive here."])


def _what_next(status: Status) -> str | None:
    if exit_code(status.stop_reason) == RUN_ME_AGAIN:
        return "Run it again to go on, unless your scheduler does that."
    if exit_code(status.stop_reason):
        return "Find the cause in the run's log, and then run it again."
    return "Run it again to go on." if status.stop_reason == "requested" else None


def _last(status: Status) -> str:
    return f"Last checkpoint: {text.last_checkpoint(status)}"


def _last_good(status: Status) -> str:
    checkpoint = status.last_good_checkpoint
    return f"Last good checkpoint: {_named(checkpoint) if checkpoint else 'none'}"


def _named(checkpoint: Checkpoint) -> str:
    return text.join(f"step {checkpoint.step}", checkpoint.path)


def _where(status: Status, page: str | None = None) -> list[str]:
    command = f"trainmon open {shlex.quote(status.name)}"
    return [
        f"Run: {status.name} on {_place(status)}, at step {text.steps(status)}",
        f"Page: {text.join(page, command, separator=' or ')}",
    ]


def _place(status: Status) -> str:
    return status.host + (f" (Slurm job {status.job_id})" if status.job_id else "")
