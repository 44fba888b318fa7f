"""The one snapshot that the metrics, the page, the bar and the command all read.

What is unknown is None. Durations are host-side times on the recorder's clock; fields named
`timestamp_seconds` are Unix times.
"""

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NoReturn, TypeVar, get_args

Phase = Literal["startup", "data", "compute", "evaluate", "save", "other"]
StopReason = Literal[
    "completed",
    "data_exhausted",
    "requested",
    "time_limit",
    "signal",
    "stalled",
    "error",
    "diverged",
]
Trigger = Literal["time", "steps", "epoch", "request", "retry", "final", "manual", "best"]
EventKind = Literal[
    "start",
    "resume",
    "save",
    "evaluate",
    "schedule",
    "warning",
    "stall",
    "stop",
    "finding",
    "recovery",
    "rollback",
]
# The gravest comes first.
FindingKind = Literal[
    "diverged", "stalled", "save_failing", "straggler", "will_not_fit", "slowed", "input_bound"
]

PHASES: tuple[Phase, ...] = get_args(Phase)
STOP_REASONS: tuple[StopReason, ...] = get_args(StopReason)
TRIGGERS: tuple[Trigger, ...] = get_args(Trigger)
FINDING_KINDS: tuple[FindingKind, ...] = get_args(FindingKind)

RUN_ME_AGAIN = 75  # EX_TEMPFAIL in sysexits.h

# Upper bounds from 1 ms to 17 minutes, two to each doubling.
STEP_BUCKETS_SECONDS = tuple(float(f"{0.001 * 2 ** (n / 2):.3g}") for n in range(41))

_ATOMS = (str, float, int, type(None))

K = TypeVar("K")
V = TypeVar("V")


class FrozenDict(dict[K, V]):
    """Read-only, and unlike MappingProxyType it works with json, pickle and asdict."""

    def _refuse(self, *args: object, **kwargs: object) -> NoReturn:
        raise TypeError("a Status is immutable")

    __setitem__ = __delitem__ = __ior__ = _refuse
    clear = pop = popitem = setdefault = update = _refuse

    def __reduce__(self) -> tuple[Any, ...]:
        return FrozenDict, (dict(self),)


@dataclass(frozen=True)
class Checkpoint:
    """A save that finished, on every rank. After a resume, only its step and time are known."""

    step: int
    path: str | None = None
    timestamp_seconds: float | None = None
    duration_seconds: float | None = None


@dataclass(frozen=True)
class Event:
    kind: EventKind
    step: int
    timestamp_seconds: float
    text: str


@dataclass(frozen=True)
class Finding:
    """Something that is wrong with a run."""

    kind: FindingKind
    since_step: int
    message: str  # one sentence, with the evidence and the next thing to try


@dataclass(frozen=True)
class Counters:
    """What this process did. They start from zero at a resume, as Prometheus expects."""

    steps: int = 0
    samples: int | None = None
    tokens: int | None = None
    step_seconds: float = 0.0
    # Cumulative: how many steps took at most each of STEP_BUCKETS_SECONDS.
    step_buckets: tuple[int, ...] = (0,) * len(STEP_BUCKETS_SECONDS)
    checkpoints: Mapping[Trigger, int] = field(default_factory=FrozenDict)
    checkpoint_failures: int = 0
    evaluations: int = 0
    allocator_retries: int | None = None  # times that CUDA's cache was emptied to find memory


@dataclass(frozen=True)
class RankStatus:
    rank: int
    host: str
    lag_seconds: float  # per step, behind the median rank
    data_wait_seconds: float  # per step
    device_starved_seconds: float | None = None  # per step: the part of that wait with an idle GPU
    device_lag_seconds: float | None = None  # per step: the lag that a slower GPU comes to
    device_throttle_reasons: tuple[str, ...] = ()


@dataclass(frozen=True)
class Ranks:
    slowest: RankStatus
    data_wait_min_seconds: float
    data_wait_median_seconds: float
    data_wait_max_seconds: float
    each: tuple[RankStatus, ...] = ()  # only with per_rank_metrics


