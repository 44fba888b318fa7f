"""The scalars of every step, on their way from the loop to the status and the history.

Reading a tensor can make the host wait for its device. So tensors are kept, and read in batches:
only on the training thread, and without waiting where CUDA allows.
"""

import sys
from collections import deque
from collections.abc import Callable, Iterator, KeysView
from dataclasses import dataclass, field
from typing import Any

from trainmon.runtime.cuda import Download
from trainmon.runtime.values import Warn, number_or_tensor

MAX_SCALARS = 100
MAX_NAME_CHARACTERS = 200
MAX_WARNINGS = 10  # of names that hold no number
MAX_UNREAD = 1000  # of one name, on a device that can't be read without a wait


@dataclass
class _Batch:
    """Values of one name that are all floats, or all tensors of one device and dtype."""

    kind: object  # None for floats
    steps: list[int] = field(default_factory=list)
    values: list[Any] = field(default_factory=list)
    download: Download | None = None

    def read(self, *, wait: bool) -> list[float] | None:
        """None while that would take a wait."""
        if self.kind is None:
            return self.values
        if self.download:
            return self.download.values() if wait or self.download.has_arrived() else None
        first = self.values[0]
        if wait or getattr(first, "is_cpu", True):
            return self._read_now()
        if getattr(first, "is_cuda", False):
            self.download = Download(self._stacked())
            return None
        return self._read_now() if len(self.values) >= MAX_UNREAD else None

    def _read_now(self) -> list[float]:
        try:
            return [float(value) for value in self._stacked().tolist()]
        except RuntimeError:  # a subclass that wraps other tensors may offer only item()
            return [float(tensor.item()) for tensor in self.values]

    def _stacked(self) -> Any:
        return sys.modules["torch"].cat([tensor.reshape(1) for tensor in self.values])


class Scalars:
    """Each name's values keep their order: a float waits behind a tensor that came before it."""

    def __init__(self, warn: Warn, on_tensor: Callable[[], None]) -> None:
        """`on_tensor` is called for the first unread tensor: then call `read_tensors` often."""
        self._warn, self._on_tensor = warn, on_tensor
        # For each name, the steps and floats that `fold` has yet to take, laid end to end.
        self._noted: dict[str, list[Any]] = {}
        # The same lists, for a step's names with nothing unread. The fast path adds to them.
        self.open: dict[str, list[Any]] = {}
        self.of_steps: set[str] = set()  # the names that `step()` has given
        self.sees_tensors = False
        self._unread: dict[str, deque[_Batch]] = {}
        self._folded: dict[str, float] = {}
        self._may_repeat: set[str] = set()
        self._dropped: set[str] = set()

    @property
    def names(self) -> KeysView[str]:
        return self._noted.keys()

    def put(self, name: str, value: Any, step: int, is_of_step: bool = True) -> None:
        """For `step()`, which gives a name once a step."""
        if value is None or (name not in self._noted and not self._has_room_for(name)):
            return
        try:
            number = number_or_tensor(value)
            if (is_float := type(number) is float) and (noted := self.open.get(name)) is not None:
                noted += step, number
                return
            # A CUDA graph's next replay overwrites its outputs, and a user may reuse a tensor.
            number = number if is_float else number.clone()
        except Exception as error:
            self._drop(name, error)
            return
        noted = self._noted.setdefault(name, [])
        if is_of_step:
            self.of_steps.add(name)
        if not is_float:
            self._queue(name, number, step, [getattr(number, a, "") for a in ("device", "dtype")])
        elif name in self._unread:
            self._queue(name, number, step, None)
        else:
            noted += step, number
            if is_of_step:
                self.open[name] = noted

    def put_all(self, values: dict[str, Any], step: int) -> None:
        for name, value in values.items():
            if type(value) is float and (noted := self.open.get(name)) is not None:
                noted += step, value
            else:
                self.put(name, value, step)

    def record(self, name: str, value: Any, step: int) -> None:
        """Like `put`, but a step may get the name again, and then the later value stands."""
        self._may_repeat.add(name)  # first, as another thread may fold at any moment
        self.put(name, value, step, is_of_step=False)
        if name not in self._noted:
            self._may_repeat.discard(name)

    def recall(self, name: str, value: Any) -> float | None:
        """A latest value that belongs to no step. It may wait, and a `fold` must come first."""
        if value is None or (name not in self._noted and not self._has_room_for(name)):
            return None
        try:
            number = number_or_tensor(value)
            self._folded[name] = number if type(number) is float else float(number.item())
        except Exception as error:
            self._drop(name, error)
            return None
        self._noted.setdefault(name, [])
        return self._folded[name]

    def numbers(self) -> dict[str, float]:
        """The latest that were read. Safe on any thread."""
        last = {name: noted[-1:] for name, noted in self._noted.copy().items()}
        return {
            name: value[0] if value else self._folded[name]
            for name, value in last.items()
            if value or name in self._folded
        }

    def forget_latest(self) -> None:
        """A `fold` must come first."""
        self._folded = {}

    def fold(self) -> Iterator[tuple[str, list[int], list[float]]]:
        """Takes each name's new steps, which rise strictly, and values. One thread at a time."""
        for name, noted in self._noted.copy().items():
            if end := len(noted):  # the training thread may add more meanwhile
                steps, values = noted[0:end:2], noted[1:end:2]
                self._folded[name] = values[-1]
                del noted[:end]
                if name in self._may_repeat:
                    by_step = dict(zip(steps, values, strict=True))
                    steps, values = list(by_step), list(by_step.values())
                yield name, steps, values

    def read_tensors(self, *, wait: bool) -> None:
        for name, batches in list(self._unread.items()):
            is_in_order = True
            for batch in list(batches):
                try:
                    values = batch.read(wait=wait)
                except Exception as error:
                    self._drop(name, error)
                    batch.kind, batch.steps, batch.values = None, [], []
                    values = []
                if is_in_order := is_in_order and values is not None:
                    pairs = zip(batches.popleft().steps, values or (), strict=True)
                    self._noted[name] += [item for pair in pairs for item in pair]
            if not batches:
                del self._unread[name]

    def _queue(self, name: str, value: Any, step: int, kind: object) -> None:
        self.open.pop(name, None)
        batches = self._unread.setdefault(name, deque())
        if not batches or batches[-1].download or batches[-1].kind != kind:
            batches.append(_Batch(kind))
        batch = batches[-1]
        if batch.steps[-1:] == [step]:
            del batch.steps[-1], batch.values[-1]
        batch.steps.append(step)
        batch.values.append(value)
        if not self.sees_tensors:
            self.sees_tensors = True
            self._on_tensor()

    def _has_room_for(self, name: str) -> bool:
        has_room = len(self._noted) < MAX_SCALARS and len(name) <= MAX_NAME_CHARACTERS
        if not has_room:
            self._warn(
                f"dropping the scalar {name!r:.80}, and any more like it: a run has at most "
                f"{MAX_SCALARS} names, of up to {MAX_NAME_CHARACTERS} characters",
                "too many scalars",
            )
        return has_room

    def _drop(self, name: str, error: Exception) -> None:
        if name not in self._dropped and len(self._dropped) < MAX_WARNINGS:
            self._dropped.add(name)
            self._warn(f"dropping the scalar {name!r}: {error}", f"scalar {name}")
