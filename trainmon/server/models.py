"""The server's answers, and their shapes for the OpenAPI schema."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from fastapi.responses import JSONResponse
from pydantic import BaseModel, Field

from trainmon.core.status import Status

_PROBLEMS = {
    401: "The token is missing or wrong",
    403: "The token is off, and another web site sent this",
    404: "No such request or trace is kept",
    409: "The run has ended",
    413: "The body is too large",
    422: "A parameter or the body is invalid",
    429: "Too many requests are open",
    503: "The server is closing, or the disk hangs",
}


@dataclass(frozen=True, kw_only=True)
class RunStatus(Status):
    """A run at one moment. What is unknown is null."""

    scalars: Mapping[str, float | Literal["NaN", "Infinity", "-Infinity"]]  # type: ignore[assignment]


class Series(BaseModel):
    """Parallel lists, with an entry for each bucket that has a value."""

    step: list[int]
    last_step: list[int]
    count: list[int] = Field(description="Finite values. Where there is none, the rest is null.")
    mean: list[float | None]
    low: list[float | None]
    low_step: list[int | None]
    high: list[float | None]
    high_step: list[int | None]
    not_finite: list[tuple[int, int]] = Field(description="A bucket's first such step; how many.")


class Clock(BaseModel):
    step: list[int]
    timestamp_seconds: list[float]


class Curves(BaseModel):
    width: int = Field(description="Steps per bucket. Buckets begin at multiples of it.")
    first_step: int | None = Field(description="Of the whole run, like `last_step`.")
    last_step: int | None
    revision: str = Field(description="It changes when earlier buckets may have changed.")
    is_coarse: bool = Field(description="There is no history, so these are readings in memory.")
    names: list[str] = Field(description="Every series in the range, also those not asked for.")
    gaps: list[tuple[int, int]] = Field(description="Ranges of steps that the history lacks.")
    clock: Clock
    series: dict[str, Series]


class PastEvent(BaseModel, extra="allow"):
    kind: str
    step: int
    timestamp_seconds: float
    text: str
    finding: str | None = Field(None, description="The kind of the finding that opens or closes.")
    since_step: int | None = Field(None, description="When that finding began.")
    from_step: int | None = Field(None, description="A rollback goes from here back to `step`.")
    onset_step: int | None = Field(None, description="When the divergence that it undoes began.")


@dataclass(frozen=True)
class Origin:
    host: str
    git_commit: str | None = None
    command: tuple[str, ...] | None = None
    working_directory: str | None = None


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
