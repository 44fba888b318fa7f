"""All that is known about one run. The training thread writes it, and any thread may read it."""

import logging
import math
import socket
import threading
import time
import uuid
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from trainmon.core.deadline import Deadline
from trainmon.core.eta import Forecast
from trainmon.core.position import Position
from trainmon.core.requests import Requests
from trainmon.core.saves import Saves
from trainmon.core.schedule import Schedule, least_loss_interval
from trainmon.core.stalls import Stall, patience_seconds
from trainmon.core.state import NO_HISTORY, History
from trainmon.core.status import Event, EventKind, Phase, Status, StopReason
from trainmon.core.steps import Steps
from trainmon.core.timeline import Timeline
from trainmon.loop.settings import Settings
from trainmon.runtime import process
from trainmon.runtime.distributed.peers import Peers
from trainmon.runtime.once import Once
from trainmon.runtime.signals import Signals
from trainmon.runtime.slurm import SlurmJob
from trainmon.runtime.values import Counts, Scalars

logger = logging.getLogger("trainmon")

_REMEMBERED_EVENTS = 20


@dataclass(slots=True)
class Alarm:
    """All that `step()` compares, to know that it has nothing else to do."""

    time: float = -math.inf
    step: float = 0
    rung: bool = False

    def ring(self) -> None:
        """Safe from any thread and from a signal handler."""
        self.rung = True


@dataclass
class Pause:
    seconds: float = 0.0  # known once it has ended; pauses within it are left out


