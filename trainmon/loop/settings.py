"""A recorder's settings, from its arguments and from TRAINMON_* variables."""

import difflib
import inspect
import logging
import os
import re
import signal
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, PlainValidator, ValidationError, model_validator
from pydantic_settings import BaseSettings, SettingsConfigDict

from trainmon.core.intervals import MAX_COUNT, Every, parse_duration, parse_every

logger = logging.getLogger("trainmon")

PREFIX = "TRAINMON_"
_OFF = ("false", "off", "no", "none", "0")
_ON = ("true", "on", "yes", "1")


def _token(value: object) -> str | bool:
    text = str(value)
    if text.lower() in _OFF + _ON:
        return text.lower() in _ON
    if not re.fullmatch(r"[!-~]{1,1000}", text):
        raise ValueError("a token is up to 1000 ASCII characters with no spaces, or False")
    return text


def _signals(value: object) -> frozenset[signal.Signals]:
    if value is False or str(value).lower() in _OFF:
        return frozenset()
    names = re.findall(r"[^\s,;]+", value) if isinstance(value, str) else value
    return frozenset(map(_signal, names if isinstance(names, Iterable) else [names]))


def _signal(value: object) -> signal.Signals:
    text = str(int(value) if isinstance(value, int) else value).upper().removeprefix("SIG")
    for name, number in signal.Signals.__members__.items():
        if text in (name.removeprefix("SIG"), str(number.value)):
            if name in ("SIGKILL", "SIGSTOP", "SIGCHLD"):
                raise ValueError(f"{name} can't ask for a save")
            return number
    raise ValueError(f"{value!r} is no signal here: write it like 'SIGTERM, SIGUSR1'")


def _whole(value: object) -> object:
    """Lets "1e5" through, as 1e5 is."""
    return (
        float(value) if isinstance(value, str) and re.fullmatch(r"[\d.]+[eE]\d+", value) else value
    )


Seconds = Annotated[float, PlainValidator(parse_duration)]
Count = Annotated[int, BeforeValidator(_whole), Field(ge=1, le=MAX_COUNT)]
Flops = Annotated[float, Field(gt=0, allow_inf_nan=False)]
Cadence = Annotated[Every, PlainValidator(lambda value: parse_every(value))]
SaveCadence = Annotated[Every, PlainValidator(partial(parse_every, allow_auto=True))]


class Settings(BaseSettings):
    model_config = SettingsConfigDict(
        env_prefix=PREFIX, enable_decoding=False, validate_default=False, frozen=True
    )

    name: Annotated[str, Field(max_length=200, coerce_numbers_to_str=True)] | None = None
    total_steps: Count | None = None
    total_epochs: Count | None = None
    save_every: SaveCadence = Every()
    eval_every: Cadence = Every()
    log_every: Cadence = Every(seconds=60.0)
    window: Annotated[int, Field(ge=1, le=100_000)] = 100
    progress: bool | None = None

    serve: bool = True
    host: str = "127.0.0.1"
    port: Annotated[int, Field(ge=0, le=65535)] = 18666
    token: Annotated[str | bool, PlainValidator(_token), Field(repr=False)] = True

    time_limit: Seconds | None = None
    deadline_margin: Seconds | None = None
    signals: Annotated[frozenset[signal.Signals], PlainValidator(_signals)] = frozenset(
        getattr(signal, name) for name in ("SIGTERM", "SIGUSR1") if hasattr(signal, name)
    )
    grace_period: Seconds | None = None
    requeue: bool = False
    mtbf: Seconds = 86400.0
    stall_after: Seconds = 300.0
    abort_on_stall: bool = False

    distributed: bool = True
    distinct_data: bool = True
    per_rank_metrics: bool = False
    flops_per_token: Flops | None = None
    flops_per_sample: Flops | None = None
    peak_flops: Flops | None = None

    @model_validator(mode="before")
    @classmethod
    def _drop_blanks(cls, given: dict[str, Any]) -> dict[str, Any]:
        given = {key: v.strip() if isinstance(v, str) else v for key, v in given.items()}
        # Kubernetes sets TRAINMON_PORT=tcp://... in every pod that can see a Service "trainmon".
        if str(given.get("port")).startswith("tcp://"):
            del given["port"]
        return {key: v for key, v in given.items() if not (isinstance(v, str) and not v)}


def read_settings(**arguments: object) -> Settings:
    """An argument that is None is not given. Raises TypeError or ValueError, naming the cause."""
    for name in arguments.keys() - Settings.model_fields.keys():
        raise TypeError(f"trainmon has no setting {name!r}{_suggestion(name)}")
    given: dict[str, Any] = {name: value for name, value in arguments.items() if value is not None}
    try:
        return Settings(**given)
    except ValidationError as error:
        first = error.errors()[0]
        name = str(first["loc"][0])
        source = name if name in given else PREFIX + name.upper()
        problem = first.get("ctx", {}).get("error") or f"{first['msg']}, not {first['input']!r:.80}"
        raise ValueError(f"{source}: {problem}") from None


def check_callbacks(**callbacks: Callable[..., object] | None) -> None:
    """Now, rather than when the first save is due and hours of work depend on it."""
    for name, callback in callbacks.items():
        if inspect.iscoroutinefunction(callback):
            raise TypeError(f"{name} can't be `async`: nothing in a training loop would await it")
        try:
            if callback is not None:
                with suppress(ValueError):  # a built-in may have no signature
                    inspect.signature(callback).bind(0)
        except TypeError:
            argument = "status" if name == "log" else "step"
            raise TypeError(
                f"{name} must be a function that can be called as {name}({argument})"
            ) from None


def warn_of_misspelt_variables() -> None:
    for variable in os.environ:
        name = variable.upper().removeprefix(PREFIX).lower()
        is_unknown = name not in (*Settings.model_fields, "dir")
        if variable.upper().startswith(PREFIX) and is_unknown and not _is_from_kubernetes(name):
            logger.warning("%s is ignored%s", variable, _suggestion(name, spelling="variable"))


def _is_from_kubernetes(name: str) -> bool:
    return bool(re.search(r"(^|_)(service_(host|port)|port_\d+_)|._port$", name))


def _suggestion(name: str, spelling: Literal["argument", "variable"] = "argument") -> str:
    others = ["save", "evaluate", "log", "clock"] if spelling == "argument" else ["dir"]
    name = name.replace("checkpoint", "save").replace("ckpt", "save")
    for close in difflib.get_close_matches(name, [*Settings.model_fields, *others], n=1):
        return f": did you mean {close if spelling == 'argument' else PREFIX + close.upper()}?"
    return ""
