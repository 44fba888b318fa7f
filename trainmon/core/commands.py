"""The table of commands. One row gives a command to HTTP, the mailbox and the command line."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import (
    BaseModel,
    Field,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)

from trainmon.core.intervals import parse_every

MAX_INTERVALS = 20
MAX_PROFILED_STEPS = 100
MAX_WAIT_SECONDS = 3600  # for the outcome, in one HTTP request

Intervals = Annotated[
    str | Annotated[list[str], Field(max_length=MAX_INTERVALS)] | None,
    Field(title="Interval", description="Like 15m, '500 steps', '1 epoch' or off."),
]


class Parameters(BaseModel, extra="forbid"):
    @classmethod
    def read(cls, given: Mapping[str, Any]) -> dict[str, Any]:
        """Plain data, with the defaults. Raises ValueError, which starts with the name at fault."""
        for name, value in given.items():
            if name not in cls.model_fields:
                known = ", ".join(cls.model_fields) or "none"
                raise ValueError(f"{name:.80}: no such parameter. This command takes {known}")
            if isinstance(value, str) and not value.strip():  # as from an unset shell variable
                raise ValueError(f"{name} is empty: give a value, or leave it out")
        try:
            return cls(**given).model_dump(mode="json", exclude_none=True)
        except ValidationError as error:
            raise ValueError(first_problem(error.errors())) from None


class Stop(Parameters):
    save: bool = Field(default=True, description="Save a checkpoint first.")


class ProfileOrder(Parameters):
    steps: int = Field(default=5, ge=1, le=MAX_PROFILED_STEPS, description="How many steps.")
    rank: int = Field(default=0, ge=0, lt=2**31, description="The rank to profile.")


class ScheduleChange(Parameters):
    """New intervals. null or "off" turns one off, and one that is left out stays as it is."""

    save_every: Intervals = None
    eval_every: Intervals = None
    log_every: Intervals = None

    @field_validator("*", mode="before")
    @classmethod
    def _respell(cls, value: object, info: ValidationInfo) -> str:
        if isinstance(value, list) and len(value) > MAX_INTERVALS:
            raise ValueError(f"give at most {MAX_INTERVALS} intervals")
        return str(parse_every(value, allow_auto=info.field_name == "save_every"))

    @model_validator(mode="after")
    def _changes_something(self) -> "ScheduleChange":
        if not self.model_fields_set:
            raise ValueError("give at least one of save_every, eval_every and log_every")
        return self


@dataclass(frozen=True)
class Command:
    summary: str
    handler: Callable[[Mapping[str, Any]], frozenset[str]]  # from parameters to intents
    parameters: type[Parameters] = Parameters
    done: str = ""  # the outcome in a word. Without one, the command line repeats the parameters
    shows: str = ""  # the field of `Status` that the command line prints if given no parameter
    method: str = "POST"
    operation_id: str = ""  # in the OpenAPI schema; by default request_NAME


COMMANDS = {
    "checkpoint": Command(
        "Save a checkpoint at the next step.", lambda _: frozenset({"save:request"}), done="saved"
    ),
    "evaluate": Command(
        "Evaluate at the next step.",
        lambda _: frozenset({"evaluate:request"}),
        done="evaluated",
        operation_id="request_evaluation",
    ),
    "stop": Command(
        "Save and end the run at the next step.",
        lambda stop: frozenset({"stop:requested" if stop["save"] else "stop:unsaved"}),
        Stop,
        done="stopped",
    ),
    "schedule": Command(
        "Change how often a run saves, evaluates and logs.",
        lambda _: frozenset({"schedule"}),
        ScheduleChange,
        shows="schedule",
        method="PATCH",
        operation_id="change_schedule",
    ),
    "profile": Command(
        "Trace the next steps with torch.profiler.",
        lambda _: frozenset({"profile"}),
        ProfileOrder,
        done="profiled",
    ),
}


def first_problem(errors: Any) -> str:
    """The first of pydantic's errors, as one line."""
    names = [str(part) for part in errors[0]["loc"] if part != "query"]
    return ": ".join([*names[:1], errors[0]["msg"].removeprefix("Value error, ")])