class Run:
    """`lock` guards what is not on the fast path. It is never held across I/O or user code."""

    def __init__(self, settings: Settings, clock: Callable[[], float], age_seconds: float) -> None:
        self.settings, self.clock = settings, clock
        self.name = settings.name or process.script_name()
        self.id = uuid.uuid4().hex
        self.started_timestamp = time.time() - age_seconds
        self.lock = threading.RLock()
        self.alarm = Alarm()
        self.thread: int | None = None  # the training thread, once the run is entered

        self.timeline = Timeline(origin=clock() - age_seconds)
        self.position = Position(settings.total_steps, settings.total_epochs)
        self.steps = Steps(settings.window)
        self.scalars = Scalars(once := Once(self.warn), self.alarm.ring)
        self.sample_counts, self.token_counts = Counts("samples", once), Counts("tokens", once)
        self.forecast = Forecast()
        self.schedule = Schedule(settings.save_every, settings.eval_every, settings.log_every)
        self.saves = Saves()
        self.evaluations = 0
        self.last_evaluation_seconds: float | None = None
        self.events: deque[Event] = deque(maxlen=_REMEMBERED_EVENTS)

        self.requests = Requests(self.alarm.ring)
        self.signals = Signals(settings.signals, self.alarm.ring)
        self.job = SlurmJob.from_environment()
        self.ranks = Peers(frozenset)
        # Not read for each status: a system call costs a reader its turn with the GIL.
        self.host, self.host_memory_bytes = socket.gethostname(), process.resident_bytes()
        self.device: int | None = None
        self.peak_flops = settings.peak_flops
        self.deadline: Deadline | None = None
        self.update_deadline()

        # What earlier processes of this run left to it.
        self.resumed_from: History | None = None
        self.first_step = 0
        self.past = NO_HISTORY
        self.earlier_samples: int | None = None
        self.earlier_tokens: int | None = None

        self.stop_reason: StopReason | None = None
        self.error: str | None = None
        self.final_status: Status | None = None
        self._longest_pauses: dict[Phase, float] = {}
        self._warned: set[str] = set()

    @property
    def steps_here(self) -> int:
        return max(0, self.position.step - self.first_step)  # another thread may look amid a load

    @property
    def entered(self) -> bool:
        return self.thread is not None

    def for_the_fast_path(
        self,
    ) -> tuple[Callable[[], float], Timeline, Position, Alarm, dict[str, Any], list[Any]]:
        """What each `step()` touches. None of these is ever replaced, so it may keep them."""
        scalars, rows = self.scalars.latest, self.steps.unfolded
        return self.clock, self.timeline, self.position, self.alarm, scalars, rows

    def begin(self) -> None:
        """Starts the timers and the first step."""
        self.thread = threading.get_ident()
        self.switch(None)
        self.schedule.restart(self.clock())

    def check_live(self, call: str) -> None:
        if not self.entered:
            raise RuntimeError(f"{call} belongs inside `with trainmon.Recorder(...) as rec:`")
        if self.final_status:
            raise RuntimeError(f"{call} came after the `with` had ended: move it inside")

    def fold(self) -> None:
        """Digests the steps that the fast path has only noted."""
        with self.lock:
            if durations := self.steps.fold():
                self.timeline.undecided = False
                self.forecast.add_steps(durations)

    def read_tensors(self, *, wait: bool) -> None:
        """On the training thread only."""
        self.scalars.read_tensors(wait=wait)
        if wait:
            samples = self.sample_counts.collect(wait=True)
            tokens = self.token_counts.collect(wait=True)
            with self.lock:
                for tally, count in ((self.steps.samples, samples), (self.steps.tokens, tokens)):
                    if count:
                        tally.add(count)

    def switch(self, pause: Phase | None) -> None:
        with self.lock:
            self.fold()
            left = self.timeline.pause
            lasted = self.timeline.switch(pause, self.clock())
            if left == "other" and lasted:
                self.forecast.add_pause("other", lasted, self.position.step)

    @contextmanager
    def pausing(self, phase: Phase) -> Iterator[Pause]:
        """Keeps the time inside out of the step's."""
        pause, outer = Pause(), self.timeline.pause
        self.switch(phase)
        before = self.timeline.paused_seconds(phase)
        try:
            yield pause
        finally:
            self.switch(outer)
            pause.seconds = self.timeline.paused_seconds(phase) - before
            self.learn_pause(phase, pause.seconds)

    def learn_pause(self, phase: Phase, seconds: float) -> None:
        self._longest_pauses[phase] = max(seconds, self._longest_pauses.get(phase, 0.0))

    def measure_save(self, seconds: float, blocked_seconds: float) -> None:
        self.saves.measure(seconds, blocked_seconds)
        self.learn_pause("save", seconds)
        self.schedule.save.auto_seconds = least_loss_interval(
            self.saves.blocked_seconds or 0.0, self.settings.mtbf
        )

    def stall(self) -> Stall | None:
        with self.lock:
            self.fold()
            now, phase = self.clock(), self.timeline.phase
            watched = [Stall(phase, self.timeline.last_progress)]
            if self.stop_reason and phase == "other":
                watched.clear()  # the user's own code, after training
            if self.saves.in_flight_since is not None:
                watched.append(Stall("save", self.saves.in_flight_since))
            return next((s for s in watched if now - s.since > self._patience(s.phase)), None)

    def update_deadline(self) -> None:
        origin, limit = self.timeline.origin, self.settings.time_limit
        deadlines = [Deadline(origin + limit, limit)] if limit else []
        if self.job and (end := self.job.end_timestamp):
            at = self.clock() + end - time.time()
            deadlines.append(Deadline(at, max(0.0, at - origin)))
        self.deadline = min(deadlines, default=None)
        self.alarm.ring()

    def note(self, kind: EventKind, text: str) -> None:
        self.events.append(Event(kind, self.position.step, time.time(), text))

    def warn(self, text: str, *, once: str | None = None) -> None:
        """`once` names the kind of warning, where it is not to be repeated."""
        if once in self._warned:
            return
        if once:
            self._warned.add(once)
        self.note("warning", text)
        logger.warning("%s", text)

    def _patience(self, phase: Phase) -> float:
        is_step = phase in ("data", "compute")
        longest = self.steps.longest_seconds if is_step else self._longest_pauses.get(phase)
        return patience_seconds(phase, longest, self.settings.stall_after)
