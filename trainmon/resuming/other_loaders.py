"""Sees the DataLoaders that a script goes through by itself, such as for its validation."""

import functools
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch.utils.data import DataLoader

from trainmon.runtime import loaders


class OtherLoaders:
    def __init__(self) -> None:
        self._passes: weakref.WeakKeyDictionary[Any, float] = weakref.WeakKeyDictionary()

    @property
    def is_one_in_mid_pass(self) -> bool:
        return any(0 < source._num_yielded < length for source, length in self._passes.items())

    @contextmanager
    def watching(self, before_pass: Callable[[Any], bool]) -> Iterator[None]:
        """`before_pass` says whether the loader is one of these. Other threads are left alone."""
        kind: Any = DataLoader
        plain, thread, hooks = kind.__iter__, threading.get_ident(), [before_pass]

        @functools.wraps(plain)
        def begin_pass(loader: Any) -> Any:
            if threading.get_ident() != thread or not hooks:
                return plain(loader)
            hook = hooks.pop()  # it may itself begin a pass
            try:
                is_other = hook(loader)
            finally:
                hooks.append(hook)
            source = plain(loader)
            if is_other and loaders.is_map_style(loader):
                self._passes[source] = loaders.declared_length(loader) or 0
            return source

        kind.__iter__ = begin_pass
        try:
            yield
        finally:
            hooks.clear()
            if kind.__iter__ is begin_pass:
                kind.__iter__ = plain
