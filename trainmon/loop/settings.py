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
from typing import Annotated, Literal

from pydantic import BaseModel, BeforeValidator, Field, PlainValidator, ValidationError

from trainmon.core.intervals import MAX_COUNT, OFF, Every, parse_count, parse_duration, parse_every
from trainmon.notifying.setting import read_notify
from trainmon.pushing.setting import read_push
from trainmon.runtime.directory.layout import custom_directory
from trainmon.runtime.inputs import OFF_WORDS, ON_WORDS, is_url, read_token, variable
from trainmon.runtime.terminal.text import redacted

logger = logging.getLogger("trainmon")

PREFIX = "TRAINMON_"
_DEFAULT_SIGNALS = frozenset(s for s in signal.Signals if s.name in ("SIGTERM", "SIGUSR1"))

# What other frameworks call our settings. The first pattern that matches wins.
_HOW_OFTEN = ".*(step|epoch|interval|freq|every|period|strategy)"
_OTHER_NAMES = {
    f"(^|_)(eval|val){_HOW_OFTEN}": "eval_every",
    f"(save|checkpoint|ckpt){_HOW_OFTEN}|^every_n_|train_time_interval": "save_every",
    f"(log|print){_HOW_OFTEN}": "log_every",
    "^((max|num|n|total)_)?(train(ing)?_)?(steps|iters|iterations|updates)$": "total_steps",
    "^((max|num|n)_)?(train(ing)?_)?epochs$": "total_epochs",
    "(^|_)(stall|hang|watchdog)_(time|sec|min)": "stall_after",
    "max_(run)?time|wall_?time|^timeout": "time_limit",
    "(run|exp|experiment|job)_name": "name",
    "progress|tqdm": "progress",
    "^monitor$|guard": "watch",
    "on_nan|diverge|rollback": "on_divergence",
    "slack|webhook|apprise|notif": "notify",
    "remote_write|pushgateway": "push",
}


def _signals(value: object) -> frozenset[signal.Signals]:
    text = "" if isinstance(value, signal.Signals) else str(value).lower()
    if text == "1":
        logger.warning("signals=1 is read as on, for the default signals. For SIGHUP, write SIGHUP")
    if text in OFF_WORDS + ON_WORDS:
        return _DEFAULT_SIGNALS if text in ON_WORDS else frozenset()
    names = re.findall(r"""[^\s,;'"[\]]+""", value) if isinstance(value, str) else value
    return frozenset(map(_signal, names if isinstance(names, Iterable) else [names]))


def _signal(value: object) -> signal.Signals:
    text = str(getattr(value, "name", value)).upper().removeprefix("SIG")
    for name, number in signal.Signals.__members__.items():
        if text in (name.removeprefix("SIG"), str(number.value)):
            if name in ("SIGKILL", "SIGSTOP", "SIGCHLD"):
                raise ValueError(f"{name} can't ask for a save")
            return number
    raise ValueError(f"{value!r} is no signal here: write it like 'SIGTERM, SIGUSR1'")


def _number(value: object) -> object:
    if str(value) in ("True", "False"):  # NumPy's too. They would pass for 1 and 0
        raise ValueError(f"a number is needed, not {value}")
    return parse_count(value) if isinstance(value, str) else value


def _port(value: object) -> object:
    return 0 if value is False else value  # any free one


def _every(value: object, *, allow_auto: bool = False) -> Every:
    if str(value).lower() == "steps":  # the Trainer's word, whose number is given apart
        logger.warning("the interval 'steps' is read as every step. For fewer, write '500 steps'")
    return parse_every(value, allow_auto=allow_auto)


def _policy(value: object) -> object:
    word = re.sub(r"[\s_-]", "", str(value)).lower()
    return "off" if word in OFF_WORDS else "warn" if word in ON_WORDS else word


def _time_limit(value: object) -> float | None:
    return None if str(value).lower() in OFF else parse_duration(value)


Seconds = Annotated[float, PlainValidator(parse_duration)]
Whole = Annotated[int, BeforeValidator(_number)]
Count = Annotated[Whole, Field(ge=1, le=MAX_COUNT)]
Flops = Annotated[float, Field(gt=0, allow_inf_nan=False), BeforeValidator(_number)]
Cadence = Annotated[Every, PlainValidator(_every)]
Policy = Annotated[Literal["warn", "stop", "rollback", "off"], BeforeValidator(_policy)]
SaveCadence = Annotated[Every, PlainValidator(partial(_every, allow_auto=True))]


