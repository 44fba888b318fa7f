"""Every metric: its name, its meaning, and where in a Status its value comes from.

The collector, docs/metrics.md and the tests of the dashboards and alerts all read this.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

from trainmon.core.device import THROTTLE_REASONS
from trainmon.core.status import FINDING_KINDS, PHASES, STOP_REASONS, TRIGGERS, RankStatus, Status
from trainmon.version import __version__


@dataclass(frozen=True)
class Metric:
    """`read` gives a number or, where there are labels, a mapping from label values to numbers.

    None, in either place, leaves the series out. A histogram reads as (buckets, count, sum).
    Without `read`, trainmon_NAME is the field NAME of the Status.
    """

    kind: Literal["gauge", "counter", "histogram", "info", "stateset"]
    name: str
    help: str
    read: Callable[[Status], Any] | None = None
    labels: tuple[str, ...] = ()  # besides `run`, which every series has
    constant: bool = False  # read once, so that it cannot waver between scrapes

    def value(self, status: Status) -> Any:
        field = self.name.removeprefix("trainmon_")
        return self.read(status) if self.read else getattr(status, field)


gauge = partial(Metric, "gauge")
counter = partial(Metric, "counter")
histogram = partial(Metric, "histogram")
info = partial(Metric, "info")


def state_set(
    name: str, help: str, states: Iterable[str], current: Callable[[Status], str | None]
) -> Metric:
    # OpenMetrics wants the label of a state set to be named after the metric.
    return Metric("stateset", name, help, lambda s: {x: x == current(s) for x in states}, (name,))


def _each_rank(status: Status) -> dict[tuple[int, str], RankStatus]:
    return {(r.rank, r.host): r for r in status.ranks.each} if status.ranks else {}


def _throttled(status: Status) -> dict[str, int] | None:
    if (reasons := status.device_throttle_reasons) is None:
        return None
    return {reason: int(reason in reasons) for reason in (*THROTTLE_REASONS, *reasons)}


_RUN = (
    info(
        "trainmon_run_info",
        "Where the run is. run_id stays the same across restarts; job_id is Slurm's.",
        lambda s: {(s.run_id, s.host, s.job_id or "", __version__): 1},
        ("run_id", "host", "job_id", "version"),
    ),
    state_set(
        "trainmon_phase", "1 for what the run is doing now.", (*PHASES, "ended"), lambda s: s.phase
    ),
    state_set(
        "trainmon_stop_reason",
        "1 for why the run stops or has stopped. All are 0 until then.",
        STOP_REASONS,
        lambda s: s.stop_reason,
    ),
    gauge(
        "trainmon_finding",
        "1 while a finding of this kind is open, also after the run has ended with it, and else 0.",
        lambda s: dict.fromkeys(FINDING_KINDS, 0) | {finding.kind: 1 for finding in s.findings},
        ("kind",),
    ),
    gauge(
        "trainmon_finding_since_step",
        "The step at which each open finding began.",
        lambda s: {finding.kind: finding.since_step for finding in s.findings},
        ("kind",),
    ),
    gauge(
        "trainmon_stalled",
        "1 from when the watchdog finds the current phase overdue until the run makes progress.",
    ),
    gauge(
        "trainmon_start_timestamp_seconds",
        "Unix time at which this process began to record. It changes at each restart.",
        lambda s: round(s.timestamp_seconds - s.elapsed_seconds, 3),
        constant=True,
    ),
    gauge(
        "trainmon_last_progress_timestamp_seconds",
        "Unix time of the latest sign of life from the loop.",
    ),
    gauge(
        "trainmon_scalar",
        "The latest value of each scalar from step(), record() or an evaluation.",
        lambda s: s.scalars,
        ("name",),
    ),
)

_PROGRESS = (
    gauge(
        "trainmon_global_step",
        "Optimizer steps from the run's first start until now.",
        lambda s: s.step,
    ),
    gauge(
        "trainmon_planned_steps",
        "The step at which the plan is met, worked out from the planned epochs where need be.",
        lambda s: s.total_steps,
    ),
    gauge("trainmon_progress_ratio", "The share of the plan that is done."),
    gauge("trainmon_epoch", "The current epoch, from 0."),
    gauge("trainmon_planned_epochs", "Epochs in the plan.", lambda s: s.total_epochs),
    gauge(
        "trainmon_epoch_batches",
        "Batches from the start of a pass to its end: as declared by len(), and as observed.",
        lambda s: {"declared": s.declared_epoch_batches, "observed": s.observed_epoch_batches},
        ("source",),
    ),
    gauge(
        "trainmon_global_samples",
        "Samples from the run's first start until now.",
        lambda s: s.samples,
    ),
    gauge(
        "trainmon_global_tokens", "Tokens from the run's first start until now.", lambda s: s.tokens
    ),
    counter(
        "trainmon_steps_total",
        "Optimizer steps from the start of this process until now.",
        lambda s: s.counters.steps,
    ),
    counter(
        "trainmon_samples_total",
        "Samples from the start of this process until now.",
        lambda s: s.counters.samples,
    ),
    counter(
        "trainmon_tokens_total",
        "Tokens from the start of this process until now.",
        lambda s: s.counters.tokens,
    ),
)

_SPEED = (
    histogram(
        "trainmon_step_duration_seconds",
        "Host-side time from one step() to the next, less the evaluations and saves between them.",
        lambda s: (s.counters.step_buckets, s.counters.steps, s.counters.step_seconds),
    ),
    gauge(
        "trainmon_window_step_seconds",
        "The mean, p50, p95 and max of the step durations in the moving window.",
        lambda s: {
            "mean": s.seconds_per_step,
            "p50": s.step_p50_seconds,
            "p95": s.step_p95_seconds,
            "max": s.step_max_seconds,
        },
        ("stat",),
    ),
    gauge(
        "trainmon_samples_per_second",
        "Samples of the steps in the moving window, over the duration of those steps.",
    ),
    gauge(
        "trainmon_tokens_per_second",
        "Tokens of the steps in the moving window, over the duration of those steps.",
    ),
    gauge(
        "trainmon_mfu_ratio",
        "Model FLOPs per second and device in the moving window, over the device's peak.",
    ),
    counter(
        "trainmon_phase_seconds_total",
        "Time from entering each phase to leaving it. They add up to this process's recorded time.",
        lambda s: {phase: s.phase_seconds.get(phase, 0) for phase in PHASES},
        ("phase",),
    ),
)

_TIME_LEFT = (
    gauge(
        "trainmon_eta_seconds",
        "Expected time from now until the plan is met, with the evaluations and saves to come.",
    ),
    gauge("trainmon_eta_low_seconds", "The lower end of the ETA's 80% interval."),
    gauge("trainmon_eta_high_seconds", "The upper end of the ETA's 80% interval."),
    gauge(
        "trainmon_deadline_seconds",
        "Time from now until the time limit or the end of the Slurm job, whichever is first.",
    ),
    gauge(
        "trainmon_finishes_before_deadline",
        "1 if the upper end of the ETA lies before the deadline, 0 if it does not.",
    ),
)

_SAVES = (
    counter(
        "trainmon_checkpoints_total",
        "Saves that finished in this process, by what caused them.",
        lambda s: {trigger: s.counters.checkpoints.get(trigger, 0) for trigger in TRIGGERS},
        ("trigger",),
    ),
    counter(
        "trainmon_checkpoint_failures_total",
        "Saves that failed in this process.",
        lambda s: s.counters.checkpoint_failures,
    ),
    gauge(
        "trainmon_last_checkpoint_timestamp_seconds",
        "Unix time at which the latest save finished.",
        lambda s: s.last_checkpoint and s.last_checkpoint.timestamp_seconds,
    ),
    gauge(
        "trainmon_last_checkpoint_step",
        "The step that the latest finished save holds.",
        lambda s: s.last_checkpoint and s.last_checkpoint.step,
    ),
    gauge(
        "trainmon_last_good_checkpoint_step",
        "The step of the newest checkpoint from before any divergence.",
        lambda s: s.last_good_checkpoint and s.last_good_checkpoint.step,
    ),
    gauge(
        "trainmon_last_checkpoint_duration_seconds",
        "Time from the start of the latest finished save until it was complete.",
        lambda s: s.last_checkpoint and s.last_checkpoint.duration_seconds,
    ),
    gauge(
        "trainmon_save_in_flight",
        "1 from the start of a background save until its future resolves.",
    ),
    gauge(
        "trainmon_save_interval_seconds",
        "Time from the end of one save to the start of the next, by the schedule at this pace.",
    ),
    gauge(
        "trainmon_unsaved_steps",
        "Steps from the latest finished save until now: what a crash would lose.",
    ),
    gauge(
        "trainmon_unsaved_seconds",
        "The time that the steps from the latest finished save until now took.",
    ),
    counter(
        "trainmon_evaluations_total",
        "Evaluations that finished in this process.",
        lambda s: s.counters.evaluations,
    ),
    gauge(
        "trainmon_last_evaluation_duration_seconds",
        "Time from the start of the latest finished evaluation to its end.",
        lambda s: s.last_evaluation_seconds,
    ),
)

_RESTARTS = (
    gauge("trainmon_restarts", "Resumes from the run's first start until now."),
    gauge(
        "trainmon_redone_steps",
        "Steps from the checkpoint that a process resumed to where the one before got, summed.",
    ),
    gauge(
        "trainmon_downtime_seconds",
        "Time from one process's last sign of life to the start of the next, summed.",
    ),
    gauge(
        "trainmon_goodput_ratio",
        "Time spent computing steps that were kept, over the time from the first start until now.",
    ),
)

_RANKS = (
    gauge("trainmon_world_size", "Ranks in the job."),
    info(
        "trainmon_slowest_rank_info",
        "Which rank is the slowest, and its host.",
        lambda s: s.ranks and {(s.ranks.slowest.rank, s.ranks.slowest.host): 1},
        ("rank", "host"),
    ),
    gauge(
        "trainmon_slowest_rank_lag_seconds",
        "Time per step from when the median rank is ready for the others until the slowest is.",
        lambda s: s.ranks and s.ranks.slowest.lag_seconds,
    ),
    gauge(
        "trainmon_slowest_rank_device_lag_seconds",
        "The lag that a GPU slower than the median one comes to on that rank, per step.",
        lambda s: s.ranks and s.ranks.slowest.device_lag_seconds,
    ),
    gauge(
        "trainmon_data_wait_seconds",
        "Time per step from asking for a batch to having it: the min, median and max over ranks.",
        lambda s: (
            s.ranks
            and {
                "min": s.ranks.data_wait_min_seconds,
                "median": s.ranks.data_wait_median_seconds,
                "max": s.ranks.data_wait_max_seconds,
            }
        ),
        ("stat",),
    ),
    gauge(
        "trainmon_rank_lag_seconds",
        "The lag of each rank behind the median, per step. Only with per_rank_metrics.",
        lambda s: {key: rank.lag_seconds for key, rank in _each_rank(s).items()},
        ("rank", "host"),
    ),
    gauge(
        "trainmon_rank_data_wait_seconds",
        "The wait for data of each rank, per step. Only with per_rank_metrics.",
        lambda s: {key: rank.data_wait_seconds for key, rank in _each_rank(s).items()},
        ("rank", "host"),
    ),
)

_MEMORY = (
    gauge("trainmon_host_memory_bytes", "Resident memory of the process that serves."),
    gauge("trainmon_device_allocated_bytes", "CUDA memory that its tensors occupy."),
    gauge("trainmon_device_reserved_bytes", "CUDA memory that its allocator holds."),
    counter(
        "trainmon_device_allocator_retries_total",
        "Times that its allocator emptied its cache to find CUDA memory, in this process.",
        lambda s: s.counters.allocator_retries,
    ),
)

_GPU = (
    gauge(
        "trainmon_device_starved_ratio",
        "The share of the last half minute of steps in which the GPU was idle during a fetch.",
    ),
    gauge(
        "trainmon_device_utilization_ratio",
        "The share of NVML's latest sample period in which a kernel of any process ran.",
    ),
    gauge("trainmon_device_power_watts", "The power that the card draws."),
    gauge("trainmon_device_temperature_celsius", "The temperature of the card's chip."),
    gauge("trainmon_device_clock_ratio", "The clock rate of its cores, over their highest."),
    gauge(
        "trainmon_device_throttled",
        "1 while the clock is held down for this reason, and else 0.",
        _throttled,
        ("reason",),
    ),
)

TOPICS: Mapping[str, tuple[Metric, ...]] = {
    "The run": _RUN,
    "Progress": _PROGRESS,
    "Speed": _SPEED,
    "Time left": _TIME_LEFT,
    "Saves and evaluations": _SAVES,
    "Restarts": _RESTARTS,
    "Ranks": _RANKS,
    "Memory": _MEMORY,
    "The GPU of rank 0": _GPU,
}
METRICS: tuple[Metric, ...] = tuple(metric for topic in TOPICS.values() for metric in topic)
