"""All that is known about one run. The training thread writes it, and any thread may read it."""

import math
import secrets
import socket
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Sequence, Set
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

from trainmon.core import events
from trainmon.core.control import Control
from trainmon.core.deadline import Deadline
from trainmon.core.device import DeviceHealth, DeviceTime
from trainmon.core.eta import Forecast
from trainmon.core.findings import Findings
from trainmon.core.intents import Kind
from trainmon.core.position import Position
from trainmon.core.requests import Requests
from trainmon.core.schedule import Schedule
from trainmon.core.stalls import Stall, patience_seconds
from trainmon.core.state import NO_PAST, Lifetime
from trainmon.core.status import Checkpoint, Phase, Status
from trainmon.core.steps import GivenCounts, Steps
from trainmon.core.timeline import Timeline
from trainmon.loop.outputs import Outputs
from trainmon.loop.settings import Settings
from trainmon.runtime import process
from trainmon.runtime.distributed.peers import Peers
from trainmon.runtime.history.backlog import SCALARS, Backlog
from trainmon.runtime.loaders import Workers
from trainmon.runtime.scalars import Scalars
from trainmon.runtime.signals import Signals
from trainmon.runtime.slurm import SlurmJob
from trainmon.runtime.values import Counts

TICK_STEPS, TICK_SECONDS = 4096, 30.0


class Watcher(Protocol):
    """It is called under the run's lock, on whichever thread digests the steps."""

    def see(self, name: str, steps: Sequence[int], values: list[float]) -> None: ...

    def begin_save(self) -> None: ...

    def forget_level(self) -> None: ...

    @property
    def good_checkpoint(self) -> Checkpoint | None: ...


@dataclass(slots=True)
class Alarm:
    """All that `step()` compares, to know that it has nothing else to do."""

    time: float = -math.inf
    step: float = 0
    rung: bool = False

    def ring(self) -> None:
        """Safe from any thread and from a signal handler."""
        self.rung = True


_AtHand = tuple[
    Callable[[], float], Timeline, Position, Alarm, dict[str, Any], GivenCounts, list[float]
]


@dataclass
class Pause:
    seconds: float = 0.0  # known once it has ended; pauses within it are left out


