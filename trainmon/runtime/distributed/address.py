"""The address at which the other ranks can reach this one."""

import os
import socket
from contextlib import suppress
from typing import Any

import psutil
from torch._C._distributed_c10d import PrefixStore, TCPStore


def own_address(store: Any) -> str:
    """The one that reaches the store. With a store in a file, the one that the host name has."""
    if interface := os.environ.get("GLOO_SOCKET_IFNAME", "").partition(",")[0]:
        for family, address, *_ in psutil.net_if_addrs().get(interface, []):  # IPv4 comes first
            if family in (socket.AF_INET, socket.AF_INET6) and "%" not in address:
                return str(address)
        raise OSError(f"there is no interface {interface!r} with an address")
    while isinstance(store, PrefixStore):
        store = store.underlying_store
    return address_towards(store.host if isinstance(store, TCPStore) else socket.gethostname())


def address_towards(host: str) -> str:
    """Asks the routing table, and sends nothing. Loopback is left where no route is known."""
    with suppress(socket.gaierror):
        for family, kind, _, _, target in sorted(socket.getaddrinfo(host, 1, 0, socket.SOCK_DGRAM)):
            with suppress(OSError), socket.socket(family, kind) as probe:
                probe.connect(target)
                return str(probe.getsockname()[0])
    return "127.0.0.1"
