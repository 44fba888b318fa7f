"""The process's one stderr, which log lines and a progress bar have to share.

A write to a full pipe or a paused terminal blocks while it holds the locks of its handler and its
stream, and Python takes those at exit. So nothing is written until the stream has room.
"""

import logging
import os
import select
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, TextIO

from trainmon.runtime.terminal.text import printable

logger = logging.getLogger("trainmon")

_ROOM_SECONDS = 1.0  # then a line is dropped, because the training thread may be the one that logs
_UNUSABLE = (AttributeError, OSError, ValueError)  # stderr is None, broken or closed


def is_terminal() -> bool:
    with suppress(*_UNUSABLE):
        return sys.stderr.isatty() and os.environ.get("TERM") != "dumb"
    return False


def columns() -> int:
    with suppress(*_UNUSABLE):
        return os.get_terminal_size(sys.stderr.fileno()).columns or 100
    return 100


def wait_for_room(seconds: float | None = None) -> bool:
    """Whether every stream that a log line goes to can take one."""
    streams = [getattr(handler, "stream", None) for handler in _users_handlers()] or [sys.stderr]
    return all(_has_room(stream, seconds) for stream in streams)


class SharedStderr(logging.NullHandler):
    """Shows trainmon's log records where no handler of the user's does, above the bar if any.

    A NullHandler has no lock for logging.shutdown to wait on, should a write block after all.
    """

    def __init__(self) -> None:
        super().__init__()
        self._users: list[bool] = []  # for each, whether it leads its ranks
        self._lowered_level = False
        self._bar, self._bar_columns = "", 0
        self._make_locks()
        if hasattr(os, "register_at_fork"):  # the thread that holds one is not in the child
            os.register_at_fork(after_in_child=self._make_locks)

    @contextmanager
    def attached(self, leader: bool) -> Iterator[None]:
        with self._attaching:
            self._users.append(leader)
            if len(self._users) == 1:
                self._attach()
        try:
            yield
        finally:
            with self._attaching:
                self._users.remove(leader)
                if not self._users:
                    self._detach()

    def draw_bar(self, line: str, width: int) -> None:
        self._replace_bar(f"\r{line}", line, width)

    def erase_bar(self) -> None:
        if self._bar:
            self._replace_bar(self._eraser(), "", 0)

    def handle(self, record: logging.LogRecord) -> bool:
        if not _users_handlers():
            level = f"{record.levelname.lower()}: " if record.levelno > logging.INFO else ""
            lines = "\n".join(map(printable, self.format(record).split("\n")))
            with self._writing:
                _write(f"{self._eraser()}trainmon: {level}{lines}\n{self._bar}")
        return True

    def _make_locks(self) -> None:
        self._attaching, self._writing = threading.Lock(), threading.RLock()

    def _replace_bar(self, text: str, line: str, width: int) -> None:
        if _has_room(sys.stderr, _ROOM_SECONDS):
            with self._writing:
                _write(text)
                self._bar, self._bar_columns = line, width

    def _eraser(self) -> str:
        return f"\r{' ' * min(self._bar_columns, columns())}\r" if self._bar else ""

    def _attach(self) -> None:
        # WARNING on the root logger is Python's default. Any other level is someone's choice.
        self._lowered_level = not logger.level and logging.root.level == logging.WARNING
        if self._lowered_level:
            logger.setLevel(logging.INFO)
        logger.addFilter(self._admit)
        logger.addHandler(self)

    def _detach(self) -> None:
        logger.removeHandler(self)
        logger.removeFilter(self._admit)
        if self._lowered_level and logger.level == logging.INFO:
            logger.setLevel(logging.NOTSET)

    def _admit(self, record: logging.LogRecord) -> bool:
        """Runs before every handler, the user's too."""
        if record.levelno < logging.ERROR and not any(self._users):
            return False
        if self._lowered_level and logging.root.level > max(logging.WARNING, record.levelno):
            return False
        if _users_handlers():
            self.erase_bar()  # until the next redraw
        return wait_for_room(_ROOM_SECONDS)


def _users_handlers() -> list[logging.Handler]:
    handlers = logger.handlers + (logging.root.handlers if logger.propagate else [])
    return [handler for handler in handlers if not isinstance(handler, logging.NullHandler)]


def _has_room(stream: Any, seconds: float | None) -> bool:
    with suppress(Exception):  # it may be any wrapper of the user's, or Windows' console
        return bool(select.select([], [stream], [], seconds)[1])
    return True


def _write(text: str) -> None:
    stream: TextIO = sys.stderr
    is_original = stream is sys.__stderr__
    with suppress(Exception):  # it may be any wrapper of the user's
        if not is_original:
            stream.write(text)
            stream.flush()
            return
        # This goes round sys.stderr's buffer. Text stuck there behind a broken pipe would turn the
        # exit code into 120, and a loader worker forked while its lock is held would hang.
        with open(
            stream.fileno(), "w", encoding=stream.encoding, errors="replace", closefd=False
        ) as direct:
            direct.write(text)


shared = SharedStderr()
