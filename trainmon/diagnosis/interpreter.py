"""What Python's garbage collector and torch.compile have cost this process."""

import gc
import sys
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import accumulate

# Private names of torch, which has no public count. If they change, this evidence is absent.
_COMPILE_TIMES = "_compile.compile_inner", "_compile.<locals>.compile_inner"
_GAVE_UP = "Dynamo recompile limit exceeded", "cache_size_limit reached", "recompile_limit reached"


class CollectorClock:
    """Times garbage collections without running any Python code in them.

    A signal's handler runs in the next Python code, and the collector swallows what its callbacks
    raise. So an ordinary callback would lose a Ctrl-C that comes during a collection.
    """

    def __init__(self) -> None:
        # The sum of the times at which collections started, and of those at which they stopped.
        self._starts, self._stops = deque([0], maxlen=1), deque([0], maxlen=1)
        # The collector calls `callback(phase, info)`, which reads the property of that name.
        phases = {"start": _adding_the_time(self._starts), "stop": _adding_the_time(self._stops)}
        self._callback = partial(getattr, type("Phases", (), phases)())
        self._seconds = 0.0

    @contextmanager
    def running(self) -> Iterator[None]:
        gc.callbacks.append(self._callback)
        try:
            yield
        finally:
            gc.callbacks[:] = [other for other in gc.callbacks if other is not self._callback]

    def seconds(self) -> float:
        """While another thread collects, the difference is far below zero."""
        self._seconds = max(self._seconds, (self._stops[0] - self._starts[0]) / 1e9)
        return self._seconds


def _adding_the_time(latest_sum: deque[int]) -> property:
    sums = accumulate(iter(time.perf_counter_ns, None))
    return property(partial(next, map(latest_sum.append, sums)))


def compile_times() -> list[float]:
    """The seconds that each compilation took."""
    times = getattr(sys.modules.get("torch._dynamo.utils"), "compilation_time_metrics", {})
    return next((times[name] for name in _COMPILE_TIMES if name in times), [])


def has_compiler_given_up() -> bool:
    """Whether it met its limit of recompiles, and runs some function as it is."""
    counters = getattr(sys.modules.get("torch._dynamo.utils"), "counters", {})
    return any(str(reason).startswith(_GAVE_UP) for reason in [*counters.get("unimplemented", ())])
