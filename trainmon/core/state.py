"""What `state_dict()` holds, and how a stored one is checked.

The keys can never change: torch.distributed.checkpoint loads only those that a fresh recorder's
state has, and fails on one that a checkpoint lacks. So all that came after version 1 travels as
JSON text in `history.step`, whose number only repeated `place.step`.
"""

from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, Json, ValidationError

FORMAT_VERSION = 2

Count = Annotated[int, Field(ge=0, le=10**18)]
Amount = Annotated[float, Field(ge=0, le=1e18)]


class Stored(BaseModel):
    model_config = ConfigDict(frozen=True, strict=True, allow_inf_nan=False)


class Place(Stored):
    """Where the loop stands in its data, and what it has learned about that data."""

    step: Count
    epoch: Count
    batches: Count  # consumed in this epoch, up to the last step
    anchor_step: Count  # where counting began in this epoch: its start, or a change of ranks
    anchor_batches: Count
    declared_batches: Count | None
    observed_batches: Count | None
    measured_epochs: Count
    measured_steps: Count
    world_size: Annotated[int, Field(ge=1, le=10**9)]


class Lifetime(Stored):
    """The run's life up to one moment. The run directory keeps a later one than the checkpoint."""

    step: Count
    timestamp_seconds: Amount
    restarts: Count
    redone_steps: Count
    downtime_seconds: Amount
    elapsed_seconds: Amount  # downtime included
    productive_seconds: Amount

    def restarted(self, last_seen: "Lifetime | None", started_timestamp: float) -> "Lifetime":
        """The past of a process that resumes from this checkpoint."""
        if last_seen is None or last_seen.elapsed_seconds < self.elapsed_seconds:
            last_seen = self
        downtime = max(0.0, started_timestamp - last_seen.timestamp_seconds)
        return Lifetime.model_construct(
            step=self.step,
            timestamp_seconds=started_timestamp,
            restarts=last_seen.restarts + 1,
            redone_steps=last_seen.redone_steps + max(0, last_seen.step - self.step),
            downtime_seconds=last_seen.downtime_seconds + downtime,
            elapsed_seconds=last_seen.elapsed_seconds + downtime,
            productive_seconds=self.productive_seconds,  # what came after it is done again
        )


NO_PAST = Lifetime(**dict.fromkeys(Lifetime.model_fields, 0))


class Owed(Stored):
    evaluations: list[str] = []  # the intents of those that fell due and did not run
    is_evaluated: bool = False  # so an epoch's end at this step does not evaluate again


class Extras(Stored):
    """A new field needs only a default."""

    pass_is_over: bool = False  # the epoch's batches are all trained on, but its body is not done
    batch_size: Annotated[int, Field(ge=1, le=10**18)] | None = None
    owed: Owed = Owed()
    extensions: dict[str, Any] = {}
    step_scalars: list[str] = []  # the names that `step()` has given
    process_id: str | None = None  # of the attempt that wrote it, whose history a resume continues


class State(Stored):
    format_version: int
    run_id: Annotated[str, Field(pattern=r"^[0-9a-f]{32}$")]
    place: Place
    samples: Count | None
    tokens: Count | None
    save_seconds: Amount | None  # from the start of a save until it is complete
    save_blocked_seconds: Amount | None  # the part of that in which training waits
    history: Lifetime
    forecast: dict[str, Any]
    extras: Extras = Field(default=Extras(), exclude=True)

    def dump(self) -> dict[str, Any]:
        data = self.model_dump()
        data["history"]["step"] = self.extras.model_dump_json()
        return data


def read_state(data: object) -> State:
    """Raises ValueError for a state that is damaged or from a later release."""
    version = data.get("format_version") if isinstance(data, Mapping) else None
    if not isinstance(data, Mapping) or type(version) is not int or version < 1:
        raise ValueError(
            "this is not a trainmon state, or it is damaged: it has no valid 'format_version'. "
            "Pass what state_dict() returned"
        )
    if version > FORMAT_VERSION:
        raise ValueError(
            f"this state has format version {version}, from a newer trainmon; "
            f"this one reads up to version {FORMAT_VERSION}. Upgrade trainmon"
        )
    try:
        return _from_version_1(data) if version == 1 else _from_version_2(data)
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"]))
        raise ValueError(f"the trainmon state is damaged at {where}: {first['msg']}") from None


def _from_version_1(data: Mapping[str, Any]) -> State:
    state = State.model_validate(dict(data))
    place = state.place
    match state.forecast:
        case {"evaluate": {"steps": [*_, last]}}:
            is_evaluated = last == place.step
        case _:
            is_evaluated = False
    pass_is_over = place.batches == place.observed_batches == place.declared_batches
    extras = Extras(pass_is_over=pass_is_over, owed=Owed(is_evaluated=is_evaluated))
    return state.model_copy(update={"extras": extras})


class _Version2Lifetime(Lifetime):
    step: Json[Extras]  # type: ignore[assignment]


class _Version2(State):
    history: _Version2Lifetime


def _from_version_2(data: Mapping[str, Any]) -> State:
    state = _Version2.model_validate(dict(data))
    history = Lifetime(**{**dict(state.history), "step": state.place.step})
    return State(**{**dict(state), "history": history, "extras": state.history.step})
