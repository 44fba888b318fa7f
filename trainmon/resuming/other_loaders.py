"""Sees the DataLoaders that a script goes through by itself, such as for its validation."""

import functools
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from torch.utils.data import DataLoader

from trainmon.runtime.isolation import random_state_kept


class OtherLoaders:
    def __init__(self) -> None:
        # Each live pass, and how many batches it had given when the loop began.
        self._passes: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()

    def begin_loop(self) -> None:
        self._passes.update({source: source._num_yielded for source in self._passes})

    def is_one_in_mid_pass(self) -> bool:
        with random_state_kept(), suppress(Exception):  # a sampler's len() may do anything
            return any(n < source._num_yielded < len(source) for source, n in self._passes.items())
        return False

    @contextmanager
    def watching(self, before_pass: Callable[[Any], bool]) -> Iterator[None]:
        """`before_pass` says whether to follow that pass. Other threads are left alone."""
        kind: Any = DataLoader
        plain, thread, hooks = kind.__iter__, threading.get_ident(), [before_pass]

        @functools.wraps(plain)
        def begin_pass(loader: Any) -> Any:
            if threading.get_ident() != thread or not hooks:
                return plain(loader)
            hook = hooks.pop()  # it may itself begin a pass
            try:
                is_followed = hook(loader)
            finally:
                hooks.append(hook)
            source = plain(loader)
            if is_followed and hasattr(source, "_num_yielded"):
                self._passes[source] = 0
            return source

        kind.__iter__ = begin_pass
        try:
            yield
        finally:
            hooks.clear()
            if kind.__iter__ is begin_pass:
                kind.__iter__ = plain
