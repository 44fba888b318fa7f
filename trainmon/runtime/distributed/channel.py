"""Collectives of JSON along a tree of connections, which never touch the user's group or device."""

import json
import operator
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from multiprocessing.connection import wait
from typing import Any, TypeVar

from trainmon.runtime.distributed.peers import RanksLostError

T = TypeVar("T")

# How long one rank may wait for another, such as for a slow save. It is gloo's own default.
PATIENCE_SECONDS = 1800.0
_SLICE_SECONDS = 0.2
_NO_SIGPIPE = getattr(socket, "MSG_NOSIGNAL", 0)  # a script may have made that signal fatal


class Channel:
    """For one thread. After a failure, every further call raises RanksLostError at once.

    A message is one line of JSON. A rank that fails drops its connections, so its neighbours fail
    too, and so on through the tree.
    """

    def __init__(self, rank: int, give_up: Callable[[], str | None]) -> None:
        """`give_up` is asked during each long wait, and may return a reason to end it."""
        self._rank, self._give_up = rank, give_up
        self.children: list[socket.socket] = []
        self._parent: socket.socket | None = None
        self._unread: dict[Any, bytearray] = {}  # for each connection
        self._lost: str | None = None
        self._waited_seconds = 0.0  # not by a clock, which runs on while a job is suspended

    def add(self, link: socket.socket, *, is_parent: bool) -> None:
        self._unread[link] = bytearray()
        link.settimeout(_SLICE_SECONDS)
        link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if is_parent:
            self._parent = link
        else:
            self.children.append(link)

    def broadcast(self, value: T) -> T:
        """Rank 0's value."""
        with self._exchange():
            line = self._receive(self._parent) if self._parent else _encode(value)
            for child in self.children:
                self._send(child, line)
            received: T = json.loads(line)
            return received

    def reduce(self, value: T, combine: Callable[[T, T], T]) -> T:
        """On rank 0, all ranks' values combined. A parent's part is the first argument."""
        with self._exchange():
            for child in self.children:
                value = combine(value, json.loads(self._receive(child)))
            if self._parent:
                self._send(self._parent, _encode(value))
            return value

    def all_reduce(self, value: T, combine: Callable[[T, T], T]) -> T:
        return self.broadcast(self.reduce(value, combine))

    def gather(self, value: T) -> list[T]:
        """On rank 0, each rank's value, in their order."""
        pairs = self.reduce([(self._rank, value)], operator.add)
        return [value for _, value in sorted(pairs, key=operator.itemgetter(0))]

    def close(self, reason: str = "the run has ended") -> None:
        self._lost = self._lost or reason
        self._give_up = str  # the owner's method would keep the owner in a reference cycle
        for link in self._unread:
            link.close()

    @contextmanager
    def _exchange(self) -> Iterator[None]:
        if self._lost:
            raise RanksLostError(self._lost)
        self._waited_seconds = 0.0
        try:
            yield
        except BaseException as error:
            self.close(f"lost touch with the other ranks: {str(error) or repr(error)}")
            if isinstance(error, OSError):
                raise RanksLostError(self._lost) from None
            raise

    def _receive(self, sender: socket.socket) -> bytearray:
        """Watches every connection, so that a slow rank does not hide another one's death."""
        while b"\n" not in self._unread[sender]:
            ready: list[Any] = wait(list(self._unread), _SLICE_SECONDS)
            for link in [sender] if sender in ready else ready:
                if not (data := link.recv(1 << 16)):
                    raise ConnectionError("one of them has left")
                self._unread[link] += data
            if not ready:
                self._check_patience()
        line, end, self._unread[sender] = self._unread[sender].partition(b"\n")
        return line + end

    def _send(self, receiver: socket.socket, line: bytes | bytearray) -> None:
        rest = memoryview(line)
        while rest:
            try:
                rest = rest[receiver.send(rest, _NO_SIGPIPE) :]
            except TimeoutError:
                self._check_patience()

    def _check_patience(self) -> None:
        if reason := self._give_up():
            raise ConnectionError(reason)
        self._waited_seconds += _SLICE_SECONDS
        if self._waited_seconds > PATIENCE_SECONDS:
            raise TimeoutError(f"no answer in {PATIENCE_SECONDS:g} s")


def _encode(value: object) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode() + b"\n"
