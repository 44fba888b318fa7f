"""The server's life in the user's process: a port and a daemon thread, and no other trace."""

import asyncio
import contextlib
import errno
import logging
import os
import queue
import signal
import socket
import threading
import time
import weakref
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterator
from typing import TypeVar

import uvicorn
from starlette.types import ASGIApp

from trainmon.core.requests import Requests
from trainmon.core.status import Status
from trainmon.server import limits
from trainmon.server.access import Access
from trainmon.server.app import create_app
from trainmon.server.live import LivePast
from trainmon.server.pacing import Budget, PacedSelector
from trainmon.server.scrapers import MAX_LINGER_SECONDS, Scrapers

logger = logging.getLogger("trainmon")

_DRAIN_SECONDS = 2  # for the answers that are under way when the server stops
_JOIN_SECONDS = 5.0
_LIBRARY_LOGGERS = ("asyncio", "uvicorn.access", "uvicorn.asgi", "uvicorn.error")
_LOOPBACK_OF_WILDCARD = {"0.0.0.0": "127.0.0.1", "::": "::1"}

S = TypeVar("S", bound="AppServer")

_listeners: weakref.WeakSet[limits.Listener] = weakref.WeakSet()


class AppServer(ABC):
    """Serves one app, once, while entered. Entering raises OSError if it cannot.

    Its own thread opens and closes everything, because no KeyboardInterrupt lands there.
    """

    url: str  # works on this machine
    public_url: str  # also on others, where the server listens beyond loopback
    port: int  # any free one, if the one asked for is taken

    def __init__(self, host: str, port: int, access: Access, *, paced: bool) -> None:
        self._address, self._access, self._is_paced = (host, port), access, paced
        self._budget, self._closing = Budget(), asyncio.Event()
        self._headers: list[tuple[str, str]] = []  # of its own, for every answer
        self._started: queue.SimpleQueue[BaseException | None] = queue.SimpleQueue()
        self._loop: asyncio.AbstractEventLoop | None = None  # once it has started
        self._is_exiting = False
        self._thread = threading.Thread(target=self._run, name="trainmon-server", daemon=True)

    @abstractmethod
    def _create_app(self) -> ASGIApp: ...

    def __enter__(self: S) -> S:
        try:
            self._thread.start()
            if error := self._started.get():
                raise error
            return self
        except BaseException:
            error = None  # its traceback holds this frame: a cycle would keep the model alive
            self.__exit__()
            raise

    def __exit__(self, *exc_info: object) -> None:
        self._is_exiting, self._budget.applies = True, False
        if self._thread.is_alive():  # not in a forked child, which shares the loop's descriptors
            with contextlib.suppress(RuntimeError):  # the loop has died meanwhile
                if self._loop:
                    self._loop.call_soon_threadsafe(self._closing.set)
            self._thread.join(_JOIN_SECONDS)

    @property
    def is_serving(self) -> bool:
        return self._thread.is_alive()

    def _run(self) -> None:
        if self._is_exiting:  # Ctrl-C came before this thread ran, and nobody waits for it
            return
        if hasattr(signal, "SIGPIPE"):
            # Where a script has restored its default, a client that hangs up would kill training.
            signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGPIPE})
        try:
            with _libraries_muted(), _listen(*self._address) as listener:
                _run_paced(self._serve(listener), self._budget)
            raise RuntimeError("the app has ended")
        except BaseException as error:
            if not self._loop:
                is_address = isinstance(error, OSError | UnicodeError)
                self._started.put(error if is_address else OSError(f"it did not start: {error!r}"))
            elif not self._is_exiting:
                logger.warning("the server has died, and training goes on: %r", error)

    async def _serve(self, listener: limits.Listener) -> None:
        host, self.port, *_ = listener.getsockname()
        self.url, self.public_url = _url(host, self.port), _public_url(host, self.port)

        async def wait_for_exit() -> None:
            self._loop = loop = asyncio.get_running_loop()
            self._started.put(None)
            if not self._is_exiting:
                self._budget.applies = self._is_paced
                await self._closing.wait()
            self._budget.applies, server.should_exit = False, True
            # asyncio leaks a connection that it has accepted, but not yet set up, when it closes.
            loop.remove_reader(listener)
            for _ in range(2):
                await asyncio.sleep(0)
            for connection in listener.connections.values():
                if not connection.timer.cancelled():  # half a request must not delay the exit
                    connection.hang_up(socket.SHUT_RD)
                loop.call_later(_DRAIN_SECONDS, connection.hang_up)

        config = _Config(
            limits.Limiter(self._create_app(), listener, self._access, self._budget),
            http="h11",
            ws="none",
            lifespan="on",
            interface="asgi3",
            workers=1,  # or it reads WEB_CONCURRENCY
            proxy_headers=False,
            headers=[
                ("Cache-Control", "no-store"),  # even the page: the port's next run may be newer
                ("X-Content-Type-Options", "nosniff"),
                *self._headers,
            ],
            date_header=False,  # only a tick would bring it up to date
            backlog=limits.MAX_CONNECTIONS,
            timeout_keep_alive=limits.KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=_DRAIN_SECONDS + 1,
            h11_max_incomplete_event_size=limits.MAX_HEADER_BYTES,
            # While its first tick waits here, uvicorn does not take the GIL ten times a second.
            callback_notify=wait_for_exit,
        )
        server = uvicorn.Server(config)
        await server.serve([listener])


