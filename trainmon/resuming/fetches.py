"""Notes how a pass's batches were fetched, so that its replay fetches the same ones or knows it."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
import torch

from trainmon.resuming import digests, trees

T = TypeVar("T")

_MAX_DRAWS = 256  # each takes 5 kB


class Fetches:
    def __init__(self, on_other_order: Callable[[], object]) -> None:
        self._on_other_order = on_other_order
        self._first_batch: int | None = None
        self._draws: dict[int, torch.Tensor] = {}  # torch's state before each fetch that drew

    def begin_pass(self) -> None:
        self._first_batch, self._draws = None, {}

    def follow(self, loader: Iterable[T], replayed: int, *, is_comparable: bool) -> Iterator[T]:
        """The loader's batches, of which the first `replayed` were fetched before a resume."""
        is_plain = isinstance(loader, torch.utils.data.DataLoader | Sequence)
        # By next() alone: another iter() would reset some loaders, and `yield from` close them.
        source: Iterator[T] = map(next, itertools.repeat(iter(loader)))
        source = source if is_plain else self._with_draws(source, replayed)
        for batch in itertools.islice(source, 1):
            earlier, self._first_batch = self._first_batch, digests.fingerprint(_numbers_in(batch))
            if replayed and is_comparable and earlier not in (None, self._first_batch):
                self._on_other_order()
            yield batch
            del batch
        yield from source

    def state_dict(self) -> dict[str, Any]:
        return {"first_batch": self._first_batch, "draws": self._draws}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._first_batch, self._draws = state["first_batch"], state["draws"]

    def _with_draws(self, source: Iterator[T], replayed: int) -> Iterator[T]:
        """A chain or a cycle of loaders shuffles in mid-pass, after training has drawn as well."""
        generator = torch.default_generator
        self._draws = {index: state for index, state in self._draws.items() if index < replayed}
        for index in itertools.count():
            if index in self._draws:
                generator.set_state(self._draws[index])
            elif index >= replayed and len(self._draws) >= _MAX_DRAWS:
                break
            before = generator.get_state()
            try:
                batch = next(source)
            except StopIteration:
                return
            if index >= replayed and not torch.equal(before, generator.get_state()):
                self._draws[index] = before
            yield batch
        yield from source


def _numbers_in(batch: Any) -> Any:
    """Without the objects of other classes, which may tell of their addresses."""
    if isinstance(batch, Mapping | list | tuple):
        items = batch.values() if isinstance(batch, Mapping) else batch
        return [_numbers_in(item) for item in itertools.islice(items, 1000)]
    if type(batch) is np.ndarray and batch.dtype.kind in "biuf":
        return batch.flat[:1000].tolist()
    if trees.is_ordinary(batch):
        return batch.detach()
    return batch if type(batch) in (int, float, str) else None
