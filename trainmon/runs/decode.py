"""From JSON back to the records that a run sent. What a newer version adds is passed over.

This uses pydantic's core alone: importing the rest would add half to `trainmon status`.
"""

from collections.abc import Mapping
from dataclasses import fields, is_dataclass, replace
from functools import cache
from typing import Any, Literal, TypeVar, get_args, get_origin

from pydantic_core import SchemaValidator, core_schema

from trainmon.core.status import Status

T = TypeVar("T")


def decode(record: type[T], data: object) -> T | None:
    """None if `data` is not such a record."""
    try:
        decoded: T = _validator(record).validate_python(data)  # type: ignore[arg-type]
    except (TypeError, ValueError):
        return None
    return decoded


def decode_status(data: Any) -> Status | None:
    """That of a release without findings gets those that its figures show."""
    status = decode(Status, data)
    if status is None or "findings" in data:
        return status
    from trainmon.core.findings import findings_from_figures  # the command starts sooner without

    try:
        return replace(status, findings=findings_from_figures(status))
    except (ArithmeticError, ValueError):  # a figure is not finite
        return status


@cache
def _validator(record: type) -> SchemaValidator:
    return SchemaValidator(_schema(record))


def _schema(hint: Any) -> Any:
    origin, arguments = get_origin(hint), get_args(hint)
    if isinstance(hint, type) and not origin and is_dataclass(hint):
        keys = {
            field.name: core_schema.typed_dict_field(_schema(field.type), required=False)
            for field in fields(hint)
        }
        known = core_schema.typed_dict_schema(keys, extra_behavior="ignore")
        return core_schema.no_info_after_validator_function(lambda data: hint(**data), known)
    if origin is Mapping:
        return core_schema.dict_schema(values_schema=_schema(arguments[1]))
    if origin is tuple:
        return core_schema.tuple_variable_schema(_schema(arguments[0]))
    if type(None) in arguments:
        return core_schema.nullable_schema(_schema(arguments[0]))
    if origin is Literal or (arguments and all(get_origin(a) is Literal for a in arguments)):
        return core_schema.str_schema()  # any, as a newer run may have more kinds of things
    return {"type": hint.__name__ if hint in (bool, float, int, str) else "any"}
