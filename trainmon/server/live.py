"""What a run's own process supplies to its page: its past so far, and its last words."""

import asyncio
import copy
import json
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import asynccontextmanager
from typing import Annotated, Any, TypeVar

from fastapi import APIRouter, FastAPI, HTTPException, Query, Response
from fastapi import Request as HttpRequest

from trainmon.core.status import Status
from trainmon.runtime.history.attempts import RunHistory
from trainmon.runtime.once import Once
from trainmon.server.chart_points import ChartPoints, Excerpt
from trainmon.server.page import DEFAULT_POINTS, curves_json, events_json
from trainmon.server.reader import Reader
from trainmon.server.sources import MemorySource, Selection, Source, StoredSource

READING_SECONDS = 1.0
STALE_SECONDS = 15.0  # a history that is further behind the run is not being written
ENDING_WAIT_SECONDS = 45.0  # under the minute after which proxies tend to hang up
MAX_ENDING_WAITS = 4  # a browser's tabs share six connections to a server
LAST_READ_SECONDS = 1.5  # the server, as it stops, waits longer than this for open requests

T = TypeVar("T")


class LivePast:
    """The run's history where this process keeps one, and else the points in memory."""

    def __init__(self, status: Callable[[], Status], closing: asyncio.Event) -> None:
        self.points = ChartPoints()
        self._has_ended = asyncio.Event()
        self.status, self._closing = status, closing
        self.reader, self._warn = Reader(), Once()

    @asynccontextmanager
    async def recording(self, app: FastAPI) -> AsyncIterator[None]:
        task = asyncio.create_task(self._record())
        try:
            yield
        finally:
            task.cancel()
            self.reader.dismiss()  # also where the loop has died, and nothing can be awaited
        await self.reader.close()

    async def consult(self, http: HttpRequest, question: Callable[[Source], bytes]) -> bytes:
        """Gives up when the server closes, so that no reader holds up the exit."""
        if answer := await self._unless_closing(self._answer(question)):
            return answer
        raise HTTPException(503, "the run has ended")

    async def wait_for_end(self) -> None:
        await self._unless_closing(self._has_ended.wait())

    async def final_json(self) -> str:
        """All that an open page needs in the end. Without time for the history, only the status."""
        status = self.status()
        self.points.add(status)
        try:
            memory = self._memory(status)
            reading = self.reader.read_now(lambda: _whole_run(_stored(status) or memory))
            past = await asyncio.wait_for(reading, LAST_READ_SECONDS)
        except Exception:
            past = b"null"
        return (
            f'{{"status":{json.dumps(status.to_json())},"past":{past.decode()},'
            f'"history":{self.points.excerpt_json()}}}'
        )

    async def _unless_closing(self, work: Coroutine[Any, Any, T]) -> T | None:
        working, closed = asyncio.create_task(work), asyncio.create_task(self._closing.wait())
        try:
            await asyncio.wait([working, closed], return_when=asyncio.FIRST_COMPLETED)
            return working.result() if working.done() else None
        finally:
            working.cancel()
            closed.cancel()

    async def _answer(self, question: Callable[[Source], bytes]) -> bytes:
        memory = self._memory(status := self.status())
        try:
            return await self.reader.read(lambda: question(_stored(status) or memory))
        except Exception as error:
            self._warn(f"the page can't read the history, and training goes on: {error!r}", "read")
            return question(memory)

    def _memory(self, status: Status) -> Source:
        return MemorySource(status.to_json(), copy.copy(self.points))

    async def _record(self) -> None:
        has_ended = False
        while not has_ended:
            try:
                self.points.add(now := self.status())
                has_ended = now.phase == "ended"
            except Exception as error:
                self._warn(f"the page's charts have a gap, and training goes on: {error!r}")
            await asyncio.sleep(READING_SECONDS)
        self._has_ended.set()  # a reading later, by when the history has the end too


def live_router(past: LivePast) -> APIRouter:
    router = APIRouter(lifespan=past.recording)
    ending_waits = asyncio.Semaphore(MAX_ENDING_WAITS)
    final: list[asyncio.Task[str]] = []  # made once, for all who wait

    @router.get("/history", response_model=Excerpt)
    async def get_history(
        start: Annotated[int, Query(ge=0, description="How many points to leave out.")] = 0,
    ) -> Response:
        """The scalars, pace and phases since this process started, thinned as they grow."""
        return Response(past.points.excerpt_json(start), media_type="application/json")

    @router.get("/ending/{process}", include_in_schema=False)
    async def get_ending(process: str) -> Response:
        """Waits for the final figures. The server goes too soon after them for a poll to see."""
        if process != past.points.id:
            raise HTTPException(404, "those are another process's charts")
        if ending_waits.locked():
            raise HTTPException(429, "enough pages are waiting for the end")
        async with ending_waits:
            try:
                await asyncio.wait_for(past.wait_for_end(), ENDING_WAIT_SECONDS)
            except asyncio.TimeoutError:
                return Response(status_code=204)
        if past.status().phase != "ended":
            raise HTTPException(503, "the server is closing")
        if not final:
            final.append(asyncio.create_task(past.final_json()))
        return Response(await asyncio.shield(final[0]), media_type="application/json")

    return router


def _stored(status: Status) -> Source | None:
    """None unless the history is up to date. One that earlier processes left would stand still."""
    history = RunHistory.of(status.run_id, status.name)
    if history is None:
        return None
    written = (history.latest.status() or {}).get("timestamp_seconds", 0.0)
    if status.timestamp_seconds - written > min(STALE_SECONDS, status.elapsed_seconds):
        return None
    return StoredSource(history)


def _whole_run(source: Source) -> bytes:
    curves = curves_json(source, Selection(DEFAULT_POINTS))
    return b'{"curves":%b,"events":%b}' % (curves, events_json(source))
