"""Numbers as training code has them: floats, NumPy values, and tensors on any device.

Reading a tensor can make the host wait for its device, so that is done rarely, without waiting
where CUDA allows, and only on the training thread.
"""

from collections import deque
from collections.abc import Callable
from typing import Any

from trainmon.runtime.cuda import Download

MAX_SCALARS = 100
MAX_NAME_CHARACTERS = 200


class Scalars:
    """The latest value under each name."""

    def __init__(self, on_dropped: Callable[[str], None], on_tensor: Callable[[], None]) -> None:
        """`on_tensor` is called for the first tensor: from then on, call `read_tensors` often."""
        # Floats, and tensors not yet read. The fast path overwrites a known name's float directly.
        self.latest: dict[str, Any] = {}
        self.sees_tensors = False
        self._on_dropped, self._on_tensor = on_dropped, on_tensor
        self._read: dict[str, float] = {}
        self._downloads: dict[str, tuple[Any, Download]] = {}

    def put(self, name: str, value: Any) -> None:
        if value is None:
            return
        earlier: Any = self.latest.get(name)
        follows_a_tensor = type(earlier) is not float and type(earlier) is type(value)
        if follows_a_tensor and value.numel() == 1:
            self.latest[name] = value.detach()
            return
        held = _hold(name, value)
        if earlier is None and (len(self.latest) >= MAX_SCALARS or len(name) > MAX_NAME_CHARACTERS):
            self._on_dropped(name)
            return
        if type(earlier) is float:
            self._read[name] = earlier
        self.latest[name] = held
        if not self.sees_tensors and type(held) is not float:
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
        for name, (tensor, download) in list(self._downloads.items()):
            if wait or download.has_arrived():
                del self._downloads[name]
                self._learn(name, tensor, download.value())
        for name, tensor in self.latest.copy().items():
            if type(tensor) is float:
                continue
            if wait or getattr(tensor, "is_cpu", True):
                self._learn(name, tensor, float(tensor.item()))
            elif tensor.is_cuda and name not in self._downloads:
                self._downloads[name] = tensor, Download(tensor)

    @property
    def downloading(self) -> bool:
        return bool(self._downloads)

    def _learn(self, name: str, tensor: Any, value: float) -> None:
        self._read[name] = value
        if self.latest[name] is tensor:
            self.latest[name] = value


class Counts:
    """Turns what was given as `samples` or `tokens` into an int."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._downloads: deque[Download] = deque()

    def convert(self, value: Any) -> int:
        """A count on a CUDA device is credited to the step during which it arrives."""
        held = _hold(self._name, value)
        if getattr(held, "is_cuda", False):
            self._downloads.append(Download(held))
            return self.collect(wait=False)
        return self._checked(held if type(held) is float else float(held.item()))

    def collect(self, *, wait: bool) -> int:
        count = 0
        while self._downloads and (wait or self._downloads[0].has_arrived()):
            count += self._checked(self._downloads.popleft().value())
        return count

    def _checked(self, count: float) -> int:
        if not 0 <= count < float("inf"):
            raise ValueError(f"{self._name} counts what this step saw, so it can't be {count:g}")
        return round(count)


def _hold(name: str, value: Any) -> Any:
    """A float, or a one-element tensor cut from its graph."""
    is_tensor = hasattr(value, "detach")
    size = value.numel() if is_tensor else getattr(value, "size", 1)
    if size != 1:
        raise TypeError(
            f"{name} must be one number, but has shape {tuple(value.shape)}: "
            "reduce it first, such as with .mean() or .sum()"
        )
    if is_tensor:
        # Reading a DTensor whole could start a collective on one rank alone.
        return value.detach().to_local() if hasattr(value, "to_local") else value.detach()
    value = value.item() if hasattr(value, "item") else value
    if not hasattr(value, "__float__"):
        raise TypeError(f"{name} must be a number, not {type(value).__name__}")
    return float(value)
