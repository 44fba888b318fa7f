"""The live page: its files, and the points of its charts."""

import asyncio
import base64
import hashlib
import json
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Annotated

from fastapi import APIRouter, FastAPI, HTTPException, Query, Response

from trainmon.core.status import Status
from trainmon.runtime.once import Once
from trainmon.server.chart_points import ChartPoints, Excerpt

READING_SECONDS = 1.0  # the server, as it stops, waits longer than this for open requests
ENDING_WAIT_SECONDS = 45.0  # under the minute after which proxies tend to hang up
MAX_ENDING_WAITS = 4  # a browser's tabs share six connections to a server

_STATIC = Path(__file__).with_name("static")
_MEDIA_TYPES = {".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}


def page_router(status: Callable[[], Status]) -> APIRouter:
    """The page's routes. While the app that includes them runs, they record `status()`."""
    points, ended = ChartPoints(), asyncio.Event()
    ending_waits = asyncio.Semaphore(MAX_ENDING_WAITS)
    # Read now: a package upgraded, or a file system lost, in mid-run can't break the page.
    html = (_STATIC / "index.html").read_text("utf-8")
    files = {
        path.name: (path.read_bytes(), _MEDIA_TYPES[path.suffix])
        for path in _STATIC.iterdir()
        if path.suffix in _MEDIA_TYPES
    }
    policy = {"Content-Security-Policy": _allowed_sources(html), "Referrer-Policy": "no-referrer"}

    @asynccontextmanager
    async def recording(app: FastAPI) -> AsyncIterator[None]:
        task = asyncio.create_task(_record(status, points, ended))
        try:
            yield
        finally:
            task.cancel()

    router = APIRouter(lifespan=recording)

    @router.get("/", include_in_schema=False)
    async def get_page() -> Response:
        return Response(html, media_type="text/html", headers=policy)

    @router.get("/static/{name}", include_in_schema=False)
    async def get_file(name: str) -> Response:
        if name not in files:
            raise HTTPException(404)
        content, media_type = files[name]
        return Response(content, media_type=media_type, headers=policy)

    @router.get("/history", response_model=Excerpt)
    async def get_history(
        start: Annotated[int, Query(ge=0, description="How many points to leave out.")] = 0,
    ) -> Response:
        """The scalars, pace and phases since this process started, thinned as they grow."""
        return Response(points.excerpt_json(start), media_type="application/json")

    @router.get("/ending/{history_id}", include_in_schema=False)
    async def get_ending(history_id: str) -> Response:
        """Waits for the final figures. The server goes too soon after them for a poll to see."""
        if history_id != points.id:
            raise HTTPException(404, "those are another process's charts")
        if ending_waits.locked():
            raise HTTPException(429, "enough pages are waiting for the end")
        async with ending_waits:
            try:
                await asyncio.wait_for(ended.wait(), ENDING_WAIT_SECONDS)
            except asyncio.TimeoutError:
                return Response(status_code=204)
        body = f'{{"status":{json.dumps(status().to_json())},"history":{points.excerpt_json()}}}'
        return Response(body, media_type="application/json")

    return router


async def _record(status: Callable[[], Status], points: ChartPoints, ended: asyncio.Event) -> None:
    warn = Once()
    while not ended.is_set():
        try:
            points.add(now := status())
            if now.phase == "ended":
                ended.set()
        except Exception as error:
            warn(f"the page's charts have a gap, and training goes on: {error!r}")
        await asyncio.sleep(READING_SECONDS)


def _allowed_sources(html: str) -> str:
    """Allows our own files, and the page's one inline script by its hash."""
    script = html.partition("<script>")[2].partition("</script>")[0]
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    return (
        f"default-src 'none'; script-src 'self' 'sha256-{digest}'; style-src 'self'; "
        "img-src 'self'; connect-src 'self'; base-uri 'none'; form-action 'none'; "
        "frame-ancestors 'none'"
    )
