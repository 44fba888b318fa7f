"""The seam through which events leave a run. No fault or hang of an output reaches the loop."""

import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Protocol

from trainmon.core.events import RunEvent, Stamped, Warned
from trainmon.core.status import Event, Status
from trainmon.runtime.once import Once
from trainmon.runtime.terminal.prose import as_shown

HUNG_SECONDS = 5.0  # also the longest wait for an output to open, or to close
MAX_QUEUED = 1000  # then the oldest are dropped
_REMEMBERED_EVENTS = 20


class Output(Protocol):
    """`write` and `close` run on a thread of the output's own. The first write has no events."""

    name: str
    heartbeat_seconds: float | None  # it is written to this often, also with no events

    def write(self, events: Sequence[Stamped], status: Status, /) -> None: ...

    def close(self) -> None: ...

    def patience_seconds(self, event: RunEvent) -> float:
        """How long the event's cause waits for it. With 0, it goes with the next heartbeat."""


class Outputs:
    """Safe on any thread. Only `post` may be called while the run's lock is held."""

    def __init__(self, step: Callable[[], int], without_secrets: Callable[[str], str]) -> None:
        self.recent: deque[Event] = deque(maxlen=_REMEMBERED_EVENTS)
        self._step, self._without_secrets = step, without_secrets
        self._queues: list[_Queue] = []
        self._once = Once()

    def open(self, output: Output, status: Callable[[], Status]) -> Callable[[float], None]:
        """Returns a way to have it written to at once, and to wait so many seconds for that."""
        self._queues.append(queue := _Queue(output, status))
        self.wait()
        return queue.hurry

    def close(self) -> None:
        """In reverse order, so that the log can still tell of another output that hangs."""
        while self._queues:
            self._queues[-1].close()
            self.wait()
            self._queues.pop()

    def emit(self, event: RunEvent) -> None:
        self.post([event])
        self.wait()

    def warn(self, text: str, kind: str = "") -> None:
        self.emit(Warned(text, kind))

    def post(self, events: Sequence[RunEvent]) -> None:
        for event in events:
            if isinstance(event, Warned):
                if event.kind and not self._once.is_first(event.kind):
                    continue
                event = replace(event, text=self._without_secrets(event.text))
            stamped = Stamped(event, self._step(), time.time())
            if shown := as_shown(stamped):
                self.recent.append(shown)
            for queue in self._queues:
                queue.put(stamped)

    def wait(self) -> None:
        for queue in self._queues[::-1]:
            if queue.hangs():
                self._report_hang(queue)

    def look_for_hangs(self) -> None:
        """For the watchdog, as no event may come for hours. It waits for nothing."""
        for queue in self._queues.copy():
            if queue.is_still_stuck():
                self._report_hang(queue)

    def _report_hang(self, queue: "_Queue") -> None:
        self.post([Warned(f"{queue.name} hangs, and training goes on", queue.name)])


class _Queue:
    """One output's thread, and the events that wait for it."""

    def __init__(self, output: Output, status: Callable[[], Status]) -> None:
        self.name, self._output = output.name, output
        self._turn = threading.Condition()
        self._events: deque[Stamped] = deque(maxlen=MAX_QUEUED)
        self._is_closing = self._seems_stuck = False
        self._sent, self._written, self._given_up_on = 1, 0, 0
        self._patience_seconds = HUNG_SECONDS
        self._busy_since: float | None = None
        self._thread = threading.Thread(None, self._serve, "trainmon-output", [status], daemon=True)
        self._thread.start()

    def put(self, stamped: Stamped) -> None:
        with self._turn:
            self._events.append(stamped)
            patience_seconds = self._output.patience_seconds(stamped.event)
            is_filling = len(self._events) > MAX_QUEUED / 4
            if patience_seconds or is_filling or not self._output.heartbeat_seconds:
                self._wake(patience_seconds)

    def hurry(self, patience_seconds: float) -> None:
        with self._turn:
            if self._is_closing:
                return
            self._wake(patience_seconds)
        self.hangs()

    def close(self) -> None:
        with self._turn:
            self._is_closing = True
            self._wake(0.0 if self._written < self._given_up_on else HUNG_SECONDS)

    def hangs(self) -> bool:
        """Waits for what was sent to be written, and tells whether the output is stuck.

        The age of a write that is under way comes off the wait, so a hang is waited for only once.
        """
        with self._turn:
            sent, seconds = self._sent, self._patience_seconds - self._busy_seconds()
            is_written = self._turn.wait_for(lambda: self._written >= sent, seconds)
            if self._patience_seconds >= HUNG_SECONDS and not is_written:
                self._given_up_on = sent  # closing would wait as long again
            self._patience_seconds = 0.0
        if is_written and self._is_closing:
            self._thread.join()
        return not is_written and self._busy_seconds() > HUNG_SECONDS * 0.9

    def is_still_stuck(self) -> bool:
        """At two looks in a row, because a long call that holds the GIL also stops a write."""
        seemed_so, self._seems_stuck = self._seems_stuck, self._busy_seconds() > HUNG_SECONDS
        return seemed_so and self._seems_stuck

    def _wake(self, patience_seconds: float) -> None:
        self._sent += 1
        self._patience_seconds = max(self._patience_seconds, patience_seconds)
        self._turn.notify_all()

    def _busy_seconds(self) -> float:
        since = self._busy_since
        return time.monotonic() - since if since else 0.0

    def _serve(self, status: Callable[[], Status]) -> None:
        output, warn, is_closing = self._output, Once(), False
        while not is_closing:
            with self._turn:
                self._turn.wait_for(lambda: self._sent > self._written, output.heartbeat_seconds)
                events, sent, is_closing = list(self._events), self._sent, self._is_closing
                self._events.clear()
                self._busy_since = time.monotonic()
            try:
                try:
                    output.write(events, status())
                finally:
                    if is_closing:
                        output.close()
            except Exception as error:
                warn(f"{self.name} failed, and training goes on: {error!r}")
            with self._turn:
                self._written, self._busy_since = sent, None
                self._turn.notify_all()
