"""What travels over HTTP, for validation and the OpenAPI schema."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationInfo, field_validator, model_validator

from trainmon.core.intervals import Every, parse_every
from trainmon.core.status import Status

MAX_INTERVALS = 20

Intervals = Annotated[
    str | Annotated[list[str], Field(max_length=MAX_INTERVALS)] | None,
    Field(examples=["15m", ["500 steps", "1 epoch"], "off"]),
]


@dataclass(frozen=True, kw_only=True)
class RunStatus(Status):
    """A run at one moment. What is unknown is null."""

    scalars: Mapping[str, float | Literal["NaN", "Infinity", "-Infinity"]]  # type: ignore[assignment]


class Health(BaseModel):
    status: Literal["ok"]


class Problem(BaseModel):
    detail: str


class ScheduleChange(BaseModel):
    """New intervals. null or "off" turns one off, and one that is left out stays as it is."""

    model_config = ConfigDict(extra="forbid", json_schema_extra={"minProperties": 1})

    save_every: Intervals = None
    eval_every: Intervals = None
    log_every: Intervals = None

    @field_validator("*", mode="before")
    @classmethod
    def _is_readable(cls, value: object, info: ValidationInfo) -> object:
        if isinstance(value, list) and len(value) > MAX_INTERVALS:
            raise ValueError(f"give at most {MAX_INTERVALS} intervals")
        _parse(info.field_name, value)  # before the type check, for its advice on a bare number
        return value

    @model_validator(mode="after")
    def _changes_something(self) -> "ScheduleChange":
        if not self.model_fields_set:
            raise ValueError("give at least one of save_every, eval_every and log_every")
        return self

    def changes(self) -> dict[str, Every]:
        return {key: _parse(key, value) for key, value in self if key in self.model_fields_set}


def _parse(key: str | None, value: object) -> Every:
    return parse_every(value, allow_auto=key == "save_every")
