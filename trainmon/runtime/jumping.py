"""Starts a torch DataLoader in the middle of a pass, without loading what comes before."""

import sys
from collections import deque
from collections.abc import Iterator
from itertools import islice
from typing import Any

from trainmon.runtime.loaders import has_warm_workers, is_map_style


def can_jump(loader: object) -> bool:
    data = sys.modules.get("torch.utils.data")
    is_plain = data and getattr(type(loader), "__iter__", None) is data.DataLoader.__iter__
    return bool(is_plain) and is_map_style(loader)


def jump(loader: Any, batches: int) -> Iterator[Any]:
    """`iter(loader)` past its first batches, none of which is loaded. It shuffles as ever."""
    name = "sampler" if loader.batch_sampler is None else "batch_sampler"
    sampler = _LateStart(getattr(loader, name), batches)
    vars(loader)[name] = sampler  # a DataLoader refuses the plain assignment
    if has_warm_workers(loader):
        loader._iterator._index_sampler = sampler
    try:
        source: Iterator[Any] = iter(loader)
    finally:
        vars(loader)[name] = sampler.whole
    sampler.skip()
    return source


class _LateStart:
    """A sampler that drops its first indices once. Persistent workers keep it for later passes."""

    def __init__(self, whole: Any, skipped: int) -> None:
        self.whole, self._skipped = whole, skipped

    def __len__(self) -> int:
        return len(self.whole)

    def __iter__(self) -> "_LateStart":
        self._indices = iter(self.whole)
        return self

    def __next__(self) -> Any:
        self.skip()
        return next(self._indices)

    def skip(self) -> None:
        skipped, self._skipped = self._skipped, 0
        deque(islice(self._indices, skipped), maxlen=0)
