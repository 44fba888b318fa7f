"""The ui's server, and its routes for all runs at once."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Annotated

from fastapi import APIRouter, FastAPI, Query, Response
from fastapi import Request as HttpRequest
from prometheus_client.exposition import choose_encoder

from trainmon.runtime.directory.layout import RunDirectory
from trainmon.server.access import Access
from trainmon.server.app import bare_app
from trainmon.server.assets import STATIC, Assets
from trainmon.server.models import StrictJson
from trainmon.server.scrapers import is_scrape
from trainmon.server.thread import AppServer
from trainmon.ui.disk import Disk
from trainmon.ui.metrics import AllMetrics
from trainmon.ui.relay import Relay
from trainmon.ui.run_routes import run_router
from trainmon.ui.table import Table

MAX_COMPARED = 8  # the page has so many colours

_OWN_STATIC = Path(__file__).with_name("static")


class UiServer(AppServer):
    """It has a process to itself, so it is not paced."""

    def __init__(self, host: str, port: int, access: Access) -> None:
        super().__init__(host, port, access, paced=False)

    def _create_app(self) -> FastAPI:
        directory = RunDirectory()
        disk, relay = Disk(directory.path), Relay()

        @asynccontextmanager
        async def lifespan(app: FastAPI) -> AsyncIterator[None]:
            yield
            relay.close()
            await disk.close()

        app = bare_app()
        app.include_router(APIRouter(lifespan=lifespan))
        app.include_router(_pages())
        app.include_router(_readers(directory, disk))
        app.include_router(run_router(disk, relay, self._access, self._closing))
        return app


def _pages() -> APIRouter:
    router = APIRouter(include_in_schema=False)
    table = Assets(_OWN_STATIC / "table.html", STATIC, _OWN_STATIC)
    comparison = Assets(_OWN_STATIC / "compare.html")

    @router.get("/")
    async def get_table() -> Response:
        return table.page()

    @router.get("/compare")
    async def get_comparison() -> Response:
        return comparison.page()

    @router.get("/static/{name}")
    async def get_file(name: str) -> Response:
        return table.file(name)

    return router


def _readers(directory: RunDirectory, disk: Disk) -> APIRouter:
    router = APIRouter()
    table, metrics = Table(directory), AllMetrics(directory)

    @router.get("/runs")
    async def get_runs(
        search: Annotated[str, Query(max_length=500)] = "",
        page: Annotated[int, Query(ge=1)] = 1,
        run: Annotated[list[str], Query(max_length=MAX_COMPARED)] = [],  # noqa: B006 (FastAPI copies it)
    ) -> Response:
        """One page of the table of runs, live ones first."""
        return StrictJson(await disk.read("table", lambda: table.page(search, page, run)))

    @router.get("/metrics")
    async def get_metrics(http: HttpRequest) -> Response:
        """Of all live runs, and of those that have just ended."""
        encode, content_type = choose_encoder(http.headers.get("accept", ""))

        def render() -> bytes:
            return encode(metrics.scrape(by_prometheus=is_scrape(http.headers)))

        return Response(await disk.read("metrics", render), media_type=content_type)

    @router.get("/healthz")
    async def get_health() -> Response:
        """Answers also while the run directory hangs."""
        return StrictJson({"status": "ok"})

    return router
