"""What is wrong with a run. The page, the command, the metrics and notifications all go by this."""

from dataclasses import dataclass

from trainmon.core import events
from trainmon.core.intervals import format_duration, plural, roughly
from trainmon.core.saves import Failure
from trainmon.core.status import FINDING_KINDS, Finding, FindingKind, Status

LAG_SHARE = 0.2  # of a step, by which a straggler is behind
LAG_SECONDS = 10.0  # for which it has to be, as the lag is estimated from samples

# A finding shows in the status at once, but its opening and its closing become events only once
# they have lasted this long. Otherwise a figure near its limit would fill the log.
_SETTLING_SECONDS: dict[FindingKind, float] = {"stalled": 1, "straggler": 20, "will_not_fit": 60}
_OVERDUE_SETTLING_SECONDS = 60.0  # the late save may be under way. A failed one is news at once

_ABOUT_STEPS_TO_COME: tuple[FindingKind, ...] = (
    "straggler",
    "will_not_fit",
    "slowed",
    "input_bound",
)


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
        self,
        kind: FindingKind,
        message: str | None,
        since_step: int,
        now: float,
        settling_seconds: float = 0.0,
        *,
        is_news: bool = False,
    ) -> list[events.RunEvent]:
        """Opens or rewords a finding, or closes it where there is no message.

        New words are announced only if they are news.
        """
        case = self._cases[kind]
        if bool(message) != bool(case.finding):
            case.changed_at = now
        case.finding = finding = Finding(kind, since_step, message) if message else None
        if now - case.changed_at < settling_seconds:
            return []
        announced, case.announced = case.announced, finding
        if finding:
            return [] if announced and not is_news else [events.Found(finding)]
        return [events.Recovered(announced)] if announced else []

    def examine(self, status: Status, failure: Failure | None, now: float) -> list[events.RunEvent]:
        """For the findings that the figures show. The guard and the diagnosis report their own."""
        news = []
        if status.stop_reason:  # these no longer matter, which is no recovery
            self._cases |= {kind: _Case() for kind in _ABOUT_STEPS_TO_COME}
        for kind, message in self._messages(status, failure, now).items():
            case = self._cases[kind]
            if status.stop_reason and kind in _ABOUT_STEPS_TO_COME:
                continue
            earlier = case.finding or case.announced
            since_step = min(earlier.since_step, status.step) if earlier else status.step
            if failure and kind == "save_failing":
                since_step = min(since_step, failure.since_step)
            settling = _settling_seconds(kind, status, is_late=bool(message and not failure))
            news += self.report(kind, message, since_step, now, settling)
        return news

    def _messages(
        self, status: Status, failure: Failure | None, now: float
    ) -> dict[FindingKind, str | None]:
        messages, cases = _read_figures(status), self._cases
        if not messages["straggler"]:
            self._lagging_since = None
        elif self._lagging_since is None:
            self._lagging_since = now
        if self._lagging_since is not None and now - self._lagging_since < LAG_SECONDS:
            messages["straggler"] = None
        if failure:
            messages["save_failing"] = _failure(status, failure)
        elif cases["diverged"].finding and not cases["save_failing"].finding:
            messages["save_failing"] = None  # the guard is holding saves back
        if status.stop_reason == "error" and (stall := cases["stalled"].finding):
            messages["stalled"] = stall.message  # a collective that times out is no recovery
        return messages


def findings_from_figures(status: Status) -> tuple[Finding, ...]:
    """For the status of a release that had no findings. Their onset is not known."""
    return tuple(
        Finding(kind, status.step, message)
        for kind, message in _read_figures(status).items()
        if message and not (status.stop_reason and kind in _ABOUT_STEPS_TO_COME)
    )


def _settling_seconds(kind: FindingKind, status: Status, *, is_late: bool) -> float:
    if status.stop_reason in ("stalled", "error"):
        return 0.0  # there may be no later look
    if kind == "save_failing":
        return _OVERDUE_SETTLING_SECONDS if is_late and not status.stop_reason else 0.0
    return _SETTLING_SECONDS[kind]


def _read_figures(status: Status) -> dict[FindingKind, str | None]:
    return {
        "stalled": _stall(status),
        "save_failing": _overdue(status),
        "straggler": _lag(status),
        "will_not_fit": _shortfall(status),
    }


def _stall(status: Status) -> str | None:
    if status.stop_reason == "stalled":
        return (
            f"The run made no progress after step {status.step}; "
            "the files stacks-rank-N.txt in its folder show where it was stuck."
        )
    if not status.stalled:
        return None
    what = "There has been no progress"
    if status.save_in_flight and status.phase != "save":
        what = "A background save or the loop has hung"  # and steps may be going on
    elif last_progress := status.last_progress_timestamp_seconds:
        what += f" for {roughly(status.timestamp_seconds - last_progress)}"
    return (
        f"{what} in the phase '{status.phase}' after step {status.step}; "
        "`trainmon stacks` shows where the run is stuck."
    )


def _failure(status: Status, failure: Failure) -> str:
    then = "before the next run" if status.stop_reason else "and try `trainmon checkpoint`"
    return (
        f"Saves have failed since step {failure.since_step} ({failure.cause}); "
        f"mend the cause {then}."
    )


def _overdue(status: Status) -> str | None:
    interval = status.save_interval_seconds
    if interval is None or status.unsaved_seconds <= 2 * interval + 60:
        return None
    advice = "`trainmon checkpoint` tries one and says why it fails"
    return (
        f"A save is due every {format_duration(interval)}, but no checkpoint has the last "
        f"{plural(status.unsaved_steps, 'step')} ({roughly(status.unsaved_seconds)}); "
        f"{'check that the loop saves when asked' if status.stop_reason else advice}."
    )


def _lag(status: Status) -> str | None:
    if not (status.ranks and status.seconds_per_step):
        return None
    slowest, share = status.ranks.slowest, LAG_SHARE * status.seconds_per_step
    if slowest.lag_seconds <= share:
        return None
    extra_wait = slowest.data_wait_seconds - status.ranks.data_wait_min_seconds
    if slowest.device_starved_seconds is not None:
        extra_wait = min(extra_wait, slowest.device_starved_seconds)
    culprit = "its loader and its disk" if extra_wait > share else "what else runs on that host"
    if (slowest.device_lag_seconds or 0.0) > max(share, extra_wait):
        reasons = ", ".join(slowest.device_throttle_reasons)
        culprit = "its GPU, which is slower than the others"
        culprit += f" and throttled ({reasons})" if reasons else ""
    return (
        f"Rank {slowest.rank} on {slowest.host} is {format_duration(slowest.lag_seconds)} behind "
        f"in each step of {format_duration(status.seconds_per_step)}; look at {culprit}."
    )


def _shortfall(status: Status) -> str | None:
    if status.finishes_before_deadline is not False:
        return None
    needed, left = status.eta_high_seconds or 0.0, status.deadline_seconds or 0.0
    return (
        f"The run may need {roughly(needed)} more, and has {roughly(left)} for that and its "
        "last save; raise its time limit, or plan to run it again."
    )
