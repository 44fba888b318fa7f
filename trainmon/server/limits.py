"""What clients can make the server hold. uvicorn keeps any number of slow ones for ever."""

import asyncio
import math
import socket
import time
from contextlib import suppress
from typing import Any

from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from trainmon.server.access import Access
from trainmon.server.pacing import Budget
from trainmon.server.scrapers import is_scrape

MAX_BODY_BYTES = 64 * 1024
MAX_HEADER_BYTES = 64 * 1024  # a browser sends the cookies of every program on localhost
MAX_CONNECTIONS = 256  # each takes a file descriptor from training, which often has 1024
KEEP_ALIVE_SECONDS = 20
CLIENT_SECONDS = 30.0  # to send a whole request, or to take an answer
SCRAPE_GAP_SECONDS = 0.5  # scrapes closer together than this queue like any reader

_BUSY = b'{"detail":"too many connections"}'
_BUSY_ANSWER = (
    b"HTTP/1.1 503 Service Unavailable\r\nconnection: close\r\nretry-after: 1\r\n"
    b"content-type: application/json\r\ncontent-length: %d\r\n\r\n%b" % (len(_BUSY), _BUSY)
)


class Connection:
    """It is idle, and its timer runs, unless the app is working on its request."""

    def __init__(self, accepted: socket.socket) -> None:
        self.socket, self.has_asked = accepted, False
        self.start_timer()

    def start_timer(self) -> None:
        self.timer = asyncio.get_running_loop().call_later(CLIENT_SECONDS, self.hang_up)

    def hang_up(self, how: int = socket.SHUT_RDWR) -> None:
        """uvicorn then sees the connection end, and closes it."""
        with suppress(OSError):
            self.socket.shutdown(how)


class Listener(socket.socket):
    """A listening socket that keeps its connections within the limit."""

    def __init__(self, fileno: int) -> None:
        super().__init__(fileno=fileno)
        self.connections: dict[tuple[Any, Any], Connection] = {}  # by the addresses of both ends

    def accept(self) -> tuple[socket.socket, Any]:
        accepted, address = super().accept()
        self.connections = {k: c for k, c in self.connections.items() if c.socket.fileno() >= 0}
        self.connections[accepted.getsockname()[:2], address[:2]] = Connection(accepted)
        if len(self.connections) > MAX_CONNECTIONS:
            self._drop_longest_idle()  # the new one, if all others are busy
        return accepted, address

    def __exit__(self, *exc_info: object) -> None:
        for connection in self.connections.values():
            connection.socket.close()
        self.close()

    def _drop_longest_idle(self) -> None:
        idle = {k: c.timer.when() for k, c in self.connections.items() if not c.timer.cancelled()}
        oldest = self.connections.pop(min(idle, key=idle.__getitem__))
        if not oldest.has_asked:
            with suppress(OSError):
                oldest.socket.send(_BUSY_ANSWER)
        oldest.hang_up()


class Limiter:
    """Stands before the app. It refuses large bodies, and makes readers wait their turn."""

    def __init__(self, app: ASGIApp, listener: Listener, access: Access, budget: Budget) -> None:
        self._app, self._listener, self._access, self._budget = app, listener, access, budget
        self._scraped_at = -math.inf

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        scope["state"]["asked_at"] = time.perf_counter()
        headers = Headers(scope=scope)
        request = await _read_body(headers, receive)
        if request is None:
            detail = {"detail": f"a body has at most {MAX_BODY_BYTES} bytes"}
            return await JSONResponse(detail, 413, {"Connection": "close"})(scope, receive, send)
        connection = self._listener.connections.get((scope["server"], scope["client"]))
        if not connection or request["type"] == "http.disconnect":
            return None
        connection.has_asked = True
        connection.timer.cancel()
        unread, task = [request], asyncio.current_task()
        # A caller who hangs up gives up its place in the queue, or its wait.
        disconnect = asyncio.ensure_future(receive())
        disconnect.add_done_callback(lambda _: task and task.cancel())

        async def replay() -> Message:
            return unread.pop() if unread else await disconnect

        async def answer(message: Message) -> None:
            if message["type"] == "http.response.start":
                connection.start_timer()
            await send(message)

        if not self._passes_the_queue(scope["method"], headers):
            await self._budget.turn()
        return await self._app(scope, replay, answer)

    def _passes_the_queue(self, method: str, headers: Headers) -> bool:
        if method in ("POST", "PATCH"):
            return self._access.allows(headers)
        if is_scrape(headers) and time.monotonic() - self._scraped_at > SCRAPE_GAP_SECONDS:
            self._scraped_at = time.monotonic()
            return True
        return False


async def _read_body(headers: Headers, receive: Receive) -> Message | None:
    """The whole body as one message. None for one that is too large, as soon as that is known."""
    if int(headers.get("content-length", 0)) > MAX_BODY_BYTES:
        return None
    body = bytearray()
    while len(body) <= MAX_BODY_BYTES:
        message = await receive()
        body += message.get("body", b"")
        if not message.get("more_body") and len(body) <= MAX_BODY_BYTES:
            return {**message, "body": bytes(body)}
    return None
