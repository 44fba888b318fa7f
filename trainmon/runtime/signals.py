"""Signals that ask for a save and a stop. The handler only takes note."""

import logging
import os
import signal
import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

from trainmon.runtime.workers import shielding_loader_workers

logger = logging.getLogger("trainmon")

_listening: list["Signals"] = []


class Signals:
    def __init__(self, numbers: Collection[signal.Signals], *on_signal: Callable[[], None]) -> None:
        self.received: signal.Signals | None = None
        self.holds_interrupt = False  # so the first Ctrl-C is a signal like the others
        self.is_interrupted = False
        self._numbers, self._on_signal = numbers, on_signal
        self._previous: dict[signal.Signals, Any] = {}
        self._owed: dict[int, None] = {}  # an ordered set of signals for the earlier handlers

    @property
    def active(self) -> bool:
        return bool(self._previous)

    @contextmanager
    def listening(self) -> Iterator[None]:
        """On leaving, restores the earlier handlers and calls those whose signal came."""
        if not _is_main_thread():
            if self._numbers:
                logger.info("only the main thread can handle signals, so none will save this run")
            yield
            return
        # A handler set from C reads as None, and could not be put back.
        numbers = [number for number in self._numbers if signal.getsignal(number) is not None]
        self._previous = {number: signal.signal(number, self._note) for number in numbers}
        self._excuse_unshielded_workers()
        _listening.append(self)
        try:
            with shielding_loader_workers(numbers):
                yield
        finally:
            self._restore()
            for number in list(self._owed):
                previous = self._previous[signal.Signals(number)]
                if callable(previous) and previous is not signal.default_int_handler:
                    previous(number, None)

    @contextmanager
    def interrupts_deferred(self) -> Iterator[None]:
        """Ctrl-C takes effect at the end, and so never between a start and its clean-up."""
        previous, came = signal.getsignal(signal.SIGINT), []
        if signal.SIGINT in self._numbers or not callable(previous) or not _is_main_thread():
            yield
            return
        try:
            signal.signal(signal.SIGINT, lambda number, frame: came.append(number))
            yield
        finally:
            signal.signal(signal.SIGINT, previous)
            if came:
                previous(signal.SIGINT, None)

    @contextmanager
    def catching_interrupt(self) -> Iterator[None]:
        """While `listening`, and unless the script has its own plans for Ctrl-C."""
        if not self.active or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
            yield
            return
        self._previous[signal.SIGINT] = signal.signal(signal.SIGINT, self._note_interrupt)
        try:
            with shielding_loader_workers({*self._numbers, signal.SIGINT}):
                yield
        finally:
            self.holds_interrupt = False

    def release_interrupt(self) -> None:
        """There is nothing left to save, so a Ctrl-C that has come takes effect, once."""
        was_held, self.holds_interrupt = self.holds_interrupt, False
        if was_held and self.is_interrupted:
            raise KeyboardInterrupt

    def _note_interrupt(self, number: int, frame: FrameType | None) -> None:
        if self.is_interrupted or not self.holds_interrupt:
            self.holds_interrupt = False
            raise KeyboardInterrupt
        self.is_interrupted = True
        self._note(number, frame)

    def _note(self, number: int, frame: FrameType | None) -> None:
        self.received = self.received or signal.Signals(number)
        self._owed[number] = None
        for tell in self._on_signal:
            tell()

    def _excuse_unshielded_workers(self) -> None:
        """Workers started before the run die of a group signal, and torch raises wherever it is."""
        if not (self.active and hasattr(signal, "SIGCHLD")):
            return
        previous = signal.getsignal(signal.SIGCHLD)
        if callable(previous) and getattr(previous, "__module__", "").startswith("torch."):
            self._previous[signal.SIGCHLD] = signal.signal(signal.SIGCHLD, self._note_child)

    def _note_child(self, number: int, frame: FrameType | None) -> None:
        if not self.received:
            self._previous[signal.SIGCHLD](number, frame)

    def _restore(self) -> None:
        if self in _listening:
            _listening.remove(self)
        for number, previous in self._previous.items():
            # A handler that the user set meanwhile stays.
            if signal.getsignal(number) in (self._note, self._note_child, self._note_interrupt):
                signal.signal(number, previous)


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def _after_fork_in_child() -> None:
    """A child that kept our handler could no longer be terminated."""
    for signals in reversed(_listening[:]):
        signals._owed.clear()
        signals._restore()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork_in_child)
