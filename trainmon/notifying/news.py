"""Decides which of a run's events its owner hears of, and when. It does no I/O."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from trainmon.core.events import Ended, Found, Recovered, RolledBack, Stamped, Started
from trainmon.core.status import RUN_ME_AGAIN, Finding, FindingKind, Status, exit_code
from trainmon.notifying import wording
from trainmon.notifying.message import Message

SPACING_SECONDS = 15 * 60.0  # between two messages of one kind of finding
VERDICT_SECONDS = 5.0  # for a rollback or a stop to follow a divergence, and share its message


class _Untold(NamedTuple):
    event: Found | RolledBack
    due_at: float


class News:
    """`comes_back` tells whether the run will be started again with nobody's help."""

    def __init__(self, comes_back: Callable[[Status], bool]) -> None:
        self._comes_back = comes_back
        self._page: str | None = None
        self._untold: dict[FindingKind, _Untold] = {}
        self._told_at: dict[FindingKind, float] = {}
        self._has_told_of_divergence = self._has_ended = False

    def messages(self, happened: Sequence[Stamped], status: Status, now: float) -> list[Message]:
        """Call it every few seconds, with or without events."""
        if self._has_ended:  # a run that is aborted may end twice
            return []
        for stamped in happened:
            self._note(stamped, status, now)
        due = [kind for kind in self._untold if self._is_due(kind, status, now)]
        if self._has_ended and self._is_end_news(status):
            # The end has the findings that are open, but it knows nothing of a rollback.
            due = [kind for kind in due if isinstance(self._untold[kind].event, RolledBack)]
            return [*(self._tell(kind, status, now) for kind in due), wording.ended(status)]
        return [self._tell(kind, status, now) for kind in due]

    def _note(self, stamped: Stamped, status: Status, now: float) -> None:
        match event := stamped.event:
            case Started():
                self._page = event.public_url
            case Found(finding) if finding.kind == "diverged":
                self._has_told_of_divergence = False
                # One that is found before this process has taken a step came with the checkpoint.
                if not status.restarts or stamped.step != status.step - status.counters.steps:
                    self._untold["diverged"] = _Untold(event, now + VERDICT_SECONDS)
            case Found(finding) if finding.kind == "input_bound":
                if not _is_known(finding, status):
                    self._untold["input_bound"] = _Untold(event, now)
            case Found(finding):
                # A job that requeues itself is not meant to fit, and a resumed one was told before.
                is_routine = status.restarts > 0 or self._comes_back(status)
                if not (finding.kind == "will_not_fit" and is_routine):
                    self._untold[finding.kind] = _Untold(event, now)
            case RolledBack() if not self._has_told_of_divergence:
                self._untold["diverged"] = _Untold(event, now)
            case Recovered(finding):
                self._untold.pop(finding.kind, None)
            case Ended():
                self._has_ended = True

    def _is_due(self, kind: FindingKind, status: Status, now: float) -> bool:
        if now - self._told_at.get(kind, -math.inf) < SPACING_SECONDS:
            return False
        if kind == status.stop_reason:  # the end is about to say it
            return False
        return self._has_ended or now >= self._untold[kind].due_at

    def _tell(self, kind: FindingKind, status: Status, now: float) -> Message:
        event, self._told_at[kind] = self._untold.pop(kind).event, now
        if isinstance(event, RolledBack):
            return wording.rolled_back(event, status, self._page)
        self._has_told_of_divergence |= kind == "diverged"
        latest = next((f for f in status.findings if f.kind == kind), event.finding)
        return wording.found(latest, status, self._page)

    def _is_end_news(self, status: Status) -> bool:
        if exit_code(status.stop_reason) == RUN_ME_AGAIN:
            return not self._comes_back(status)
        # An evaluation that was owed finishes a run just as its last step would have.
        has_worked = status.counters.steps or status.counters.evaluations
        is_finished = status.stop_reason in ("completed", "data_exhausted")
        return bool(has_worked) or not (is_finished and status.restarts)


def _is_known(waiting: Finding, status: Status) -> bool:
    """Whether it was told of before the restart, or else as the slowdown that it came with."""
    if status.restarts and waiting.since_step <= status.step - status.counters.steps + 1:
        return True
    onsets = (finding.since_step for finding in status.findings if finding.kind == "slowed")
    return any(abs(at - waiting.since_step) <= status.step - waiting.since_step for at in onsets)
