"""The types of `**settings`, for editors and type checkers. `Settings` reads the values."""

from collections.abc import Callable, Iterable
from typing import Literal, TypedDict

from trainmon.core.intervals import Duration, Intervals
from trainmon.core.status import Status


class RareSettings(TypedDict, total=False):
    """Those that `Recorder` does not spell out. None leaves a setting to its variable."""

    history: bool | None
    """Keep every step and event in the run directory. On by default."""

    deadline_margin: Duration | None
    """How long before the deadline to save and stop. By default it is measured."""
    signals: bool | str | int | Iterable[str | int] | None
    """The signals that save and stop. By default SIGTERM and SIGUSR1."""
    grace_period: Duration | None
    """The time from such a signal to the kill. By default Slurm's KillWait, or else 30 s."""
    requeue: bool | None
    """Requeue the Slurm job after a time limit or a signal."""
    mtbf: Duration | None
    """The expected time between failures, for save_every="auto". By default a day."""
    stall_after: Duration | None
    """The least time without progress that counts as a stall. By default 5 minutes."""
    abort_on_stall: bool | None
    """End the process with exit code 1 when it stalls."""

    watch: str | None
    """The scalar that the guard reads. By default "loss"."""
    on_divergence: Literal["warn", "stop", "rollback", "off"] | None
    """By default "warn". "rollback" needs `state`."""
    notify: str | Iterable[str] | Literal[False] | None
    """Apprise URLs, which are told of the run's end and of its findings."""
    push: str | Literal[False] | None
    """A Prometheus remote-write URL."""

    distributed: bool | None
    """False records this rank alone."""
    distinct_data: bool | None
    """False on a rank that has the same batches as another, so that they count once."""
    per_rank_metrics: bool | None
    """Add two series for each rank to /metrics."""
    flops_per_token: float | None
    """Of one forward and backward pass, for MFU."""
    flops_per_sample: float | None
    """Of one forward and backward pass, for MFU."""
    peak_flops: float | None
    """One device's FLOPs per second, for MFU."""


class CallbackSettings(RareSettings, total=False):
    """The arguments of `Recorder` that a framework's callback passes on."""

    total_steps: int | None
    total_epochs: int | None
    log: Callable[[Status], object] | None
    save_every: Intervals | None
    eval_every: Intervals | None
    log_every: Intervals | None
    time_limit: Duration | None
    window: int | None
    serve: bool | None
    host: str | None
    port: int | None
    token: str | bool | None
    progress: bool | None
    clock: Callable[[], float] | None
