"""The true length of a loader whose `len()` is missing or wrong."""

import copy
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from operator import length_hint

from trainmon.runtime.isolation import random_state_kept
from trainmon.runtime.terminal import stderr


def count_batches(iterable: Iterable[object]) -> int:
    """Counts the batches of one pass by making it, with a progress bar at a terminal.

    The global random states of Python, NumPy and torch, and a DataLoader's own generators, are
    put back afterwards, so that training shuffles as it would have without the count.
    """
    if isinstance(iterable, Iterator):
        raise TypeError(
            f"counting would use up this {type(iterable).__name__}, which can be read only once: "
            "pass a DataLoader, or count a second copy with sum(1 for _ in make_batches())"
        )
    count = 0
    with random_state_kept(iterable), ExitStack() as stack:
        if stderr.is_terminal():
            from trainmon.runtime.terminal.bar import Frame, showing

            declared = length_hint(iterable)

            def frame() -> Frame:
                ratio = count / declared if 0 < declared >= count else None
                return Frame("counting", ratio, [f"{count} batches"])

            stack.enter_context(showing(frame))
        for _ in _without_persistent_workers(iterable):
            count += 1
    return count


def _without_persistent_workers(iterable: Iterable[object]) -> Iterable[object]:
    """Workers that outlived the count would carry its random state into training."""
    if getattr(iterable, "persistent_workers", False):
        iterable = copy.copy(iterable)
        vars(iterable)["persistent_workers"] = False  # DataLoader refuses a plain assignment
    return iterable
