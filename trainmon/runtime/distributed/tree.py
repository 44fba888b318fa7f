"""Joins the ranks in a tree of TCP connections, so that no rank's sockets grow with the job.

A parent leaves its address and a secret in torch's store, and listens until its children have
called with that secret.
"""

import json
import logging
import os
import secrets
import socket
import weakref
from collections.abc import Callable
from contextlib import suppress
from ipaddress import ip_address
from typing import Any

from trainmon.runtime.distributed.address import address_towards, own_address
from trainmon.runtime.distributed.channel import PATIENCE_SECONDS, Channel
from trainmon.runtime.distributed.peers import RanksLostError
from trainmon.runtime.distributed.store import poll

logger = logging.getLogger("trainmon")

FAN_OUT = 8
_ADVICE_SECONDS = 30.0
_CALL_SECONDS = 30.0
_LINK_SECONDS = 120.0
_MAX_CALLERS = 64

_sockets: weakref.WeakSet[socket.socket] = weakref.WeakSet()


class Tree:
    def __init__(self, store: Any, rank: int, size: int) -> None:
        self._store, self._rank, self._size = store, rank, size
        self._unclaimed: list[socket.socket] = []  # those that no channel has taken over

    def connect(self, *channels: Channel) -> None:
        """Gives each channel its own connections. One rank's failure ends every rank's wait."""
        children = len(range(self._size)[FAN_OUT * self._rank + 1 :][:FAN_OUT])
        try:
            address = self._wait_for_all_ranks()
            for number, channel in enumerate(channels):
                if self._rank > 0:
                    self._connect_to_parent(channel, f"{number}/{(self._rank - 1) // FAN_OUT}")
                if children:
                    self._accept_children(channel, f"{number}/{self._rank}", address, children)
        except BaseException as error:
            reason = f"rank {self._rank} could not join the others: {str(error) or repr(error)}"
            if isinstance(error, OSError):
                reason += ". Set GLOO_SOCKET_IFNAME to the network interface that joins the nodes"
            with suppress(RuntimeError):  # the store may have died with rank 0
                self._store.compare_set("failure", "", reason)
            if isinstance(error, OSError):
                raise RanksLostError(reason) from None
            raise
        finally:
            for link in self._unclaimed:
                link.close()

    def _wait_for_all_ranks(self) -> str:
        """Returns the address to listen on."""
        store, address = self._store, own_address(self._store)
        if not (is_loopback := ip_address(address).is_loopback):
            store.set("remote", address)
        if store.add("entered", 1) == self._size:
            store.set("everyone", "")
        advice = (
            f"rank {self._rank} is waiting for all {self._size} ranks to enter the Recorder. To "
            "record one rank alone, pass distributed=False"
        )
        if not self._wait(lambda: store.check(["everyone"]), _ADVICE_SECONDS):
            logger.error(advice)
            if not self._wait(lambda: store.check(["everyone"]), PATIENCE_SECONDS):
                raise RanksLostError(advice)
        # The store's own node often knows it by a name for loopback, which other nodes can't reach.
        if is_loopback and store.check(["remote"]):
            return address_towards(store.get("remote").decode())
        return address

    def _connect_to_parent(self, channel: Channel, key: str) -> None:
        if not self._wait(lambda: self._store.check([key]), _LINK_SECONDS):
            raise TimeoutError("the rank above it never listened")
        address, port, secret = json.loads(self._store.get(key))
        parent = self._open(address)
        parent.settimeout(_CALL_SECONDS)
        try:
            parent.connect((address, port))
            parent.sendall(secret.encode())
        except OSError as error:
            raise OSError(f"calling {address} on port {port} failed: {error}") from None
        channel.add(parent, is_parent=True)
        self._unclaimed.remove(parent)

    def _accept_children(self, channel: Channel, key: str, address: str, children: int) -> None:
        listener, secret = self._open(address), secrets.token_hex(16)
        listener.bind((address, 0))
        listener.listen()
        listener.setblocking(False)
        self._store.set(key, json.dumps([address, listener.getsockname()[1], secret]))
        callers: list[socket.socket] = []

        def all_have_called() -> bool:
            """Waits for no caller, because any may be a stranger who stays silent."""
            with suppress(BlockingIOError, ConnectionError):
                for _ in range(_MAX_CALLERS // 2):
                    callers.append(self._track(listener.accept()[0]))
            for caller in callers[:]:
                with suppress(OSError):
                    caller.setblocking(False)
                    greeting = caller.recv(len(secret), socket.MSG_PEEK)
                    if secrets.compare_digest(greeting, secret.encode()):
                        caller.recv(len(secret))
                        channel.add(caller, is_parent=False)
                        self._unclaimed.remove(caller)
                        callers.remove(caller)
            while len(callers) > _MAX_CALLERS:
                callers.pop(0).close()
            return len(channel.children) == children

        if not self._wait(all_have_called, _LINK_SECONDS):
            raise TimeoutError(f"the ranks below it did not reach {address}")

    def _wait(self, condition: Callable[[], bool], seconds: float) -> bool:
        def is_met() -> bool:
            if self._store.check(["failure"]):
                raise RanksLostError(self._store.get("failure").decode())
            return condition()

        return poll(is_met, seconds)

    def _open(self, address: str) -> socket.socket:
        return self._track(socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET))

    def _track(self, link: socket.socket) -> socket.socket:
        self._unclaimed.append(link)
        _sockets.add(link)
        return link


def _close_in_forked_child() -> None:
    """A loader's worker that kept the connections open would hide its rank's death."""
    for link in _sockets:
        link.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_in_forked_child)