class Server(AppServer):
    """A run's own server, which shares the GIL with training and so is paced."""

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
        super().__init__(host, port, Access(token, token_hint), paced=True)
        # FastAPI's caches outlive the app, and would keep the user's model alive through `status`
        # and `requests`. So the app gets weak references, and the strong ones last until the exit.
        self._served: object = status, requests
        self._status, self._requests = weakref.proxy(status), weakref.proxy(requests)
        self._scrapers, self._past = Scrapers(), LivePast(self._status, self._closing)
        self._headers = [("Trainmon-Process", self._past.points.id)]  # so a page sees a new one

    def __exit__(self, *exc_info: object) -> None:
        super().__exit__()
        self._served = None

    def linger(self, max_seconds: float = MAX_LINGER_SECONDS) -> None:
        """Waits until each Prometheus that is due within `max_seconds` has seen the run's end."""
        deadline = time.monotonic() + min(max_seconds, MAX_LINGER_SECONDS)
        while self.is_serving and self._scrapers.expected(time.monotonic(), deadline):
            time.sleep(0.02)

    def _create_app(self) -> ASGIApp:
        return create_app(
            self._status, self._requests, self._access, self._scrapers, self._closing, self._past
        )


class _Config(uvicorn.Config):
    def configure_logging(self) -> None:
        """Logging is the user's. Even with `log_config=None`, uvicorn would rename level 5."""


def _run_paced(main: Awaitable[None], budget: Budget) -> None:
    """Like `asyncio.run`, but on a paced loop, whatever the process's loop policy is."""
    with contextlib.closing(asyncio.SelectorEventLoop(PacedSelector(budget))) as loop:
        loop.set_exception_handler(lambda _, context: logger.debug("server: %s", context))
        try:
            loop.run_until_complete(main)
        finally:
            # A loop that died can't cancel its tasks. Left open, they would unwind in whichever
            # thread collects garbage next, in the middle of the user's code.
            for task in asyncio.all_tasks(loop):
                with contextlib.suppress(Exception):
                    task.get_coro().close()
            loop.set_exception_handler(lambda *_: None)  # which each of them calls as it is freed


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


def _listen(host: str, port: int) -> limits.Listener:
    found = socket.getaddrinfo(host.strip("[] "), port, type=socket.SOCK_STREAM)
    family, *_, address = min(found, key=lambda info: info[0] != socket.AF_INET)
    both_families = address[0] == "::" and socket.has_dualstack_ipv6()
    try:
        bound = socket.create_server(address, family=family, dualstack_ipv6=both_families)
    except OSError as error:
        if port and error.errno == errno.EADDRINUSE:
            return _listen(host, 0)
        raise
    _listeners.add(listener := limits.Listener(bound.detach()))
    # Connections inherit this. Without it, a body waits 40 ms behind its headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _url(host: str, port: int) -> str:
    host = _LOOPBACK_OF_WILDCARD.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def _public_url(host: str, port: int) -> str:
    if host in _LOOPBACK_OF_WILDCARD:
        with contextlib.suppress(OSError):  # a laptop's name often does not resolve
            socket.gethostbyname(socket.gethostname())
            return f"http://{socket.gethostname()}:{port}"
    return _url(host, port)


def _after_fork_in_child() -> None:
    for listener in _listeners:  # a loader's worker would keep the port and its clients open
        listener.__exit__()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork_in_child)
