"""The server's life in the user's process: a port and a daemon thread, and no other trace."""

import asyncio
import contextlib
import errno
import ipaddress
import logging
import os
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future

import uvicorn

from trainmon.core.requests import Requests
from trainmon.core.status import Status
from trainmon.server import limits
from trainmon.server.access import Access
from trainmon.server.app import create_app
from trainmon.server.pacing import Budget, PacedSelector
from trainmon.server.scrapers import MAX_LINGER_SECONDS, Scrapers

logger = logging.getLogger("trainmon")

_FAREWELL_SECONDS = 2  # for the answers that are under way when the server stops
_JOIN_SECONDS = 5.0
_LIBRARY_LOGGERS = ("asyncio", "uvicorn.access", "uvicorn.asgi", "uvicorn.error")

_serving: set["_Uvicorn"] = set()


class Server:
    """Serves one run while entered. Entering raises OSError if it cannot."""

    url: str  # works on this machine
    public_url: str  # also on others, where the server listens beyond loopback
    port: int

    def __init__(
        self,
        status: Callable[[], Status],
        requests: Requests,
        *,
        host: str,
        port: int,
        token: str | None,
        token_hint: str = "",  # where the token is, for a 401
    ) -> None:
        self._status, self._requests = status, requests
        self._address = host, port
        self._access = Access(token, token_hint)

    def __enter__(self) -> "Server":
        self._scrapers, budget, closing = Scrapers(), Budget(), asyncio.Event()
        app = create_app(self._status, self._requests, self._access, self._scrapers, closing)
        gate = limits.Gate(app, self._access, budget)
        listener = _listen(*self._address)
        host, self.port, *_ = listener.getsockname()
        self.url, self.public_url = _url(host, self.port), _public_url(host, self.port)
        self._uvicorn = _Uvicorn(gate, listener, budget, closing)
        self._thread = threading.Thread(
            target=self._uvicorn.run_quietly, name="trainmon-server", daemon=True
        )
        try:
            self._thread.start()
            self._uvicorn.ready.result()
        except Exception as error:
            listener.close()
            raise OSError(f"the server did not start: {error!r}") from error
        return self

    def __exit__(self, *exc_info: object) -> None:
        if self._thread.is_alive():  # not in a forked child, which shares the loop's descriptors
            self._uvicorn.stop()
            self._thread.join(_JOIN_SECONDS)

    def linger(self, max_seconds: float = MAX_LINGER_SECONDS) -> None:
        """Waits until each Prometheus that is due within `max_seconds` has seen the run's end."""
        deadline = time.monotonic() + min(max_seconds, MAX_LINGER_SECONDS)
        while self._thread.is_alive() and self._scrapers.expected(time.monotonic(), deadline):
            time.sleep(0.02)


class _Config(uvicorn.Config):
    def configure_logging(self) -> None:
        """Logging is the user's to configure."""


