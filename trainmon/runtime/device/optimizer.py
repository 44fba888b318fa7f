"""Times the optimizer's step on the GPU: the same work on every rank, and outside collectives."""

import math
import statistics
import sys
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any

from trainmon.runtime import cuda

SAMPLE_SECONDS = 0.5
_SAMPLES = 9
_SHORTEST_SECONDS = 200e-6  # below this, the gaps between kernels are most of a span


class OptimizerHooks:
    """Passes on each step of any optimizer, unless it is compiled or runs a closure.

    torch.compile guards on the global hooks. So they come and go only while it has compiled
    nothing, and those that have to stay do nothing.
    """

    def __init__(self, before: Callable[[Any], None], after: Callable[[Any], None]) -> None:
        self._listeners = [before, after]
        self._handles = []
        if not _has_compiled():
            hooks = sys.modules["torch.optim.optimizer"]
            self._handles += [hooks.register_optimizer_step_pre_hook(self._before)]
            self._handles += [hooks.register_optimizer_step_post_hook(self._after)]
        self._is_compiling = sys.modules["torch"].compiler.is_compiling

    def close(self) -> None:
        self._listeners.clear()
        while self._handles and not _has_compiled():
            self._handles.pop().remove()

    def _before(self, optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if self._is_compiling() or not self._listeners:
            return
        # A closure holds the backward pass, and so the wait for the other ranks.
        if not any(map(callable, (*args[1:], *kwargs.values()))):
            self._listeners[0](optimizer)

    def _after(self, optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if not self._is_compiling() and self._listeners:
            self._listeners[1](optimizer)


class OptimizerTimer:
    """For the training thread only. It polls events, and waits for none.

    It follows the first optimizer to end a step, which of two nested ones is the inner.
    """

    def __init__(self, device: int, clock: Callable[[], float]) -> None:
        self._device, self._clock = device, clock
        self._followed: Callable[[], Any] = lambda: None
        self._due = -math.inf
        self._began: Any = None
        self._pending: tuple[Any, Any] | None = None
        self._samples: deque[float] = deque(maxlen=_SAMPLES)  # 0 for one that tells nothing
        self.parameters: int | None = None
        self.seconds: float | None = None

    def before(self, optimizer: Any) -> None:
        self._began = None
        is_due = optimizer is self._followed() and self._clock() >= self._due
        if is_due and not cuda.is_capturing():
            self.poll()
            if not self._pending:
                self._due = self._clock() + SAMPLE_SECONDS
                self._began = cuda.record(self._device)

    def after(self, optimizer: Any) -> None:
        if self._followed() is None:
            self._followed, self.seconds = weakref.ref(optimizer), None
            self._samples.clear()
            groups = optimizer.param_groups
            self.parameters = sum(p.numel() for group in groups for p in group["params"])
        began, self._began = self._began, None
        if began and optimizer is self._followed() and not cuda.is_capturing():
            ended = cuda.record(self._device)
            if began.query():  # the GPU may have waited for the host, whose time this would be
                self._add(0.0)
            else:
                self._pending = began, ended

    def poll(self) -> None:
        if self._pending and all(event.query() for event in self._pending):
            self._add(cuda.seconds_between(*self._pending))
            self._pending = None

    def _add(self, seconds: float) -> None:
        self._samples.append(seconds)
        telling = [sample for sample in self._samples if sample >= _SHORTEST_SECONDS]
        self.seconds = statistics.median(telling) if len(telling) > _SAMPLES / 2 else None


def _has_compiled() -> bool:
    counters = getattr(sys.modules.get("torch._dynamo.utils"), "counters", {})
    return bool(counters.get("frames"))
