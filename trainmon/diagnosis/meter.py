"""Reads a run's counters between two steps, and tells what has been added since the last time."""

from collections.abc import Iterator
from contextlib import contextmanager

from trainmon.core.device import DeviceHealth
from trainmon.core.status import Phase
from trainmon.diagnosis import interpreter
from trainmon.diagnosis.host import LOOK_SECONDS, Host
from trainmon.diagnosis.stretch import Stretch, total
from trainmon.loop.run import Run
from trainmon.runtime.ticker import Ticker

READING_SECONDS = 0.25  # of steps between two readings, at least
_CAPPED_CLOCK_RATIO = 0.7  # a busy GPU often sits at its power cap, at nearly its full speed
_WATCHED_WAITING_SHARE = 0.1
_STALL_IN_STEPS = 10


class Meter:
    def __init__(self, run: Run) -> None:
        self._saves, self._position = run.control.saves, run.position
        self._collector, self._host = interpreter.CollectorClock(), Host()
        self._last_sums, self._starved_seconds = Stretch(), 0.0
        self._last_costs, self._costs_of_steps = Stretch(), Stretch()
        self._is_stepping = self._was_profiled = False
        self._saving_steps = 0
        self._saving_since: int | None = None  # the step up to which those have been counted

    @contextmanager
    def gathering_evidence(self, run: Run) -> Iterator[None]:
        """Enter it on the training thread."""
        self._host = Host()
        run.pause_probes.append(self._hear)
        try:
            with self._collector.running(), Ticker("host", LOOK_SECONDS, self._host.look):
                yield
        finally:
            run.pause_probes.remove(self._hear)

    def read(self, run: Run) -> Stretch | None:
        """None if it is too soon, or the steps say nothing of the pace. `fold` comes first."""
        self._follow_saves()
        is_soon = run.steps.seconds - self._last_sums.seconds < READING_SECONDS
        if is_soon and self._last_sums.steps and run.is_profiled == self._was_profiled:
            return None
        sums = _sums(run)
        self._hear(run.timeline.phase)
        new = total([sums.since(self._last_sums), self._costs_of_steps])
        starved = run.device_time.starved_seconds - self._starved_seconds
        is_telling = self._last_sums.steps and not (self._was_profiled or run.is_profiled)
        saving_steps, self._saving_steps = self._saving_steps, 0
        self._was_profiled = run.is_profiled
        self._last_sums, self._costs_of_steps = sums, Stretch()
        self._starved_seconds += starved
        if not (is_telling and new.seconds):
            return None

        waited = new.waited_seconds if run.device_time.starved_ratio is None else starved
        is_waiting = waited > _WATCHED_WAITING_SHARE * new.seconds
        self._host.workers_to_watch = run.workers.count if run.workers and is_waiting else 0
        ranks = run.peers.summary
        return new._replace(
            waited_seconds=waited,
            stalled_seconds=_stalled_seconds(run),
            lag_seconds=new.steps * ranks.slowest.lag_seconds if ranks else 0.0,
            uncompiled_steps=new.steps * interpreter.has_compiler_given_up(),
            throttled_steps=new.steps * _is_throttled(run.device_health),
            saving_steps=min(saving_steps, new.steps),
            spare_bytes=new.steps * self._host.spare_bytes,
            held_bytes=new.steps * self._host.held_bytes,
        )

    def _hear(self, phase: Phase) -> None:
        """The process's costs run on through an evaluation or a save, where they slow no step."""
        host, compile_times = self._host, interpreter.compile_times()
        costs = Stretch(
            gc_seconds=self._collector.seconds(),
            compile_seconds=sum(compile_times),
            compiles=len(compile_times),
            queued_seconds=host.queued_seconds,
            worker_looks=host.worker_looks,
            busy_worker_looks=host.busy_worker_looks,
        )
        if self._is_stepping:
            self._costs_of_steps = total([self._costs_of_steps, costs.since(self._last_costs)])
        self._last_costs, self._is_stepping = costs, phase in ("data", "compute")
        self._follow_saves()

    def _follow_saves(self) -> None:
        """A background save begins in a pause and is settled at a boundary, so both come here."""
        step = self._position.step
        if self._saving_since is not None:
            self._saving_steps += max(0, step - self._saving_since)
        self._saving_since = None if self._saves.in_flight_since is None else step


def _sums(run: Run) -> Stretch:
    steps = run.steps
    with run.lock:
        return Stretch(
            steps=steps.count,
            seconds=steps.seconds,
            waited_seconds=run.timeline.data_seconds_at_step,
            samples=steps.samples.total or 0,
            steps_with_samples=steps.samples.steps,
            tokens=steps.tokens.total or 0,
            steps_with_tokens=steps.tokens.steps,
            opening_seconds=run.timeline.opening_seconds,
            allocator_retries=run.device_health.allocator_retries or 0,
        )


def _stalled_seconds(run: Run) -> float:
    """A stall of any weight outlasts the tick, so it is the last step before a reading."""
    with run.lock:
        last, median = run.steps.last_seconds, run.steps.percentile_seconds(0.5)[0]
    return last if median and last > _STALL_IN_STEPS * median else 0.0


def _is_throttled(gpu: DeviceHealth) -> bool:
    if set(gpu.throttle_reasons or ()) - {"sw_power_cap"}:
        return True
    return bool(gpu.throttle_reasons) and (gpu.clock_ratio or 1.0) < _CAPPED_CLOCK_RATIO
