"""Keeps a compiled function's call from beginning in one profile and returning in a later one.

torch opens a range for such a call in C, and would write its end into the first profile's events,
which are freed by then.
"""

import sys
import traceback
from types import FrameType


class CompiledCalls:
    """For the training thread, whose stack it reads."""

    def __init__(self) -> None:
        self._unrecorded: set[FrameType] = set()
        self.left_open: set[FrameType] = set()  # by an earlier profile

    def begin_profile(self) -> None:
        self._unrecorded = _under_way()

    def end_profile(self) -> None:
        self.left_open, self._unrecorded = _under_way() - self._unrecorded, set()

    def forget_returned(self) -> None:
        """A frame keeps its tensors alive."""
        if self.left_open:
            self.left_open &= _under_way()


def _under_way() -> set[FrameType]:
    stack = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    return {f for f in stack if f.f_globals.get("__name__") == "torch._dynamo.eval_frame"}
