"""Every metric: its name, its meaning, and where in a Status its value comes from.

The collector, docs/metrics.md and the tests of the dashboards and alerts all read this.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from trainmon.core.status import PHASES, STOP_REASONS, TRIGGERS, RankStatus, Status
from trainmon.version import __version__

Kind = Literal["gauge", "counter", "histogram", "info", "stateset"]


@dataclass(frozen=True)
class Metric:
    """`read` gives a number or, where there are labels, a mapping from label values to numbers.

    None, in either place, leaves the series out. A histogram reads as (buckets, count, sum).
    """

    name: str
    kind: Kind
    help: str
    read: Callable[[Status], Any]
    labels: tuple[str, ...] = ()  # besides `run`, which every series has
    constant: bool = False  # read once, so that it cannot waver between scrapes

    @property
    def series_names(self) -> tuple[str, ...]:
        """The names under which Prometheus stores it."""
        if self.kind == "histogram":
            return tuple(f"{self.name}_{part}" for part in ("bucket", "count", "sum"))
        return (self.name,)


def _state_set(
    name: str, help: str, states: Iterable[str], current: Callable[[Status], str | None]
) -> Metric:
    # OpenMetrics wants the label of a state set to be named after the metric.
    return Metric(name, "stateset", help, lambda s: {x: x == current(s) for x in states}, (name,))


def _each_rank(status: Status) -> dict[tuple[int, str], RankStatus]:
    return {(r.rank, r.host): r for r in status.ranks.each} if status.ranks else {}


_RUN = (
    Metric(
        "trainmon_run_info",
        "info",
        "Where the run is. run_id stays the same across restarts; job_id is Slurm's.",
        lambda s: {(s.run_id, s.host, s.job_id or "", __version__): 1},
        ("run_id", "host", "job_id", "version"),
    ),
    _state_set(
        "trainmon_phase",
        "1 for what the run is doing now.",
        (*PHASES, "ended"),
        lambda s: s.phase,
    ),
    _state_set(
        "trainmon_stop_reason",
        "1 for why the run stops or has stopped. All are 0 until then.",
        STOP_REASONS,
        lambda s: s.stop_reason,
    ),
    Metric(
        "trainmon_stalled",
        "gauge",
        "1 from when the watchdog finds the current phase overdue until the run makes progress.",
        lambda s: s.stalled,
    ),
    Metric(
        "trainmon_start_timestamp_seconds",
        "gauge",
        "Unix time at which this process began to record. It changes at each restart.",
        lambda s: round(s.timestamp_seconds - s.elapsed_seconds, 3),
        constant=True,
    ),
    Metric(
        "trainmon_last_progress_timestamp_seconds",
        "gauge",
        "Unix time of the latest sign of life from the loop.",
        lambda s: s.last_progress_timestamp_seconds,
    ),
    Metric(
        "trainmon_scalar",
        "gauge",
        "The latest value of each scalar from step(), record() or an evaluation.",
        lambda s: s.scalars,
        ("name",),
    ),
)

_PROGRESS = (
    Metric(
        "trainmon_global_step",
        "gauge",
        "Optimizer steps from the run's first start until now.",
        lambda s: s.step,
    ),
    Metric(
        "trainmon_planned_steps",
        "gauge",
        "The step at which the plan is met, worked out from the planned epochs where need be.",
        lambda s: s.total_steps,
    ),
    Metric(
        "trainmon_progress_ratio",
        "gauge",
        "The share of the plan that is done.",
        lambda s: s.progress_ratio,
    ),
    Metric("trainmon_epoch", "gauge", "The current epoch, from 0.", lambda s: s.epoch),
    Metric("trainmon_planned_epochs", "gauge", "Epochs in the plan.", lambda s: s.total_epochs),
    Metric(
        "trainmon_epoch_batches",
        "gauge",
        "Batches from the start of a pass to its end: as declared by len(), and as observed.",
        lambda s: {"declared": s.declared_epoch_batches, "observed": s.observed_epoch_batches},
        ("source",),
    ),
    Metric(
        "trainmon_global_samples",
        "gauge",
        "Samples from the run's first start until now.",
        lambda s: s.samples,
    ),
    Metric(
        "trainmon_global_tokens",
        "gauge",
        "Tokens from the run's first start until now.",
        lambda s: s.tokens,
    ),
    Metric(
        "trainmon_steps_total",
        "counter",
        "Optimizer steps from the start of this process until now.",
        lambda s: s.counters.steps,
    ),
    Metric(
        "trainmon_samples_total",
        "counter",
        "Samples from the start of this process until now.",
        lambda s: s.counters.samples,
    ),
    Metric(
        "trainmon_tokens_total",
        "counter",
        "Tokens from the start of this process until now.",
        lambda s: s.counters.tokens,
    ),
)

_SPEED = (
    Metric(
        "trainmon_step_duration_seconds",
        "histogram",
        "Host-side time from one step() to the next, less the evaluations and saves between them.",
        lambda s: (s.counters.step_buckets, s.counters.steps, s.counters.step_seconds),
    ),
    Metric(
        "trainmon_window_step_seconds",
        "gauge",
        "The mean, p50, p95 and max of the step durations in the moving window.",
        lambda s: {
            "mean": s.seconds_per_step,
            "p50": s.step_p50_seconds,
            "p95": s.step_p95_seconds,
            "max": s.step_max_seconds,
        },
        ("stat",),
    ),
    Metric(
        "trainmon_samples_per_second",
        "gauge",
        "Samples of the steps in the moving window, over the duration of those steps.",
        lambda s: s.samples_per_second,
    ),
    Metric(
        "trainmon_tokens_per_second",
        "gauge",
        "Tokens of the steps in the moving window, over the duration of those steps.",
        lambda s: s.tokens_per_second,
    ),
    Metric(
        "trainmon_mfu_ratio",
        "gauge",
        "Model FLOPs per second and device in the moving window, over the device's peak.",
        lambda s: s.mfu_ratio,
    ),
    Metric(
        "trainmon_phase_seconds_total",
        "counter",
        "Time from entering each phase to leaving it. They add up to this process's recorded time.",
        lambda s: {phase: s.phase_seconds.get(phase, 0) for phase in PHASES},
        ("phase",),
    ),
)

_TIME_LEFT = (
    Metric(
        "trainmon_eta_seconds",
        "gauge",
        "Expected time from now until the plan is met, with the evaluations and saves to come.",
        lambda s: s.eta_seconds,
    ),
    Metric(
        "trainmon_eta_low_seconds",
        "gauge",
        "The lower end of the ETA's 80% interval.",
        lambda s: s.eta_low_seconds,
    ),
    Metric(
        "trainmon_eta_high_seconds",
        "gauge",
        "The upper end of the ETA's 80% interval.",
        lambda s: s.eta_high_seconds,
    ),
    Metric(
        "trainmon_deadline_seconds",
        "gauge",
        "Time from now until the time limit or the end of the Slurm job, whichever is first.",
        lambda s: s.deadline_seconds,
    ),
    Metric(
        "trainmon_finishes_before_deadline",
        "gauge",
        "1 if the upper end of the ETA lies before the deadline, 0 if it does not.",
        lambda s: s.finishes_before_deadline,
    ),
)

_SAVES = (
    Metric(
        "trainmon_checkpoints_total",
        "counter",
        "Saves that finished in this process, by what caused them.",
        lambda s: {trigger: s.counters.checkpoints.get(trigger, 0) for trigger in TRIGGERS},
        ("trigger",),
    ),
    Metric(
        "trainmon_checkpoint_failures_total",
        "counter",
        "Saves that failed in this process.",
        lambda s: s.counters.checkpoint_failures,
    ),
    Metric(
        "trainmon_last_checkpoint_timestamp_seconds",
        "gauge",
        "Unix time at which the latest save finished.",
        lambda s: s.last_checkpoint and s.last_checkpoint.timestamp_seconds,
    ),
    Metric(
        "trainmon_last_checkpoint_step",
        "gauge",
        "The step that the latest finished save holds.",
        lambda s: s.last_checkpoint and s.last_checkpoint.step,
    ),
    Metric(
        "trainmon_last_checkpoint_duration_seconds",
        "gauge",
        "Time from the start of the latest finished save until it was complete.",
        lambda s: s.last_checkpoint and s.last_checkpoint.duration_seconds,
    ),
    Metric(
        "trainmon_save_in_flight",
        "gauge",
        "1 from the start of a background save until its future resolves.",
        lambda s: s.save_in_flight,
    ),
    Metric(
        "trainmon_save_interval_seconds",
        "gauge",
        "Time from the end of one save to the start of the next, by the schedule at this pace.",
        lambda s: s.save_interval_seconds,
    ),
    Metric(
        "trainmon_unsaved_steps",
        "gauge",
        "Steps from the latest finished save until now: what a crash would lose.",
        lambda s: s.unsaved_steps,
    ),
    Metric(
        "trainmon_unsaved_seconds",
        "gauge",
        "The time that the steps from the latest finished save until now took.",
        lambda s: s.unsaved_seconds,
    ),
    Metric(
        "trainmon_evaluations_total",
        "counter",
        "Evaluations that finished in this process.",
        lambda s: s.counters.evaluations,
    ),
    Metric(
        "trainmon_last_evaluation_duration_seconds",
        "gauge",
        "Time from the start of the latest finished evaluation to its end.",
        lambda s: s.last_evaluation_seconds,
    ),
)

_RESTARTS = (
    Metric(
        "trainmon_restarts",
        "gauge",
        "Resumes from the run's first start until now.",
        lambda s: s.restarts,
    ),
    Metric(
        "trainmon_redone_steps",
        "gauge",
        "Steps from the checkpoint that a process resumed to where the one before got, summed.",
        lambda s: s.redone_steps,
    ),
    Metric(
        "trainmon_downtime_seconds",
        "gauge",
        "Time from one process's last sign of life to the start of the next, summed.",
        lambda s: s.downtime_seconds,
    ),
    Metric(
        "trainmon_goodput_ratio",
        "gauge",
        "Time spent computing steps that were kept, over the time from the first start until now.",
        lambda s: s.goodput_ratio,
    ),
)

_RANKS = (
    Metric("trainmon_world_size", "gauge", "Ranks in the job.", lambda s: s.world_size),
    Metric(
        "trainmon_slowest_rank_info",
        "info",
        "Which rank is the slowest, and its host.",
        lambda s: s.ranks and {(s.ranks.slowest.rank, s.ranks.slowest.host): 1},
        ("rank", "host"),
    ),
    Metric(
        "trainmon_slowest_rank_lag_seconds",
        "gauge",
        "Time per step from when the median rank is ready for the others until the slowest is.",
        lambda s: s.ranks and s.ranks.slowest.lag_seconds,
    ),
    Metric(
        "trainmon_data_wait_seconds",
        "gauge",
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
    Metric(
        "trainmon_rank_lag_seconds",
        "gauge",
        "The lag of each rank behind the median, per step. Only with per_rank_metrics.",
        lambda s: {key: rank.lag_seconds for key, rank in _each_rank(s).items()},
        ("rank", "host"),
    ),
    Metric(
        "trainmon_rank_data_wait_seconds",
        "gauge",
        "The wait for data of each rank, per step. Only with per_rank_metrics.",
        lambda s: {key: rank.data_wait_seconds for key, rank in _each_rank(s).items()},
        ("rank", "host"),
    ),
)

_MEMORY = (
    Metric(
        "trainmon_host_memory_bytes",
        "gauge",
        "Resident memory of the process that serves.",
        lambda s: s.host_memory_bytes,
    ),
    Metric(
        "trainmon_device_allocated_bytes",
        "gauge",
        "CUDA memory that its tensors occupy.",
        lambda s: s.device_allocated_bytes,
    ),
    Metric(
        "trainmon_device_reserved_bytes",
        "gauge",
        "CUDA memory that its allocator holds.",
        lambda s: s.device_reserved_bytes,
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
}
METRICS: tuple[Metric, ...] = tuple(metric for topic in TOPICS.values() for metric in topic)