class Run:
    """`lock` guards what is not on the fast path. It is never held across I/O or user code.

    No part refers back to the run, or to a callback, so dropping a recorder frees both at once.
    """

    def __init__(
        self, settings: Settings, callbacks: Set[Kind], clock: Callable[[], float], age: float
    ) -> None:
        self.settings, self.callbacks, self.clock = settings, callbacks, clock
        self.name = settings.name or process.script_name()
        self.id, self.process_id = uuid.uuid4().hex, secrets.token_hex(8)
        self.started_timestamp = time.time() - age
        self.lock = threading.RLock()
        self.alarm = Alarm()
        # With nothing due, a step still leaves the fast path this often.
        self.tick_steps, self.tick_seconds = TICK_STEPS, TICK_SECONDS
        self.thread: int | None = None  # the training thread, once the run is entered

        self.timeline = Timeline(origin=clock() - age)
        self.position = Position(settings.total_steps, settings.total_epochs)
        self.steps = Steps(settings.window)
        self.forecast = Forecast()
        self.findings = Findings()
        self.outputs = Outputs(partial(getattr, self.position, "step"), settings.without_secrets)
        self.warn = warn = self.outputs.warn
        self.scalars = Scalars(warn, self.alarm.ring)
        self.watcher: Watcher | None = None
        self.backlog: Backlog | None = None  # where this process keeps a history
        self.hurry_history: Callable[[float], None] = lambda patience_seconds: None
        self.sample_counts, self.token_counts = Counts("samples", warn), Counts("tokens", warn)

        intervals = settings.save_every, settings.eval_every, settings.log_every
        self.schedule = Schedule(*intervals, settings.mtbf)
        self.requests = Requests(self.alarm.ring)
        self.control = Control(self.position, self.steps, self.schedule, self.requests, callbacks)
        on_signal = partial(self.control.ask, "stop:signal"), self.alarm.ring
        self.signals = Signals(settings.signals, *on_signal)
        self.job = SlurmJob.from_environment()
        self.peers = Peers(self.control.wanted)
        # Not read for each status: a system call costs a reader its turn with the GIL.
        self.host, self.host_memory_bytes = socket.gethostname(), process.resident_bytes()
        self.device: int | None = None
        self.device_time, self.device_health = DeviceTime(), DeviceHealth()
        # Each hears on the training thread of every phase that begins. Mostly there is none.
        self.probes: list[Callable[[Phase], None]] = []
        self.pause_probes: list[Callable[[Phase], None]] = []  # hear only of pauses and their ends
        self.may_hook_optimizers = True  # not while torch goes through those hooks
        self.workers: Workers | None = None  # of the latest pass's loader
        # On every rank, from a profile's start until its last step is folded. Such steps are slow.
        self.is_profiled = False
        self.peak_flops = settings.peak_flops
        self.update_deadline()

        # What earlier processes of this run left to it.
        self.resumed_from: Lifetime | None = None
        self.first_step = 0
        self.parent_process_id: str | None = None
        self.past = NO_PAST
        self.earlier_samples: int | None = None
        self.earlier_tokens: int | None = None

        self.undone_steps, self._undone_seconds = 0, 0.0  # by this process's rollbacks
        self.final_status: Status | None = None
        self._longest_pauses: dict[Phase, float] = {}
        self._controlling = 0

    @property
    def steps_here(self) -> int:
        """That this process has taken, so a rollback does not lower it."""
        with self.lock:
            return self.position.step + self.undone_steps - self.first_step

    @property
    def entered(self) -> bool:
        return self.thread is not None

    @property
    def is_between_actions(self) -> bool:
        """Whether the caller is the loop's own code, outside any evaluation or save."""
        is_live = threading.get_ident() == self.thread and not self.final_status
        return is_live and self.timeline.pause in (None, "other")

    def for_the_fast_path(self) -> _AtHand:
        """What each `step()` touches. None of these is ever replaced, so it may keep them."""
        noted = self.scalars.open, self.steps.given, self.steps.unfolded
        return self.clock, self.timeline, self.position, self.alarm, *noted

    def begin(self) -> None:
        """Starts the timers and the first step."""
        self.thread = threading.get_ident()
        self.switch(None)
        self.schedule.restart(self.clock())

    def cause_of(self, error: BaseException) -> str:
        return self.settings.without_secrets(events.cause_of(error))

    def check_live(self, call: str) -> None:
        if not self.entered:
            raise RuntimeError(f"{call} belongs inside `with trainmon.Recorder(...) as rec:`")
        if self.final_status:
            raise RuntimeError(f"{call} came after the `with` had ended: move it inside")

    @contextmanager
    def controlling(self) -> Iterator[Control]:
        """Goes around each change to `Control`, and passes on the events that come of it."""
        with self.lock:
            self._controlling += 1
            try:
                yield self.control
            finally:
                self._controlling -= 1
            happened = [] if self._controlling else self.control.take_events()
            self.outputs.post(happened)
        self.alarm.ring()
        if happened:
            self.outputs.wait()

    def fold(self) -> None:
        """Digests the steps that the fast path has only noted."""
        with self.lock:
            first = self.first_step + self.steps.count - self.undone_steps + 1
            worked = self.steps.seconds
            if durations := self.steps.fold(first, are_usual=not self.is_profiled):
                self.timeline.undecided = False
                if not self.is_profiled:
                    self.forecast.add_steps(durations)
                if self.backlog:
                    self.backlog.add_steps(first, self.timeline.after_working(worked), durations)
            for name, steps, values in self.scalars.fold():
                if self.backlog:
                    self.backlog.add(SCALARS + name, steps, values)
                if self.watcher:
                    self.watcher.see(name, steps, values)

    def rewind(self, step: int, productive_seconds: float) -> None:
        """For a rollback, to the figures of its checkpoint."""
        with self.lock:
            self.fold()
            undone = self.position.step - step
            self.undone_steps += undone
            self._undone_seconds += max(0.0, self.productive_seconds() - productive_seconds)
            redone = self.past.redone_steps + undone
            self.past = self.past.model_copy(update={"redone_steps": redone})
            self.backlog = self.backlog and self.backlog.after_rollback(self.position.step, step)
            self.position.rewind(step)
            self.scalars.forget_latest()

    def record(self, name: str, value: Any) -> None:
        """At the last step. An evaluation's `loss` must not replace that step's in the history."""
        step = self.position.step
        if self.timeline.pause != "evaluate" or name not in self.scalars.of_steps:
            self.scalars.record(name, value, step)
            return
        self.read_tensors(wait=True)
        self.fold()
        if (score := self.scalars.recall(name, value)) is not None:
            with self.lock:
                if self.backlog:
                    self.backlog.add(f"{SCALARS}eval_{name}", [step], [score])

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

    def switch(self, pause: Phase | None, *, may_recur: bool = True) -> None:
        """`may_recur` says whether the ETA should expect more pauses like the one that ends."""
        with self.lock:
            self.fold()
            left = self.timeline.pause
            lasted = self.timeline.switch(pause, self.clock())
            if left == "other" and lasted and may_recur:
                self.forecast.add_pause("other", lasted, self.position.step)
        self.tell_of_switch(pause or "compute")

    def tell_of_switch(self, phase: Phase) -> None:
        for probe in self.pause_probes:
            probe(phase)
        self.tell_probes(phase)

    def tell_probes(self, phase: Phase) -> None:
        for probe in self.probes.copy():  # a probe may remove itself
            probe(phase)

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

    def productive_seconds(self) -> float:
        """Spent computing steps that are finished, over the run's life."""
        finished = self.steps.seconds - self.timeline.data_seconds_at_step
        return max(0.0, self.past.productive_seconds + max(0.0, finished) - self._undone_seconds)

    def lifetime(self) -> Lifetime:
        with self.lock:
            self.fold()
            elapsed = sum(self.timeline.totals(self.clock()).values())
            return self.past.model_copy(
                update={
                    "step": self.position.step,
                    "timestamp_seconds": time.time(),
                    "elapsed_seconds": self.past.elapsed_seconds + elapsed,
                    "productive_seconds": self.productive_seconds(),
                }
            )

    def stall(self) -> Stall | None:
        with self.lock:
            self.fold()
            now, phase = self.clock(), self.timeline.phase
            watched = [Stall(phase, self.timeline.last_progress)]
            if self.control.stop_reason and phase == "other":
                watched.clear()  # the user's own code, after training
            if (since := self.control.saves.in_flight_since) is not None:
                watched.append(Stall("save", since))
            return next((s for s in watched if now - s.since > self._patience(s.phase)), None)

    def update_deadline(self) -> None:
        origin, limit = self.timeline.origin, self.settings.time_limit
        ends = [(origin + limit, limit)] if limit else []
        if self.job and (end := self.job.end_timestamp):
            at = self.clock() + end - time.time()
            ends.append((at, max(0.0, at - origin)))
        self.schedule.deadline = (
            Deadline(*min(ends), self.settings.deadline_margin) if ends else None
        )
        self.alarm.ring()

    def _patience(self, phase: Phase) -> float:
        is_step = phase in ("data", "compute")
        longest = self.steps.longest_seconds if is_step else self._longest_pauses.get(phase)
        return patience_seconds(phase, longest, self.settings.stall_after)