@dataclass(frozen=True, kw_only=True)
class Status:
    """A run at one moment. `GET /status` has the same fields."""

    name: str
    run_id: str  # the same across restarts
    host: str
    job_id: str | None = None  # Slurm's
    timestamp_seconds: float

    phase: Phase | Literal["ended"]
    stalled: bool = False
    stop_reason: StopReason | None = None
    error: str | None = None
    findings: tuple[Finding, ...] = ()  # those that are open, the gravest first
    last_progress_timestamp_seconds: float | None = None

    step: int = 0
    total_steps: int | None = None  # the plan, worked out from total_epochs where need be
    epoch: int = 0
    total_epochs: int | None = None
    progress_ratio: float | None = None
    declared_epoch_batches: int | None = None
    observed_epoch_batches: int | None = None
    samples: int | None = None  # over the run's life
    tokens: int | None = None
    scalars: Mapping[str, float] = field(default_factory=FrozenDict)

    seconds_per_step: float | None = None  # the mean; this group covers the moving window
    step_p50_seconds: float | None = None
    step_p95_seconds: float | None = None
    step_max_seconds: float | None = None
    samples_per_second: float | None = None
    tokens_per_second: float | None = None
    mfu_ratio: float | None = None

    eta_seconds: float | None = None
    eta_low_seconds: float | None = None  # low to high is an 80% interval
    eta_high_seconds: float | None = None
    deadline_seconds: float | None = None  # time left
    finishes_before_deadline: bool | None = None  # judged by eta_high_seconds

    elapsed_seconds: float = 0.0  # in this process
    phase_seconds: Mapping[Phase, float] = field(default_factory=FrozenDict)

    schedule: Mapping[str, str | None] = field(default_factory=FrozenDict)  # save_every, ...
    save_interval_seconds: float | None = None  # what the schedule comes to at this pace
    can_save: bool | None = None  # it has a way to save, or its loop has saved by itself
    last_checkpoint: Checkpoint | None = None
    last_good_checkpoint: Checkpoint | None = None  # the newest from before any divergence
    save_in_flight: bool = False
    unsaved_steps: int = 0
    unsaved_seconds: float = 0.0  # the time that those steps took
    last_evaluation_seconds: float | None = None

    restarts: int = 0
    redone_steps: int = 0
    downtime_seconds: float = 0.0
    goodput_ratio: float | None = None

    world_size: int = 1
    ranks: Ranks | None = None
    host_memory_bytes: int | None = None  # resident
    device_allocated_bytes: int | None = None
    device_reserved_bytes: int | None = None
    device_starved_ratio: float | None = None  # of the GPU's time: idle, while the host fetches
    device_utilization_ratio: float | None = None
    device_power_watts: float | None = None
    device_temperature_celsius: float | None = None
    device_clock_ratio: float | None = None  # of the highest clock rate
    device_throttle_reasons: tuple[str, ...] | None = None  # empty while nothing holds it back

    counters: Counters = Counters()
    events: tuple[Event, ...] = ()  # the latest few, oldest first

    def to_json(self) -> dict[str, Any]:
        """Plain data for strict JSON, where NaN and the infinities have to be strings."""
        data: dict[str, Any] = _plain(self)
        data["scalars"] = json_numbers(self.scalars)
        return data


def _plain(value: Any) -> Any:
    """As dataclasses.asdict, whose deep copies would be half of `trainmon list --json`."""
    if isinstance(value, tuple):
        return tuple(item if isinstance(item, _ATOMS) else _plain(item) for item in value)
    if dataclasses.is_dataclass(value):
        return {k: v if isinstance(v, _ATOMS) else _plain(v) for k, v in vars(value).items()}
    return dict(value) if isinstance(value, Mapping) else value


def json_numbers(values: Mapping[str, float]) -> dict[str, float | str]:
    """Strict JSON has no NaN or Infinity, so those become text that float() reads back."""
    return {name: _json_number(value) for name, value in values.items()}


def _json_number(value: float) -> float | str:
    if math.isfinite(value):
        return value
    return "NaN" if math.isnan(value) else "Infinity" if value > 0 else "-Infinity"


def exit_code(reason: StopReason | None) -> int:
    if reason in ("time_limit", "signal"):
        return RUN_ME_AGAIN
    return 1 if reason in ("error", "stalled", "diverged") else 0
