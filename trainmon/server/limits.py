"""What one client, or many, can make the server hold: connections, bodies and time."""

import asyncio
import math
import time
from typing import Any

from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from uvicorn.protocols.http.h11_impl import H11Protocol

from trainmon.server.access import Access
from trainmon.server.pacing import Budget
from trainmon.server.scrapers import is_scrape

MAX_BODY_BYTES = 64 * 1024
MAX_HEADER_BYTES = 64 * 1024  # a browser sends the cookies of every program on localhost
MAX_CONNECTIONS = 256  # each takes a file descriptor from training, which often has 1024
KEEP_ALIVE_SECONDS = 20
CLIENT_SECONDS = 30.0  # to send a whole request, or to take an answer
_SCRAPE_GAP_SECONDS = 0.5  # scrapes closer together than this queue like any reader

_BUSY = b'{"detail":"too many connections"}'
_BUSY_ANSWER = (
    b"HTTP/1.1 503 Service Unavailable\r\nconnection: close\r\nretry-after: 1\r\n"
    b"content-type: application/json\r\ncontent-length: %d\r\n\r\n%b" % (len(_BUSY), _BUSY)
)


class Gate:
    """Stands before the app. It refuses large bodies, and makes readers wait their turn."""

    def __init__(self, app: ASGIApp, access: Access, budget: Budget) -> None:
        self._app, self._access, self._budget = app, access, budget
        self._scraped_at = -math.inf

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        scope["state"]["asked_at"] = time.perf_counter()
        headers = Headers(scope=scope)
        body = await _read_body(headers, receive)
        if body is None:
            detail = {"detail": f"a body has at most {MAX_BODY_BYTES} bytes"}
            return await JSONResponse(detail, 413, {"Connection": "close"})(scope, receive, send)
        if not self._passes_the_queue(scope["method"], headers):
            await self._budget.turn()
        unread: list[Message] = [{"type": "http.request", "body": body}]

        async def replay() -> Message:
            return unread.pop() if unread else await receive()

        return await self._app(scope, replay, send)

    def _passes_the_queue(self, method: str, headers: Headers) -> bool:
        if method in ("POST", "PATCH"):
            return self._access.allows(headers)
        if is_scrape(headers) and time.monotonic() - self._scraped_at > _SCRAPE_GAP_SECONDS:
            self._scraped_at = time.monotonic()
            return True
        return False


async def _read_body(headers: Headers, receive: Receive) -> bytes | None:
    """None for a body that is too large, as soon as that is known."""
    if int(headers.get("content-length", 0)) > MAX_BODY_BYTES:
        return None
    body = bytearray()
    while len(body) <= MAX_BODY_BYTES:
        message = await receive()
        body += message.get("body", b"")
        if not message.get("more_body") and len(body) <= MAX_BODY_BYTES:
            return bytes(body)
    return None


class Connection(H11Protocol):
    """uvicorn's, which by itself keeps any number of silent or slow clients for ever."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._app, self.app = self.app, self._answer
        self._answering: asyncio.Task[Any] | None = None
        self._timer = self.loop.call_later(CLIENT_SECONDS, self._expire)

    @property
    def waits_for_client(self) -> bool:
        cycle = self.cycle
        return not cycle or cycle.more_body or cycle.response_started or self.flow.write_paused

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        if len(self.connections) > MAX_CONNECTIONS:
            self._make_room()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._timer.cancel()
        self.app = self._app  # breaks a cycle: many trainers turn the garbage collector off
        if self._answering:
            self._answering.cancel()  # gives up its place in the queue, or its wait
            self._answering = None

    def on_response_complete(self) -> None:
        self._restart_timer()
        super().on_response_complete()

    def shutdown(self) -> None:
        if self.cycle and self.cycle.more_body:
            self.transport.abort()
        else:
            super().shutdown()

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self in self.connections:
            self._answering = asyncio.current_task()
            await self._app(scope, receive, send)

    def _make_room(self) -> None:
        """Drops the connection that has been idle longest: this one, if all others are busy."""
        idle = [c for c in self.connections if isinstance(c, Connection) and c.waits_for_client]
        oldest = min(idle, key=lambda connection: connection._timer.when())
        if not oldest.cycle:
            oldest.transport.write(_BUSY_ANSWER)
        oldest.transport.abort()
        self.connections.discard(oldest)

    def _restart_timer(self) -> None:
        self._timer.cancel()
        self._timer = self.loop.call_later(CLIENT_SECONDS, self._expire)

    def _expire(self) -> None:
        if self.waits_for_client:
            self.transport.abort()
        else:
            self._restart_timer()
