"""torch's profiler, between its start and its events."""

import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import torch

from trainmon.profiling import ranges, rivals
from trainmon.profiling.profiler import ProfileError
from trainmon.profiling.spans import Span

WAY_SECONDS = 30.0  # for which a profiler on another thread waits for the loop to stop this one

_autograd: Any = torch.autograd
_profiler: Any = torch.profiler
_running: list["Recording"] = []


class Recording:
    """It belongs to the thread that made it: torch keeps a profiler's state for each thread."""

    def __init__(self, device: int | None) -> None:
        if rivals.is_any_running():
            raise ProfileError("the script's own profiler is running, and torch allows only one")
        kinds = _profiler.ProfilerActivity
        self._device = device
        self.on_cuda = device is not None and kinds.CUDA in _profiler.supported_activities()
        self._thread, self._has_stopped = threading.get_ident(), threading.Event()
        self.is_displaced = False
        self._profile = _profiler.profile(
            activities=[kinds.CPU, kinds.CUDA] if self.on_cuda else [kinds.CPU]
        )
        self._unhook: Callable[[], None] = lambda: None
        self._twins = ranges.Twins()
        _running.append(self)
        try:
            with ranges.left_out():
                self._profile.start()
        except BaseException:
            self.stop()
            raise
        self._unhook = rivals.before_any_starts(self._make_way)

    def listen(self, is_on: bool) -> None:
        """Whether this thread's operators are recorded."""
        if self._is_mine_and_running:
            _autograd._enable_record_function(is_on)
            if not is_on:  # or the time that is not recorded would count as the open range's own
                self._twins.end_all()

    def make_way_if_asked(self) -> None:
        if self.is_displaced:
            with suppress(Exception):
                self.stop()

    def take(self) -> tuple[int, Iterator[Span]]:
        """Stops, and gives the number of events and the events, oldest first."""
        try:
            # The last step's kernels may not have run yet. Not the whole device, where another
            # stream may wait for a rank that is waiting for this one.
            if self.on_cuda:
                torch.cuda.current_stream(self._device).synchronize()
        finally:
            result = self.stop()
        if result is None:
            raise ProfileError("the script has stopped torch's profiler")
        events = result.events()
        return len(events), map(_span, events)

    def stop(self) -> Any:
        """Not the profile's own `stop`, which in older versions parses every event in Python."""
        if self._has_stopped.is_set():
            return None
        self.listen(True)
        try:
            self._twins.end_all()
            # With no profiler on, this would return a result whose every use crashes.
            is_on = self._is_mine_and_running and _autograd._profiler_enabled()
            return _autograd._disable_profiler() if is_on else None
        finally:
            self._forget()

    @property
    def _is_mine_and_running(self) -> bool:
        return threading.get_ident() == self._thread and not self._has_stopped.is_set()

    def _make_way(self) -> None:
        self.is_displaced = True
        if self._is_mine_and_running:
            self.make_way_if_asked()
        elif not self._has_stopped.wait(WAY_SECONDS):  # going on would crash the process
            raise RuntimeError("trainmon's profile is under way, and only the loop can end it")

    def _forget(self) -> None:
        self._unhook()
        self._twins.unhook()
        _autograd.profiler._run_on_profiler_stop()
        if self._profile.profiler:  # until it is collected, it would pass for one that warms up
            self._profile.profiler.entered = False
        _running.remove(self)
        self._has_stopped.set()


def _span(event: Any) -> Span:
    start_ns, is_on_host = event.start_ns(), event.device_type() == _autograd.DeviceType.CPU
    return Span(
        sys.intern(_name(event)),
        start_ns,
        start_ns + max(0, event.duration_ns()),
        event.device_resource_id(),
        event.correlation_id(),
        event.linked_correlation_id(),
        None if is_on_host else event.device_index(),
        is_on_host and (event.is_async() or event.start_thread_id() != event.end_thread_id()),
    )


def _name(event: Any) -> str:
    try:
        return str(event.name())
    except UnicodeDecodeError as error:
        return bytes(error.object).decode(errors="replace")


def _after_fork_in_child() -> None:
    """A loader's worker inherits the profiler, and would fill its memory for the rest of the run.

    Stopping it there would call CUDA, which a forked child must not.
    """
    for recording in _running[:]:
        if recording._is_mine_and_running:
            _autograd._enable_record_function(False)
        recording._forget()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork_in_child)
