"""The routes. All are `async def`: a worker thread would only be one more rival for the GIL."""

import asyncio
import dataclasses
import json
import logging
import time
from collections.abc import Callable
from typing import Annotated, Any

from fastapi import APIRouter, Depends, FastAPI, HTTPException, Query, Response
from fastapi import Request as HttpRequest
from fastapi.exceptions import RequestValidationError
from fastapi.security import HTTPBearer
from prometheus_client.exposition import choose_encoder
from pydantic import ValidationError
from starlette.exceptions import HTTPException as AnyHTTPException

from trainmon.core.requests import (
    Action,
    Request,
    Requests,
    RunEndedError,
    TooManyRequestsError,
)
from trainmon.core.status import Status
from trainmon.runtime.stacks import format_stacks
from trainmon.server.access import Access
from trainmon.server.exposition import Exposition
from trainmon.server.models import Health, Problem, RunStatus, ScheduleChange
from trainmon.server.pacing import SharedRender
from trainmon.server.page import page_router
from trainmon.server.scrapers import Scrapers, is_scrape
from trainmon.version import __version__

logger = logging.getLogger("trainmon")

MAX_WAIT_SECONDS = 3600

Wait = Annotated[
    float,
    Query(ge=0, le=MAX_WAIT_SECONDS, description="Seconds to wait for the outcome."),
]

_FRESH = {"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff"}
_TEXT: dict[str, Any] = {"schema": {"type": "string"}}
_PROBLEMS = {
    401: "The token is missing or wrong",
    403: "The token is off, and another web site sent this",
    404: "No such request is remembered",
    409: "The run has ended",
    413: "The body is too large",
    422: "A parameter or the body is invalid",
    429: "Too many requests are open",
}


