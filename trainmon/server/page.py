"""The routes of a run's page. A run serves them at `/`, and `trainmon ui` once for each run."""

import json
from collections import deque
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import replace
from typing import Annotated, Any

from fastapi import APIRouter, HTTPException, Query, Response
from fastapi import Request as HttpRequest

from trainmon.server.access import Access
from trainmon.server.assets import STATIC, Assets
from trainmon.server.models import Curves, Origin, PastEvent, StrictJson
from trainmon.server.sources import Selection, Source

DEFAULT_POINTS = 500
MAX_POINTS = 2000
MAX_NAME_CHARACTERS = 300
MAX_STEP = 2**53  # past this, JavaScript can't count
MAX_EVENTS = 10_000

# Puts a question to the source of the run that a request is about, off the event loop.
Consult = Callable[[HttpRequest, Callable[[Source], bytes]], Awaitable[bytes]]


def page_router(consult: Consult, access: Access) -> APIRouter:
    router = APIRouter()
    assets = Assets(STATIC / "index.html", STATIC)

    async def answer(http: HttpRequest, question: Callable[[Source], bytes]) -> Response:
        return Response(await consult(http, question), media_type="application/json")

    @router.get("/", include_in_schema=False)
    async def get_page() -> Response:
        return assets.page()

    @router.get("/static/{name}", include_in_schema=False)
    async def get_file(name: str) -> Response:
        return assets.file(name)

    @router.get("/curves", response_model=Curves)
    async def get_curves(
        http: HttpRequest,
        name: Annotated[
            str, Query(max_length=MAX_NAME_CHARACTERS, description="Only this series.")
        ] = "",
        first: Annotated[int, Query(ge=0, le=MAX_STEP, description="The first step.")] = 0,
        last: Annotated[int, Query(ge=0, le=MAX_STEP, description="The last step.")] = MAX_STEP,
        points: Annotated[
            int, Query(ge=2, le=MAX_POINTS, description="The most buckets in a series.")
        ] = DEFAULT_POINTS,
        width: Annotated[
            int, Query(ge=0, le=MAX_STEP, description="Steps per bucket. With 0, as few as fit.")
        ] = 0,
    ) -> Response:
        """Each series over the whole run, in buckets of steps that keep their extremes."""
        if width.bit_count() > 1:
            raise HTTPException(422, "width: must be a power of two")
        if last < first:
            raise HTTPException(422, "last: must not be less than first")
        if width:
            last = min(last, (first // width + points) * width - 1)
        end = last if last < MAX_STEP else None
        selection = Selection(points, [name] if name else None, first or None, end, width or None)
        return await answer(http, lambda source: curves_json(source, selection))

    @router.get("/events", response_model=list[PastEvent])
    async def get_events(
        http: HttpRequest,
        after: Annotated[
            float, Query(ge=0, allow_inf_nan=False, description="Only later ones: a Unix time.")
        ] = 0,
    ) -> Response:
        """The events of the whole run, oldest first."""
        return await answer(http, lambda source: events_json(source, after))

    @router.get("/origin", response_model=Origin)
    async def get_origin(http: HttpRequest) -> Response:
        """Where the run was started, and for a holder of the token, how."""
        is_trusted = access.allows(http.headers)

        def question(source: Source) -> bytes:
            origin = source.origin()
            if not is_trusted:  # a command line may hold a secret
                origin = replace(origin, command=None, working_directory=None)
            return bytes(StrictJson(vars(origin)).body)

        return await answer(http, question)

    return router


def curves_json(source: Source, selection: Selection) -> bytes:
    return _in_pieces(source.curves(selection)).encode()


def events_json(source: Source, after: float = 0) -> bytes:
    later = (event for event in source.events() if event["timestamp_seconds"] > after)
    return f"[{','.join(deque(map(json.dumps, later), MAX_EVENTS))}]".encode()


def _in_pieces(value: Any) -> str:
    """JSON, one list at a time. In a single call, the encoder would hold the GIL throughout."""
    if isinstance(value, Mapping):
        members = (f"{json.dumps(key)}:{_in_pieces(member)}" for key, member in value.items())
        return f"{{{','.join(members)}}}"
    return json.dumps(value, allow_nan=False, separators=(",", ":"))
