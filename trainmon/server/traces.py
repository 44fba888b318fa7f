"""The route that hands out a profile's trace. Whoever includes it puts it behind the token."""

from collections.abc import Awaitable, Callable

from fastapi import APIRouter, HTTPException, Response
from fastapi import Request as HttpRequest

from trainmon.runtime.directory.traces import KEPT
from trainmon.server.models import problems

_GZIP = "application/gzip"
_BYTES = {"schema": {"type": "string", "format": "binary"}}
_NOT_HERE = (
    f"no such trace is in this host's run directory. It keeps a run's last {KEPT}, and one of "
    "another rank lies on that rank's host"
)


def trace_router(read: Callable[[HttpRequest, str], Awaitable[bytes | None]]) -> APIRouter:
    router = APIRouter()

    @router.get(
        "/traces/{name}",
        response_class=Response,
        responses={200: {"content": {_GZIP: _BYTES}}, **problems(404, 422, 503)},
    )
    async def get_trace(http: HttpRequest, name: str) -> Response:
        """A profile's trace, by the file name in its request's `path`."""
        try:
            data = await read(http, name)
        except TimeoutError:
            raise HTTPException(503, "the run directory does not answer") from None
        if data is None:
            raise HTTPException(404, _NOT_HERE)
        saved_as = {"Content-Disposition": f'attachment; filename="{name}"'}
        return Response(data, headers=saved_as, media_type=_GZIP)

    return router
