"""Numbers as training code has them: floats, NumPy values, and tensors on any device.

What is no number is dropped with a warning.
"""

import sys
from collections import deque
from collections.abc import Callable
from typing import Any

from trainmon.core.intervals import MAX_COUNT
from trainmon.runtime.cuda import Download

Warn = Callable[[str, str], object]  # takes a text and its kind, and says each kind once


class Counts:
    """Turns what was given as `samples` or `tokens` into an int."""

    def __init__(self, name: str, warn: Warn) -> None:
        self._name, self._warn = name, warn
        self._downloads: deque[Download] = deque()

    def convert(self, value: Any) -> int | None:
        """A count on a CUDA device is credited to the step during which it arrives."""
        try:
            number = number_or_tensor(value)
            if not getattr(number, "is_cuda", False):
                return _count(number if type(number) is float else float(number.item()))
            self._downloads.append(Download(number))  # queued ahead of whatever overwrites it
        except Exception as error:
            self._drop(error)
            return None
        return self.collect(wait=False)

    def collect(self, *, wait: bool) -> int:
        count = 0
        while self._downloads:
            try:
                if not (wait or self._downloads[0].has_arrived()):
                    break
                count += _count(self._downloads[0].values()[0])
            except Exception as error:
                self._drop(error)
            self._downloads.popleft()
        return count

    def _drop(self, error: Exception) -> None:
        self._warn(f"not counting these {self._name}: {error}", self._name)


def _count(number: float) -> int:
    if not 0 <= number <= MAX_COUNT:
        raise ValueError(f"a count says what one step saw, so it can't be {number:g}")
    return round(number)


def number_or_tensor(value: Any) -> Any:
    """A float, or else a one-element tensor that may be slow to read, cut from its graph."""
    # A subclass on the CPU may still wait, as the result of a collective does.
    if type(value) is getattr(sys.modules.get("torch"), "Tensor", None) and value.is_cpu:
        try:
            return float(value.item())
        except RuntimeError:
            pass  # it has several elements, which is put into words below
    if hasattr(value, "to_local"):
        value = _local_copy(value)
    is_tensor = hasattr(value, "detach")
    if (value.numel() if is_tensor else getattr(value, "size", 1)) != 1 and hasattr(value, "shape"):
        raise TypeError(
            f"it has shape {tuple(value.shape)}, so reduce it to one number first, "
            "such as with .mean() or .sum()"
        )
    if is_tensor:
        return value.detach()
    value = value.item() if hasattr(value, "item") else value
    if not hasattr(value, "__float__"):
        raise TypeError(f"it must be a number, not {type(value).__name__}")
    return float(value)


def _local_copy(dtensor: Any) -> Any:
    """Reading more than this rank holds would start a collective, perhaps on one rank alone."""
    for placement, ranks in zip(dtensor.placements, dtensor.device_mesh.shape, strict=True):
        if ranks > 1 and not placement.is_replicate():
            raise TypeError(
                f"each rank holds only a part of this DTensor ({placement!r}). For the whole, "
                "pass its .full_tensor(), called on every rank; for the part, its .to_local()"
            )
    return dtensor.detach().to_local()
