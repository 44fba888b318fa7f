"""The process's one stderr, which log lines and a progress bar have to share."""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TextIO

from trainmon.runtime.terminal.text import printable

logger = logging.getLogger("trainmon")

_UNUSABLE = (AttributeError, OSError, ValueError)  # stderr is None, broken or closed


def is_terminal() -> bool:
    with suppress(*_UNUSABLE):
        return sys.stderr.isatty() and os.environ.get("TERM") != "dumb"
    return False


def columns() -> int:
    with suppress(*_UNUSABLE):
        return os.get_terminal_size(sys.stderr.fileno()).columns or 100
    return 100


def write(text: str) -> None:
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


class SharedStderr(logging.Handler):
    """Shows trainmon's log records where no handler of the user's does, above the bar if any.

    Its lock is a handler's because logging renews those in a forked child.
    """

    def __init__(self) -> None:
        super().__init__()
        self._users: list[bool] = []  # for each, whether it leads its ranks
        self._lowered_level = False
        self._bar, self._bar_columns = "", 0

    @contextmanager
    def attached(self, leader: bool) -> Iterator[None]:
        with self._locked():
            self._users.append(leader)
            if len(self._users) == 1:
                self._attach()
        try:
            yield
        finally:
            with self._locked():
                self._users.remove(leader)
                if not self._users:
                    self._detach()

    def draw_bar(self, line: str, width: int) -> None:
        with self._locked():
            write(f"\r{line}")
            self._bar, self._bar_columns = line, width

    def erase_bar(self) -> None:
        with self._locked():
            write(self._eraser())
            self._bar, self._bar_columns = "", 0

    def emit(self, record: logging.LogRecord) -> None:
        if self._user_has_handler():
            return
        level = f"{record.levelname.lower()}: " if record.levelno > logging.INFO else ""
        lines = "\n".join(map(printable, self.format(record).split("\n")))
        write(f"{self._eraser()}trainmon: {level}{lines}\n{self._bar}")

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
        if self._user_has_handler():
            self.erase_bar()  # until the next redraw
        return True

    def _user_has_handler(self) -> bool:
        handlers = logger.handlers + (logging.root.handlers if logger.propagate else [])
        return any(h is not self and not isinstance(h, logging.NullHandler) for h in handlers)

    @contextmanager
    def _locked(self) -> Iterator[None]:
        self.acquire()
        try:
            yield
        finally:
            self.release()


shared = SharedStderr()
