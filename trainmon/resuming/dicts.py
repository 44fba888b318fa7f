"""Restores a plain dict in place, and with it the lists and tensors that the script holds too.

Whether to fill a value or replace it follows what the script did. One that it has kept since the
start may have other names, so it is filled. One that it has replaced may be a slice of the dataset
or the model's own weights, and must be left as it is.
"""

import weakref
from collections import deque
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Set
from typing import Any

import numpy as np
import torch

from trainmon.resuming.trees import Key

_ARRAYS = torch.Tensor, np.ndarray


class Originals:
    """The mutable values that each dict began with."""

    def __init__(self, dicts: Mapping[str, Any]) -> None:
        self._dicts = dicts
        self._values = {key: _reference(value) for key, value in _mutables(dicts, ())}

    def kept(self) -> list[Key]:
        found = _mutables(self._dicts, (), within=self._values.keys())
        return [key for key, value in found if value is self._values[key]()]


def refill(live: Any, stored: Any, key: Key, kept: Set[Key]) -> Any:
    """Returns `live`, where that has been filled, or else `stored`."""
    if not ((len(key) == 1 or key in kept) and _fits(live, stored)):
        return stored
    if isinstance(live, torch.Tensor):
        live.detach().copy_(stored.detach())
    elif isinstance(live, np.ndarray):
        live[...] = stored
    elif isinstance(live, set):
        live.clear()
        live.update(stored)
    else:
        old = dict(_items(live))
        new = {k: refill(old.get(k), value, (*key, k), kept) for k, value in _items(stored)}
        live.clear()
        if isinstance(live, MutableMapping):
            live.update(new)
        else:
            live.extend(new.values())
    return live


def _fits(live: Any, stored: Any) -> bool:
    if any(isinstance(live, kind) and isinstance(stored, kind) for kind in _ARRAYS):
        return bool((live.shape, live.dtype) == (stored.shape, stored.dtype))
    if isinstance(live, MutableMapping):
        return isinstance(stored, dict)
    return type(live) is type(stored) and isinstance(live, list | deque | set)


def _items(value: object) -> Iterator[tuple[Any, Any]]:
    if isinstance(value, Mapping):
        return iter(value.items())
    return enumerate(value if isinstance(value, list | deque) else ())


def _mutables(value: object, key: Key, within: Set[Key] | None = None) -> Iterator[tuple[Key, Any]]:
    for index, item in _items(value):
        is_mutable = isinstance(item, (MutableMapping, list, deque, set, *_ARRAYS))
        if is_mutable and (within is None or (*key, index) in within):
            yield (*key, index), item
            yield from _mutables(item, (*key, index), within)


def _reference(value: Any) -> Callable[[], Any]:
    """A weak one where that is possible, so that a replaced tensor is freed."""
    return weakref.ref(value) if isinstance(value, _ARRAYS) else lambda: value
