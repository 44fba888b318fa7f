"""The routes. All are `async def`: a worker thread would only be one more rival for the GIL."""

import asyncio
import dataclasses
import time
from collections.abc import Callable
from typing import Any

from fastapi import APIRouter, Depends, FastAPI, HTTPException, Response
from fastapi import Request as HttpRequest
from fastapi.exceptions import RequestValidationError
from fastapi.security import HTTPBearer
from prometheus_client.exposition import choose_encoder
from starlette.exceptions import HTTPException as AnyHTTPException
from starlette.types import ASGIApp, Receive, Scope, Send

from trainmon.core.commands import COMMANDS, first_problem
from trainmon.core.requests import Request, Requests
from trainmon.core.status import Status
from trainmon.runtime.directory.traces import read_trace
from trainmon.runtime.once import Once
from trainmon.runtime.stacks import format_stacks
from trainmon.server.access import Access
from trainmon.server.commands import add_route
from trainmon.server.exposition import StatusCollector
from trainmon.server.live import LivePast, live_router
from trainmon.server.models import Health, RunStatus, StrictJson, problems
from trainmon.server.pacing import SharedRender
from trainmon.server.page import page_router
from trainmon.server.reader import Reader
from trainmon.server.scrapers import Scrapers, is_scrape
from trainmon.server.traces import trace_router
from trainmon.version import __version__

_TEXT: dict[str, Any] = {"schema": {"type": "string"}}


def create_app(
    status: Callable[[], Status],
    requests: Requests,
    access: Access,
    scrapers: Scrapers,
    closing: asyncio.Event,
    past: LivePast,
) -> FastAPI:
    app = bare_app()
    app.include_router(_readers(status, requests, scrapers))
    app.include_router(_guarded(status, requests, access, closing, past.reader))
    app.include_router(page_router(past.consult, access), responses=problems(422, 503))
    app.include_router(live_router(past), responses=problems(422))
    return app


def bare_app() -> FastAPI:
    """With no routes yet. It answers HEAD, and gives each error as one line."""
    app = FastAPI(
        separate_input_output_schemas=False,  # or an old FastAPI renames `Request`
        title="trainmon",
        version=__version__,
        docs_url=None,  # both pages load their scripts from a CDN
        redoc_url=None,
        redirect_slashes=False,  # the redirect would lose a proxy's path prefix
        generate_unique_id_function=lambda route: route.name,
        # The process's OpenTelemetry providers are the user's.
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
    )
    _add_error_handlers(app)
    app.add_middleware(_head_as_get)
    return app


def _readers(status: Callable[[], Status], requests: Requests, scrapers: Scrapers) -> APIRouter:
    router = APIRouter()
    constants: dict[str, Any] = {}
    scrape = SharedRender[tuple[bytes, bool]]()
    status_json = SharedRender[Response]()

    @router.get(
        "/metrics",
        response_class=Response,
        responses={200: {"content": {"text/plain": _TEXT, "application/openmetrics-text": _TEXT}}},
    )
    async def get_metrics(http: HttpRequest) -> Response:
        """Prometheus text, or OpenMetrics where `Accept` asks for it."""
        encode, content_type = choose_encoder(http.headers.get("accept", ""))

        def render() -> tuple[bytes, bool]:
            now = status()
            return encode(StatusCollector(now, constants)), now.phase == "ended"

        body, ended = scrape.get(http.state.asked_at, render, content_type)
        if is_scrape(http.headers):
            scraper = (http.client and http.client.host, http.headers.get("user-agent"))
            scrapers.note(scraper, time.monotonic(), saw_end=ended)
        return Response(body, media_type=content_type)

    @router.get("/status", response_model=RunStatus)
    async def get_status(http: HttpRequest) -> Response:
        """The run as of its last step."""
        return status_json.get(http.state.asked_at, lambda: StrictJson(status().to_json()))

    @router.get("/healthz", response_model=Health)
    async def get_health() -> Response:
        """Answers while the process lives, also when training has stalled."""
        return StrictJson({"status": "ok"})

    @router.get("/requests/{id}", response_model=Request, responses=problems(404, 422))
    async def get_request(id: str) -> Response:
        """What has become of a command."""
        if request := requests.get(id):
            return StrictJson(dataclasses.asdict(request))
        raise HTTPException(404, "no such request is remembered")

    return router


def _guarded(
    status: Callable[[], Status],
    requests: Requests,
    access: Access,
    closing: asyncio.Event,
    reader: Reader,
) -> APIRouter:
    router = APIRouter(dependencies=[Depends(access.require)], responses=problems(401, 403))
    if access.token is not None:  # this one checks nothing: it puts the token in the schema
        router.dependencies.append(Depends(HTTPBearer(auto_error=False)))
    for name, command in COMMANDS.items():
        add_route(router, name, command, requests, closing)

    @router.get(
        "/stacks", response_class=Response, responses={200: {"content": {"text/plain": _TEXT}}}
    )
    async def get_stacks() -> Response:
        """The Python stack of each thread."""
        return Response(format_stacks().encode(errors="backslashreplace"), media_type="text/plain")

    async def read(http: HttpRequest, file_name: str) -> bytes | None:
        run_name = status().name
        return await reader.read(lambda: read_trace(run_name, file_name))

    router.include_router(trace_router(read))
    return router


def _head_as_get(app: ASGIApp) -> ASGIApp:
    """Probes and `curl -I` send HEAD. uvicorn's own scope still says so, so it sends no body."""

    async def answer(scope: Scope, receive: Receive, send: Send) -> None:
        is_head = scope.get("method") == "HEAD"
        await app({**scope, "method": "GET"} if is_head else scope, receive, send)

    return answer


def _add_error_handlers(app: FastAPI) -> None:
    """Every error is a `Problem`: one line that a command can show."""
    warn = Once()

    @app.exception_handler(AnyHTTPException)
    async def refused(http: HttpRequest, error: AnyHTTPException) -> Response:
        return StrictJson({"detail": error.detail}, error.status_code, error.headers)

    @app.exception_handler(RequestValidationError)
    async def invalid(http: HttpRequest, error: RequestValidationError) -> Response:
        return StrictJson({"detail": first_problem(error.errors())}, 422)

    @app.exception_handler(Exception)
    async def broken(http: HttpRequest, error: Exception) -> Response:
        warn(f"the server failed to answer, and training goes on: {error!r}")
        detail = f"trainmon failed with {type(error).__name__}"
        return StrictJson({"detail": detail}, 500, {"Connection": "close"})  # uvicorn hangs up
