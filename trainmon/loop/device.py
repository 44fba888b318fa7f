"""Keeps a run's `device_time` and `device_health` up to date, from its first use of CUDA."""

import math
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import Any

from trainmon.core.device import DeviceHealth
from trainmon.core.events import Warned
from trainmon.core.status import Phase
from trainmon.loop.run import Run
from trainmon.runtime import cuda
from trainmon.runtime.compiler import hide_from_compiler
from trainmon.runtime.device.optimizer import OptimizerHooks, OptimizerTimer
from trainmon.runtime.device.starvation import Starvation
from trainmon.runtime.ticker import Ticker

HEALTH_SECONDS = 1.0
SEARCH_SECONDS = 1.0


class DeviceWatch:
    """A probe of the run. Every call to CUDA's events goes through `_try`."""

    def __init__(self, run: Run) -> None:
        self._run, self._stack = run, ExitStack()
        self._next_search = -math.inf
        self._starvation: Starvation | None = None
        self.optimizer: OptimizerTimer | None = None

    def __call__(self, phase: Phase) -> None:
        if self._starvation:
            self._try(self._starvation.hear, phase, self._run.position.step)

    def hook_optimizers(self) -> None:
        with suppress(Exception):
            self._stack.callback(OptimizerHooks(self._before_step, self._after_step).close)

    def look(self) -> None:
        self._try(self._poll if self._starvation else self._search)

    def close(self) -> None:
        # Left to the collector, events could be freed in a forked worker, where CUDA fails.
        self._starvation = self.optimizer = None
        self._run.probes.remove(self)
        self._stack.close()

    def _before_step(self, optimizer: Any) -> None:
        if self.optimizer:
            self._try(self.optimizer.before, optimizer)

    def _after_step(self, optimizer: Any) -> None:
        if self.optimizer:
            self._try(self.optimizer.after, optimizer)

    def _try(self, call: Callable[..., None], *args: Any) -> None:
        run = self._run
        # A query from another thread could break a capture that this one can't see.
        if threading.get_ident() != run.thread or not cuda.is_started():
            return
        try:
            call(*args)
            if self._starvation:
                run.device_time = self._starvation.time
        except Exception as error:
            self._starvation = self.optimizer = None
            self._next_search = math.inf
            run.device_time = replace(run.device_time, starved_ratio=None)
            with run.lock:  # posted and not waited for, as a probe may be called under the lock
                run.outputs.post([Warned(f"no longer timing the GPU: {error!r}", "device")])

    def _poll(self) -> None:
        if self._starvation and self.optimizer and not cuda.is_capturing():
            self._starvation.poll()
            self.optimizer.poll()

    def _search(self) -> None:
        """By the first step the model is in its place. An event elsewhere would cost a context."""
        run = self._run
        if not run.steps_here or run.clock() < self._next_search:
            return
        self._next_search = run.clock() + SEARCH_SECONDS
        if (device := cuda.fullest_device()) is not None:
            run.device = device
            run.peak_flops = run.settings.peak_flops or cuda.peak_flops(cuda.device_name(device))
            self._starvation = Starvation(device, run.clock)
            self.optimizer = OptimizerTimer(device, run.clock)
            self._keep_reading_health(device)

    def _keep_reading_health(self, device: int) -> None:
        run = self._run
        read: Callable[[], DeviceHealth] = DeviceHealth
        with suppress(Exception):
            # On this thread, so that no loader's worker is forked in the middle of the import.
            from trainmon.runtime.device.nvml import Card

            read = Card(cuda.device_uuid(device)).read

        def update() -> None:
            run.device_health = replace(read(), allocator_retries=cuda.allocator_retries(device))

        self._stack.enter_context(Ticker("nvml", HEALTH_SECONDS, update))


def watch_of(run: Run) -> DeviceWatch | None:
    return next((probe for probe in run.probes.copy() if isinstance(probe, DeviceWatch)), None)


def start_watch(run: Run) -> DeviceWatch | None:
    """Gives the run's one watch, or None while it has not used CUDA."""
    if (watch := watch_of(run)) is None and cuda.is_started():
        hide_from_compiler(DeviceWatch)
        run.probes.append(watch := DeviceWatch(run))
    return watch


def stop_watch(run: Run) -> None:
    if watch := watch_of(run):
        watch.close()
