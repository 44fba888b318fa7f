"""The server's answers, and their shapes for the OpenAPI schema."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from fastapi.responses import JSONResponse
from pydantic import BaseModel

from trainmon.core.status import Status

_PROBLEMS = {
    401: "The token is missing or wrong",
    403: "The token is off, and another web site sent this",
    404: "No such request is remembered",
    409: "The run has ended",
    413: "The body is too large",
    422: "A parameter or the body is invalid",
    429: "Too many requests are open",
}


@dataclass(frozen=True, kw_only=True)
class RunStatus(Status):
    """A run at one moment. What is unknown is null."""

    scalars: Mapping[str, float | Literal["NaN", "Infinity", "-Infinity"]]  # type: ignore[assignment]


class Health(BaseModel):
    status: Literal["ok"]


class Problem(BaseModel):
    detail: str


def problems(*codes: int) -> dict[int | str, dict[str, Any]]:
    return {code: {"model": Problem, "description": _PROBLEMS[code]} for code in codes}


class StrictJson(JSONResponse):
    """In ASCII, which unlike UTF-8 can carry a lone surrogate."""

    def render(self, content: object) -> bytes:
        return json.dumps(content, allow_nan=False).encode() + b"\n"