class Settings(BaseModel, frozen=True):
    name: Annotated[str, Field(max_length=200, coerce_numbers_to_str=True)] | None = None
    total_steps: Count | None = None
    total_epochs: Count | None = None
    save_every: SaveCadence = Every()
    eval_every: Cadence = Every()
    log_every: Cadence = Every(seconds=60.0)
    window: Annotated[Whole, Field(ge=1, le=100_000)] = 100
    progress: bool | None = None
    history: bool = True

    serve: bool = True
    host: str = "127.0.0.1"
    port: Annotated[Whole, Field(ge=0, le=65535), BeforeValidator(_port)] = 18666
    token: Annotated[str | bool, PlainValidator(read_token), Field(repr=False)] = True

    time_limit: Annotated[float | None, PlainValidator(_time_limit)] = None
    deadline_margin: Seconds | None = None
    signals: Annotated[frozenset[signal.Signals], PlainValidator(_signals)] = _DEFAULT_SIGNALS
    grace_period: Seconds | None = None
    requeue: bool = False
    mtbf: Seconds = 86400.0
    stall_after: Seconds = 300.0
    abort_on_stall: bool = False

    watch: Annotated[str, Field(max_length=200)] | None = None
    on_divergence: Policy = "warn"
    notify: Annotated[tuple[str, ...], PlainValidator(read_notify), Field(repr=False)] = ()
    push: Annotated[str | None, PlainValidator(read_push), Field(repr=False)] = None

    distributed: bool = True
    distinct_data: bool = True
    per_rank_metrics: bool = False
    flops_per_token: Flops | None = None
    flops_per_sample: Flops | None = None
    peak_flops: Flops | None = None

    @property
    def secret_urls(self) -> tuple[str, ...]:
        return (*self.notify, self.push) if self.push else self.notify

    def without_secrets(self, text: str) -> str:
        """For the text of the script's exceptions, which may quote its configuration."""
        return redacted(text, self.secret_urls)


def read_settings(**arguments: object) -> Settings:
    """An argument that is None is not given. Raises TypeError or ValueError, naming the cause."""
    for name in arguments.keys() - Settings.model_fields.keys():
        advice = _advice(name, str, "state", "checkpoints", "save", "evaluate", "log", "clock")
        raise TypeError(f"trainmon has no setting {name!r}{advice}")
    variables = {name: variable(spelt) for spelt, name in _variables().items()}
    given = {name: v.strip() if isinstance(v, str) else v for name, v in arguments.items()}
    given = {name: value for name, value in given.items() if value is not None}
    try:
        return Settings.model_validate(dict(filter(_is_set, (variables | given).items())))
    except ValidationError as error:
        first = error.errors()[0]
        name = str(first["loc"][0])
        problem = first.get("ctx", {}).get("error") or f"{first['msg']}, not {first['input']!r:.80}"
        raise ValueError(f"{name if name in given else _as_variable(name)}: {problem}") from None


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


def warn_of_mistaken_variables() -> None:
    if is_url(variable("TRAINMON_DIR") or ""):
        logger.warning("TRAINMON_DIR can't be a URL, so it is read as %s", custom_directory())
    for spelt, name in _variables().items():
        is_from_kubernetes = re.search(r"(^|_)(service_(host|port)|port_\d+_)|._port$", name)
        if name not in (*Settings.model_fields, "dir") and not is_from_kubernetes:
            logger.warning("%s is ignored%s", spelt, _advice(name, _as_variable, "dir"))


def _variables() -> dict[str, str]:
    """The setting that each of our variables names."""
    return {v: v[len(PREFIX) :].lower() for v in os.environ if v.upper().startswith(PREFIX)}


def _as_variable(name: str) -> str:
    return PREFIX + name.upper()


def _is_set(setting: tuple[str, object]) -> bool:
    name, value = setting
    if value is None or name not in Settings.model_fields:
        return False
    text = value.lower() if isinstance(value, str) else None
    if text in ("none", "null") and name != "name":  # as a template spells what it was not given
        return Settings.model_fields[name].default is not None
    # Kubernetes sets TRAINMON_PORT=tcp://... in every pod that can see a Service "trainmon".
    return text != "" and not (name == "port" and str(text).startswith("tcp://"))


def _advice(name: str, spell: Callable[[str], str], *others: str) -> str:
    if re.search("(output|save|checkpoint|ckpt)_(dir|path)|total_limit|top_k|^keep", name):
        return ": pass checkpoints=trainmon.Checkpoints(folder, keep=3), with state="
    known = [*Settings.model_fields, *others]
    meant = [ours for theirs, ours in _OTHER_NAMES.items() if re.search(theirs, name)]
    for setting in meant or difflib.get_close_matches(name, known, n=1, cutoff=0.7):
        needs_unit = setting.endswith("_every") and re.search("step|epoch|interval|freq", name)
        example = "='1 epoch'" if "epoch" in name else "='500 steps'"
        return f": did you mean {spell(setting)}{example if needs_unit else ''}?"
    return ""
