"""Numbers as training code has them: floats, NumPy values, and tensors on any device.

Reading a tensor can make the host wait for its device, so that is done rarely, without waiting
where CUDA allows, and only on the training thread. What is no number is dropped with a warning.
"""

import sys
from collections import deque
from collections.abc import Callable
from typing import Any

from trainmon.core.intervals import MAX_COUNT
from trainmon.runtime.cuda import Download

MAX_SCALARS = 100
MAX_NAME_CHARACTERS = 200
MAX_WARNINGS = 10  # of names that hold no number

Warn = Callable[[str, str], object]  # takes a text and its kind, and says each kind once


class Scalars:
    """The latest value under each name."""

    def __init__(self, warn: Warn, on_tensor: Callable[[], None]) -> None:
        """`on_tensor` is called for the first unread tensor: then call `read_tensors` often."""
        # Floats, and tensors not yet read. The fast path overwrites a known name's float directly.
        self.latest: dict[str, Any] = {}
        self.sees_tensors = False
        self._warn, self._on_tensor = warn, on_tensor
        self._read: dict[str, float] = {}
        self._downloads: dict[str, tuple[Any, Download]] = {}
        self._dropped: set[str] = set()

    def put(self, name: str, value: Any) -> None:
        if value is None:
            return
        earlier = self.latest.get(name)
        if earlier is None and (len(self.latest) >= MAX_SCALARS or len(name) > MAX_NAME_CHARACTERS):
            self._warn(
                f"dropping the scalar {name!r:.80}, and any more like it: a run has at most "
                f"{MAX_SCALARS} names, of up to {MAX_NAME_CHARACTERS} characters",
                "too many scalars",
            )
            return
        try:
            number = _number(value)
            if type(number) is float:
                self.latest[name] = number
                return
            # A CUDA graph's next replay overwrites its outputs, and a user may reuse a tensor.
            copy = number.clone()
        except Exception as error:
            self._drop(name, error)
            return
        if type(earlier) is float:
            self._read[name] = earlier
        self.latest[name] = copy
        if not self.sees_tensors:
            self.sees_tensors = True
            self._on_tensor()

    def numbers(self) -> dict[str, float]:
        """Safe on any thread: for a tensor not yet read, it gives the value before."""
        latest = self.latest.copy()
        return {
            name: value if type(value) is float else self._read[name]
            for name, value in latest.items()
            if type(value) is float or name in self._read
        }

    def read_tensors(self, *, wait: bool) -> None:
        for name, tensor in self.latest.copy().items():
            try:
                self._read_tensor(name, tensor, wait)
            except Exception as error:
                self._drop(name, error)
                self._downloads.pop(name, None)
                if type(tensor) is not float:
                    del self.latest[name]
                    self.put(name, self._read.get(name))

    @property
    def downloading(self) -> bool:
        return bool(self._downloads)

    def _read_tensor(self, name: str, tensor: Any, wait: bool) -> None:
        if name in self._downloads and (wait or self._downloads[name][1].has_arrived()):
            source, download = self._downloads.pop(name)
            self._read[name] = download.value()
            if source is tensor:
                self.latest[name] = tensor = self._read[name]
        if type(tensor) is float:
            return
        if wait or getattr(tensor, "is_cpu", True):
            self.latest[name] = self._read[name] = float(tensor.item())
        elif tensor.is_cuda and name not in self._downloads:
            self._downloads[name] = tensor, Download(tensor)

    def _drop(self, name: str, error: Exception) -> None:
        if name not in self._dropped and len(self._dropped) < MAX_WARNINGS:
            self._dropped.add(name)
            self._warn(f"dropping the scalar {name!r}: {error}", f"scalar {name}")


class Counts:
    """Turns what was given as `samples` or `tokens` into an int."""

    def __init__(self, name: str, warn: Warn) -> None:
        self._name, self._warn = name, warn
        self._downloads: deque[Download] = deque()

    def convert(self, value: Any) -> int | None:
        """A count on a CUDA device is credited to the step during which it arrives."""
        try:
            number = _number(value)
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
                count += _count(self._downloads[0].value())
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


def _number(value: Any) -> Any:
    """A float, or else a one-element tensor that may be slow to read, cut from its graph."""
    # A subclass on the CPU may still wait, as the result of a collective does.
    is_plain_tensor = type(value) is getattr(sys.modules.get("torch"), "Tensor", None)
    if is_plain_tensor and value.is_cpu and value.numel() == 1:
        return float(value.item())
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
