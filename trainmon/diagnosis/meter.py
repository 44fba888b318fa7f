"""Reads a run's counters between two steps, and tells what has been added since the last time."""

from collections.abc import Iterator
from contextlib import contextmanager

from trainmon.core.device import DeviceHealth
from trainmon.diagnosis import interpreter
from trainmon.diagnosis.host import LOOK_SECONDS, Host
from trainmon.diagnosis.stretch import Stretch
from trainmon.loop.run import Run
from trainmon.runtime.ticker import Ticker

_PAUSED_SHARE = 0.1  # of the time between two readings, beyond which the evidence is a pause's
_CAPPED_CLOCK_RATIO = 0.7  # a busy GPU often sits at its power cap, at nearly its full speed
_WATCHED_WAITING_SHARE = 0.1


class Meter:
    def __init__(self) -> None:
        self._collector, self._host = interpreter.CollectorClock(), Host()
        self._last, self._last_at = Stretch(), 0.0
        self._was_profiled = False
        self._starved_seconds = 0.0

    @contextmanager
    def gathering_evidence(self) -> Iterator[None]:
        """Enter it on the training thread."""
        self._host = Host()
        with self._collector.running(), Ticker("host", LOOK_SECONDS, self._host.look):
            yield

    def read(self, run: Run) -> Stretch | None:
        """None for steps that say nothing of the pace. A `fold` must come first."""
        counters, now = self._counters(run), run.clock()
        new, elapsed = counters.since(self._last), now - self._last_at
        is_first, is_profiled = not self._last.steps, self._was_profiled or run.is_profiled
        if not (new.steps or run.timeline.pause):
            return None  # what has happened so far belongs to the step that is under way
        self._last, self._last_at, self._was_profiled = counters, now, run.is_profiled
        starved = run.device_time.starved_seconds - self._starved_seconds
        self._starved_seconds += starved
        if is_first or is_profiled or not new.seconds:
            return None
        if elapsed - new.seconds > _PAUSED_SHARE * elapsed:
            new = new._replace(gc_seconds=0, compile_seconds=0, compiles=0, queued_seconds=0)
        waited = new.waited_seconds if run.device_time.starved_ratio is None else starved
        is_waiting = waited > _WATCHED_WAITING_SHARE * new.seconds
        self._host.workers_to_watch = run.workers.count if run.workers and is_waiting else 0
        ranks = run.peers.summary
        return new._replace(
            waited_seconds=waited,
            lag_seconds=new.steps * ranks.slowest.lag_seconds if ranks else 0.0,
            uncompiled_steps=new.steps * interpreter.has_compiler_given_up(),
            throttled_steps=new.steps * _is_throttled(run.device_health),
            saving_steps=new.steps * (run.control.saves.in_flight_since is not None),
            spare_bytes=new.steps * self._host.spare_bytes,
        )

    def _counters(self, run: Run) -> Stretch:
        steps, host, compile_times = run.steps, self._host, interpreter.compile_times()
        with run.lock:
            return Stretch(
                steps=steps.count,
                seconds=steps.seconds,
                waited_seconds=run.timeline.data_seconds_at_step,
                work=steps.tokens.total or steps.samples.total or 0,
                opening_seconds=run.timeline.opening_seconds,
                gc_seconds=self._collector.seconds(),
                compile_seconds=sum(compile_times),
                compiles=len(compile_times),
                queued_seconds=host.queued_seconds,
                allocator_retries=run.device_health.allocator_retries or 0,
                worker_looks=host.worker_looks,
                busy_worker_looks=host.busy_worker_looks,
            )


def _is_throttled(gpu: DeviceHealth) -> bool:
    if set(gpu.throttle_reasons or ()) - {"sw_power_cap"}:
        return True
    return bool(gpu.throttle_reasons) and (gpu.clock_ratio or 1.0) < _CAPPED_CLOCK_RATIO
