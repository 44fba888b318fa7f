"""What is wrong with a run. The page, the command, the metrics and notifications all go by this."""

from dataclasses import dataclass

from trainmon.core import events
from trainmon.core.intervals import format_duration, plural
from trainmon.core.saves import Failure
from trainmon.core.status import FINDING_KINDS, Finding, FindingKind, Status

LAG_SHARE = 0.2  # of a step, by which a straggler is behind
LAG_SECONDS = 10.0  # for which it has to be, as the lag is estimated from samples

# A finding shows in the status at once, but its opening and its closing become events only once
# they have lasted this long. Otherwise a figure near its limit would fill the log.
_SETTLING_SECONDS: dict[FindingKind, float] = {"stalled": 1, "straggler": 20, "will_not_fit": 60}


@dataclass
class _Case:
    finding: Finding | None = None
    changed_at: float = 0.0  # when it last opened or closed
    announced: Finding | None = None


class Findings:
    """Its caller holds one lock around each call, and passes on the events that they return."""

    def __init__(self) -> None:
        self._cases = {kind: _Case() for kind in FINDING_KINDS}
        self._lagging_since: float | None = None

    @property
    def open(self) -> tuple[Finding, ...]:
        return tuple(case.finding for case in self._cases.values() if case.finding)

    def report(
        self, kind: FindingKind, message: str | None, since_step: int, now: float
    ) -> list[events.RunEvent]:
        """Opens or rewords a finding, or closes it where there is no message."""
        case = self._cases[kind]
        if bool(message) != bool(case.finding):
            case.changed_at = now
        case.finding = finding = Finding(kind, since_step, message) if message else None
        if now - case.changed_at < _SETTLING_SECONDS.get(kind, 0.0):
            return []
        announced, case.announced = case.announced, finding
        if finding:
            return [] if announced else [events.Found(finding)]
        return [events.Recovered(announced)] if announced else []

    def examine(self, status: Status, failure: Failure | None, now: float) -> list[events.RunEvent]:
        """For the findings that the figures show. The guard reports a divergence by itself."""
        lag = _lag(status)
        if not lag or self._lagging_since is None:
            self._lagging_since = now if lag else None
        has_lagged = self._lagging_since is not None and now - self._lagging_since >= LAG_SECONDS
        is_held = self._cases["diverged"].finding is not None
        messages: dict[FindingKind, str | None] = {
            "stalled": _stall(status),
            "save_failing": _failure(failure) if failure or is_held else _overdue(status),
            "straggler": lag if has_lagged else None,
            "will_not_fit": _shortfall(status),
        }
        news = []
        for kind, message in messages.items():
            case = self._cases[kind]
            if status.stop_reason and kind in ("straggler", "will_not_fit"):
                case.announced = message = None  # it no longer matters, which is no recovery
            since_step = case.finding.since_step if case.finding else status.step
            if failure and kind == "save_failing":
                since_step = min(since_step, failure.since_step)
            news += self.report(kind, message, since_step, now)
        return news


def _stall(status: Status) -> str | None:
    if not (status.stalled or status.stop_reason == "stalled"):
        return None
    seconds = status.timestamp_seconds - (status.last_progress_timestamp_seconds or 0.0)
    is_save = status.save_in_flight and status.phase != "save"
    what = "A save or a step has hung" if is_save else "There has been no progress"
    lasted = "" if is_save else f" for {format_duration(seconds)}"
    return (
        f"{what}{lasted} in the phase '{status.phase}' after step {status.step}; "
        "`trainmon stacks` shows where the run is stuck."
    )


def _failure(failure: Failure | None) -> str | None:
    return failure and (
        f"Saves have failed since step {failure.since_step} ({failure.cause}); "
        "mend the cause, then try `trainmon checkpoint`."
    )


def _overdue(status: Status) -> str | None:
    interval = status.save_interval_seconds
    if interval is None or status.unsaved_seconds <= 2 * interval + 60:
        return None
    return (
        f"A save is due every {format_duration(interval)}, but no checkpoint has the last "
        f"{plural(status.unsaved_steps, 'step')} ({format_duration(status.unsaved_seconds)}); "
        "`trainmon checkpoint` tries one and says why it fails."
    )


def _lag(status: Status) -> str | None:
    if not (status.ranks and status.seconds_per_step):
        return None
    slowest, share = status.ranks.slowest, LAG_SHARE * status.seconds_per_step
    if slowest.lag_seconds <= share:
        return None
    extra_wait = slowest.data_wait_seconds - status.ranks.data_wait_min_seconds
    culprit = "its loader and its disk" if extra_wait > share else "what else runs on that host"
    return (
        f"Rank {slowest.rank} on {slowest.host} is {format_duration(slowest.lag_seconds)} behind "
        f"in each step of {format_duration(status.seconds_per_step)}; look at {culprit}."
    )


def _shortfall(status: Status) -> str | None:
    if status.finishes_before_deadline is not False:
        return None
    needed, left = status.eta_high_seconds or 0.0, status.deadline_seconds or 0.0
    return (
        f"The run may need {format_duration(round(needed))} more and has "
        f"{format_duration(round(left))}, so it will stop at its time limit; "
        "raise the limit, or plan to run it again."
    )
