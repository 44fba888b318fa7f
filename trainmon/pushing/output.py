"""The output that pushes a run's metrics."""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from functools import partial
from typing import NamedTuple

from trainmon.core.events import Ended, RunEvent, Stamped
from trainmon.core.status import Status
from trainmon.pushing.backlog import Backlog
from trainmon.pushing.receiver import NO_ANSWER, TIMEOUT_SECONDS, Receiver, Trouble
from trainmon.pushing.sampler import INTERVAL_SECONDS, Sampler
from trainmon.pushing.wire import compress
from trainmon.runtime.futures import in_background
from trainmon.runtime.once import Once

END_SECONDS = 3.0  # the longest that the receiver can hold up the exit

_HANDOVER_SECONDS = 0.01


class _Attempt(NamedTuple):
    began_at: float
    outcome: Future[Trouble | None]


class Pusher:
    """Has one request under way at most, which keeps the samples in order.

    The request has a thread of its own, since no timeout bounds a name lookup or a slow answer.
    Only the run's end waits for it. Until then, each write takes the outcome of the one before.
    """

    def __init__(self, url: str, clock: Callable[[], float] = time.monotonic) -> None:
        self.name = "push"
        self.heartbeat_seconds: float | None = INTERVAL_SECONDS
        self._receiver, self._sampler, self._backlog = Receiver(url), Sampler(), Backlog()
        self._clock, self._warn = clock, Once()
        self._attempt: _Attempt | None = None
        self._is_open = self._has_ended = False

    def patience_seconds(self, event: RunEvent) -> float:
        """The end can't wait for a heartbeat or for `close`: an aborted run gets to neither."""
        return _HANDOVER_SECONDS if isinstance(event, Ended) else 0.0

    def write(self, events: Sequence[Stamped], status: Status) -> None:
        # The first write comes before a resume, and would show a fall to step 0 at each restart.
        was_open, self._is_open = self._is_open, True
        if not was_open or self._has_ended:
            return
        self._take_outcome()
        if self._backlog.add(self._sampler.sample(status)):
            self._warn("push: too much waits for the receiver, so the oldest is dropped", "full")
        if status.phase == "ended":
            self._has_ended = True
            self._send_the_rest()
        else:
            self._send_if_due()

    def close(self) -> None:
        pass

    def _send_the_rest(self) -> None:
        deadline = self._clock() + END_SECONDS
        self._backlog.reset_backoff()
        while self._backlog and max(now := self._clock(), self._backlog.due_at) < deadline:
            if self._attempt:
                wait([self._attempt.outcome], deadline - now)
                self._take_outcome()
            else:
                time.sleep(max(0.0, self._backlog.due_at - now))
                self._send_if_due()
        if self._backlog:
            self._warn(
                f"push: the receiver did not take the final values within {END_SECONDS:g} s, so "
                "the run may show there as vanished",
                "end",
            )

    def _send_if_due(self) -> None:
        if not self._attempt and (now := self._clock()) >= self._backlog.due_at:
            post = partial(self._receiver.post, compress(self._backlog.batch()))
            self._attempt = _Attempt(now, in_background("push", post))

    def _take_outcome(self) -> None:
        if not self._attempt:
            return
        began_at, outcome = self._attempt
        if not outcome.done():
            if self._clock() - began_at > TIMEOUT_SECONDS:
                self._report(NO_ANSWER)
            return
        self._attempt = None
        trouble = outcome.result()
        if trouble and trouble.may_pass:
            self._backlog.back_off(began_at)
        else:
            self._backlog.settle()
        if trouble:
            self._report(trouble)

    def _report(self, trouble: Trouble) -> None:
        sequel = "the samples are tried again" if trouble.may_pass else "those samples are lost"
        self._warn(f"push: {trouble.cause}. Training goes on, and {sequel}", trouble.kind)