def create_app(
    status: Callable[[], Status],
    requests: Requests,
    access: Access,
    scrapers: Scrapers,
    closing: asyncio.Event,
) -> FastAPI:
    app = FastAPI(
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
    app.include_router(_readers(status, requests, scrapers))
    app.include_router(_commands(requests, access, closing))
    app.include_router(page_router(status), responses=_problems(422))
    return app


def _readers(status: Callable[[], Status], requests: Requests, scrapers: Scrapers) -> APIRouter:
    router = APIRouter()
    exposition = Exposition()
    scrape = SharedRender[tuple[bytes, bool]]()
    status_json = SharedRender[str]()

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
            return encode(exposition.of(now)), now.phase == "ended"

        body, ended = scrape.get(http.state.asked_at, render, content_type)
        if is_scrape(http.headers):
            scraper = (http.client and http.client.host, http.headers.get("user-agent"))
            scrapers.note(scraper, time.monotonic(), saw_end=ended)
        return Response(body, headers=_FRESH, media_type=content_type)

    @router.get("/status", response_model=RunStatus)
    async def get_status(http: HttpRequest) -> Response:
        """The run as of its last step."""
        body = status_json.get(http.state.asked_at, lambda: _dumps(status().to_json()))
        return Response(body, headers=_FRESH, media_type="application/json")

    @router.get("/healthz", response_model=Health)
    async def get_health() -> Response:
        """Answers while the process lives, also when training has stalled."""
        return _json({"status": "ok"})

    @router.get("/requests/{id}", response_model=Request, responses=_problems(404, 422))
    async def get_request(id: str) -> Response:
        """What has become of a command."""
        if request := requests.get(id):
            return _json(dataclasses.asdict(request))
        raise HTTPException(404, "no such request is remembered")

    return router


def _commands(requests: Requests, access: Access, closing: asyncio.Event) -> APIRouter:
    async def authorize(http: HttpRequest) -> None:
        if not access.allows(http.headers):
            raise access.refusal(http.headers)

    in_schema = [] if access.token is None else [Depends(HTTPBearer(auto_error=False))]
    router = APIRouter(dependencies=[*in_schema, Depends(authorize)], responses=_problems(401, 403))
    command: dict[str, Any] = {
        "status_code": 202,
        "response_model": Request,
        "response_description": "Taken, and still open",
        "responses": {
            200: {"model": Request, "description": "Done within `wait`"},
            500: {"model": Request, "description": "Failed within `wait`"},
            **_problems(409, 413, 422, 429),
        },
    }

    async def submit(action: Action, wait: float, **details: Any) -> Response:
        try:
            request = requests.submit(action, **details)
        except RunEndedError as error:
            raise HTTPException(409, str(error)) from None
        except TooManyRequestsError as error:
            raise HTTPException(429, str(error)) from None
        began = time.monotonic()
        while request.is_open and (waited := time.monotonic() - began) < wait:
            if closing.is_set():
                wait = 0  # one last look: the answer to a stop comes just before the exit
            else:
                # Quick to see a quick outcome, and cheap while many wait for a long one.
                await asyncio.sleep(min(0.01 + waited / 10, 0.25, wait - waited))
            request = requests.get(request.id) or request
        code = {"done": 200, "failed": 500}.get(request.state, 202)
        return _json(dataclasses.asdict(request), code)

    @router.post("/checkpoint", **command)
    async def request_checkpoint(wait: Wait = 0) -> Response:
        """Saves after the current step."""
        return await submit("checkpoint", wait)

    @router.post("/evaluate", **command)
    async def request_evaluation(wait: Wait = 0) -> Response:
        """Evaluates after the current step."""
        return await submit("evaluate", wait)

    @router.post("/stop", **command)
    async def request_stop(wait: Wait = 0, save: bool = True) -> Response:
        """Ends the run after the current step. It saves first, unless `save` is false."""
        return await submit("stop", wait, save=save)

    body = {"application/json": {"schema": ScheduleChange.model_json_schema()}}

    @router.patch(
        "/schedule", openapi_extra={"requestBody": {"required": True, "content": body}}, **command
    )
    async def change_schedule(http: HttpRequest, wait: Wait = 0) -> Response:
        """Changes when the run saves, evaluates and logs."""
        # Read here, so that the token is checked first and `curl -d` needs no Content-Type.
        try:
            change = ScheduleChange.model_validate_json(await http.body())
        except ValidationError as error:
            raise RequestValidationError(error.errors()) from None
        return await submit("schedule", wait, changes=change.changes())

    @router.get(
        "/stacks", response_class=Response, responses={200: {"content": {"text/plain": _TEXT}}}
    )
    async def get_stacks() -> Response:
        """The Python stack of each thread."""
        text = format_stacks().encode(errors="backslashreplace")
        return Response(text, headers=_FRESH, media_type="text/plain")

    return router


def _add_error_handlers(app: FastAPI) -> None:
    """Every error is a `Problem`: one line that a command can show."""
    warned = False

    @app.exception_handler(AnyHTTPException)
    async def refused(http: HttpRequest, error: AnyHTTPException) -> Response:
        response = _json({"detail": error.detail}, error.status_code)
        response.headers.update(error.headers or {})
        return response

    @app.exception_handler(RequestValidationError)
    async def invalid(http: HttpRequest, error: RequestValidationError) -> Response:
        first = error.errors()[0]
        names = [part for part in first["loc"] if part != "query"]
        where = names[0] if names else "body"
        return _json({"detail": f"{where}: {first['msg'].removeprefix('Value error, ')}"}, 422)

    @app.exception_handler(Exception)
    async def broken(http: HttpRequest, error: Exception) -> Response:
        nonlocal warned
        if not warned:
            logger.warning("the server failed to answer, and training goes on: %r", error)
        warned = True
        response = _json({"detail": f"trainmon failed with {type(error).__name__}"}, 500)
        response.headers["Connection"] = "close"  # uvicorn hangs up after a fault
        return response


def _problems(*codes: int) -> dict[int | str, dict[str, Any]]:
    return {code: {"model": Problem, "description": _PROBLEMS[code]} for code in codes}


def _json(data: object, code: int = 200) -> Response:
    return Response(_dumps(data), code, _FRESH, "application/json")


def _dumps(data: object) -> str:
    """Strict, and in ASCII, which unlike UTF-8 can carry a lone surrogate."""
    return json.dumps(data, allow_nan=False) + "\n"
