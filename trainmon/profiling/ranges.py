"""Keeps a range that outlives a profile from writing to freed memory.

torch frees its events when a profiler stops, and a range still writes its end into one if it closes
under a later profiler, or on a thread of gloo's. So torch's own ranges are not recorded. Each
`record_function` gets a twin that is, and that ends with the profile at the latest.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial, wraps
from typing import Any

import torch

from trainmon.runtime.compiler import hide_from_compiler

_autograd: Any = torch.autograd
_native: Any = torch._C._profiler
_profiler: Any = torch.autograd.profiler


@contextmanager
def left_out() -> Iterator[None]:
    """Goes around the start of a profiler, which has no public option for this."""
    scopes = {s for name, s in _native.RecordScope.__members__.items() if name != "USER_SCOPE"}
    enable = _profiler._enable_profiler
    _profiler._enable_profiler = partial(enable, scopes=scopes)
    try:
        yield
    finally:
        _profiler._enable_profiler = enable


class Twins:
    """A twin is a range of an operator's scope. It ends when it is dropped."""

    def __init__(self) -> None:
        self._open: dict[object, object] = {}
        kind = _profiler.record_function
        self._plain = enter, leave = kind.__enter__, kind.__exit__

        @wraps(enter)  # TorchScript compiles the source of what is wrapped
        def enter_both(range_: Any) -> Any:
            entered = enter(range_)
            self._begin(range_)
            return entered

        @wraps(leave)
        def leave_both(range_: Any, *error: Any) -> Any:
            self._open.pop(range_, None)
            return leave(range_, *error)

        hide_from_compiler(Twins)
        kind.__enter__, kind.__exit__ = enter_both, leave_both

    def end_all(self) -> None:
        while self._open:
            self._open.popitem()  # the innermost first

    def unhook(self) -> None:
        _profiler.record_function.__enter__, _profiler.record_function.__exit__ = self._plain

    def _begin(self, range_: Any) -> None:
        if _autograd._profiler_enabled():
            self._open[range_] = twin = _native._RecordFunctionFast(range_.name)
            twin.__enter__()
