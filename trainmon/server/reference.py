"""Prints docs/metrics.md from the catalogue."""

from trainmon.core.status import FINDING_KINDS, PHASES, STEP_BUCKETS_SECONDS, STOP_REASONS, TRIGGERS
from trainmon.server.catalogue import TOPICS, Metric


def _names(names: tuple[str, ...]) -> str:
    return ", ".join(f"`{name}`" for name in names)


_INTRODUCTION = f"""\
# Metrics

<!-- Generated from trainmon/server/catalogue.py by `make docs/metrics.md`. -->

`GET /metrics` answers in Prometheus's text format, or in OpenMetrics where `Accept` asks for it.

- Every series has the label `run`, so a run stays one line across restarts and hosts.
- What is unknown has no series. A scalar that is NaN or infinite is exported as such.
- Counters cover this process and start from 0 at a resume, so `rate()` shows no spike. The gauges
  `trainmon_global_*` carry on.
- Durations are host-side times on one monotonic clock. A step never waits for the GPU, so a
  kernel's time counts where the host waits for it. Timestamps are Unix times.
- The moving window holds the latest `window` steps.

| Label | Values |
|---|---|
| `phase` | {_names(PHASES)} |
| `trainmon_phase` | The same, and `ended` |
| `trainmon_stop_reason` | {_names(STOP_REASONS)} |
| `kind` | The [findings](watch.md#findings): {_names(FINDING_KINDS)} |
| `trigger` | {_names(TRIGGERS)} |
| `le` | {STEP_BUCKETS_SECONDS[0]:g} to {STEP_BUCKETS_SECONDS[-1]:g} seconds, two to each doubling |
"""


def reference() -> str:
    header = "| Name | Type | Labels | Meaning |\n|---|---|---|---|\n"
    return _INTRODUCTION + "".join(
        f"\n## {topic}\n\n{header}{''.join(map(_row, metrics))}"
        for topic, metrics in TOPICS.items()
    )


def _row(metric: Metric) -> str:
    return f"| `{metric.name}` | {metric.kind} | {_names(metric.labels)} | {metric.help} |\n"


if __name__ == "__main__":
    print(reference(), end="")