class _Uvicorn(uvicorn.Server):
    """uvicorn on a paced event loop of its own, whatever the process's loop policy is."""

    def __init__(
        self, gate: limits.Gate, listener: socket.socket, budget: Budget, closing: asyncio.Event
    ) -> None:
        config = _Config(
            gate,
            http=limits.Connection,
            ws="none",
            lifespan="on",
            interface="asgi3",
            workers=1,  # or it reads WEB_CONCURRENCY
            proxy_headers=False,
            backlog=limits.MAX_CONNECTIONS,
            timeout_keep_alive=limits.KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=_FAREWELL_SECONDS,
            h11_max_incomplete_event_size=limits.MAX_HEADER_BYTES,
        )
        super().__init__(config)
        self._listener, self._budget, self._closing = listener, budget, closing
        self.ready: Future[None] = Future()

    def run_quietly(self) -> None:
        if hasattr(signal, "SIGPIPE"):
            # Where a script has restored its default, a client that hangs up would kill training.
            signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGPIPE})
        _serving.add(self)
        try:
            with _libraries_muted(), self._listener, self._event_loop() as self._loop:
                self._loop.run_until_complete(self.serve([self._listener]))
            if not self.ready.done():
                raise RuntimeError("the app failed to start")
        except BaseException as error:
            if self.ready.done():
                logger.warning("the server has died, and training goes on: %r", error)
            else:
                self.ready.set_exception(RuntimeError(error))
        finally:
            _serving.discard(self)

    def stop(self) -> None:
        self._budget.applies = False
        with contextlib.suppress(RuntimeError):  # the loop has died meanwhile
            self._loop.call_soon_threadsafe(self._closing.set)

    async def main_loop(self) -> None:
        """In place of uvicorn's, which takes the GIL ten times a second to look at a flag."""
        self._budget.applies = True
        self.ready.set_result(None)
        await self._closing.wait()
        # asyncio leaks a connection that it has accepted, but not yet set up, when it closes.
        self._loop.remove_reader(self._listener)
        for _ in range(2):
            await asyncio.sleep(0)

    def release_sockets(self) -> None:
        """For a forked child, such as a loader's worker, which would keep them all open."""
        self._listener.close()
        with open(os.devnull) as nothing:  # noqa: PTH123
            for connection in self.server_state.connections:
                # Closing the transport would take it out of the epoll set that the parent shares.
                if (descriptor := connection.transport.get_extra_info("socket").fileno()) >= 0:
                    os.dup2(nothing.fileno(), descriptor, inheritable=False)

    @contextlib.contextmanager
    def _event_loop(self) -> Iterator[asyncio.AbstractEventLoop]:
        with contextlib.closing(asyncio.SelectorEventLoop(PacedSelector(self._budget))) as loop:
            # Also reached from other threads, when they collect the tasks of a loop that died.
            loop.set_exception_handler(lambda _, context: logger.debug("server: %s", context))
            try:
                yield loop
            finally:
                self._budget.applies = False
                for connection in list(self.server_state.connections):
                    connection.transport.abort()
                if tasks := asyncio.all_tasks(loop):
                    for task in tasks:
                        task.cancel()
                    loop.run_until_complete(asyncio.gather(*tasks, return_exceptions=True))
                loop.run_until_complete(loop.shutdown_asyncgens())


@contextlib.contextmanager
def _libraries_muted() -> Iterator[None]:
    """Drops what uvicorn and asyncio log from this thread. The user's own use of them is heard."""
    thread = threading.get_ident()

    def from_another_thread(record: logging.LogRecord) -> bool:
        return threading.get_ident() != thread

    with contextlib.ExitStack() as stack:
        for library in map(logging.getLogger, _LIBRARY_LOGGERS):
            library.addFilter(from_another_thread)
            stack.callback(library.removeFilter, from_another_thread)
        yield


def _listen(host: str, port: int) -> socket.socket:
    found = socket.getaddrinfo(host.strip("[] "), port, type=socket.SOCK_STREAM)
    family, *_, address = min(found, key=lambda info: info[0] != socket.AF_INET)
    both_families = address[0] == "::" and socket.has_dualstack_ipv6()
    try:
        listener = socket.create_server(address, family=family, dualstack_ipv6=both_families)
    except OSError as error:
        if port and error.errno == errno.EADDRINUSE:
            return _listen(host, 0)
        raise
    # Connections inherit this. Without it, a body waits 40 ms behind its headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _url(host: str, port: int) -> str:
    address = ipaddress.ip_address(host)
    if address.version == 4:
        return f"http://{'127.0.0.1' if address.is_unspecified else host}:{port}"
    return f"http://[{'::1' if address.is_unspecified else host}]:{port}"


def _public_url(host: str, port: int) -> str:
    if ipaddress.ip_address(host).is_unspecified:
        with contextlib.suppress(OSError):  # a laptop's name often does not resolve
            socket.gethostbyname(socket.gethostname())
            return f"http://{socket.gethostname()}:{port}"
    return _url(host, port)


def _after_fork_in_child() -> None:
    while _serving:
        _serving.pop().release_sockets()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork_in_child)
