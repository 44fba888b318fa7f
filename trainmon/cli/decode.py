"""From JSON back to the records that a run sent. Fields of a newer version are passed over."""

from dataclasses import fields
from typing import Any, TypeVar

from trainmon.core.requests import Request
from trainmon.core.status import Checkpoint, Counters, Event, Ranks, RankStatus, Status

T = TypeVar("T", Checkpoint, Counters, Event, Ranks, RankStatus, Request, Status)


def decode_status(data: Any) -> Status | None:
    try:
        checkpoint, ranks = data["last_checkpoint"], data["ranks"]
        return _build(
            Status,
            data,
            scalars={name: float(value) for name, value in data["scalars"].items()},
            last_checkpoint=checkpoint and _build(Checkpoint, checkpoint),
            ranks=ranks and _decode_ranks(ranks),
            counters=_build(Counters, data["counters"]),
            events=tuple(_build(Event, event) for event in data["events"]),
        )
    except (AttributeError, KeyError, TypeError, ValueError):
        return None


def decode_request(data: Any) -> Request | None:
    try:
        return _build(Request, data)
    except TypeError:
        return None


def _decode_ranks(data: Any) -> Ranks:
    each = tuple(_build(RankStatus, rank) for rank in data["each"])
    return _build(Ranks, data, slowest=_build(RankStatus, data["slowest"]), each=each)


def _build(record: type[T], data: Any, **decoded: object) -> T:
    known = {field.name: data[field.name] for field in fields(record) if field.name in data}
    return record(**{**known, **decoded})
