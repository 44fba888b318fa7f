"""What `state_dict()` holds, and how a stored one is checked.

Every key is always present, because torch.distributed.checkpoint loads only the keys that a fresh
recorder's state has.
"""

from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError

FORMAT_VERSION = 1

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


class History(Stored):
    """The run's life up to one moment. The run directory keeps a later one than the checkpoint."""

    step: Count
    timestamp_seconds: Amount
    restarts: Count
    redone_steps: Count
    downtime_seconds: Amount
    elapsed_seconds: Amount  # downtime included
    productive_seconds: Amount

    def restarted(self, last_seen: "History | None", started_timestamp: float) -> "History":
        """The past of a process that resumes from this checkpoint."""
        if last_seen is None or last_seen.elapsed_seconds < self.elapsed_seconds:
            last_seen = self
        downtime = max(0.0, started_timestamp - last_seen.timestamp_seconds)
        return History.model_construct(
            step=self.step,
            timestamp_seconds=started_timestamp,
            restarts=last_seen.restarts + 1,
            redone_steps=last_seen.redone_steps + max(0, last_seen.step - self.step),
            downtime_seconds=last_seen.downtime_seconds + downtime,
            elapsed_seconds=last_seen.elapsed_seconds + downtime,
            productive_seconds=self.productive_seconds,  # what came after it is done again
        )


NO_HISTORY = History(**dict.fromkeys(History.model_fields, 0))


class State(Stored):
    format_version: int
    run_id: Annotated[str, Field(pattern=r"^[0-9a-f]{32}$")]
    place: Place
    samples: Count | None
    tokens: Count | None
    save_seconds: Amount | None  # from the start of a save until it is complete
    save_blocked_seconds: Amount | None  # the part of that in which training waits
    history: History
    forecast: dict[str, Any]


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
        return State.model_validate(dict(data))
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"]))
        raise ValueError(f"the trainmon state is damaged at {where}: {first['msg']}") from None
