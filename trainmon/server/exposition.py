"""Turns a Status into Prometheus's metric families, as the catalogue says."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from prometheus_client.core import Metric as Family

from trainmon.core.status import STEP_BUCKETS_SECONDS, Status
from trainmon.server.catalogue import METRICS, Metric

_SUFFIXES = {"counter": "_total", "info": "_info"}  # on the series, but not on their family
_BOUNDS = (*map(str, STEP_BUCKETS_SECONDS), "+Inf")
_WITH_POD = "trainmon_start_timestamp_seconds"


@dataclass(frozen=True)
class StatusCollector:
    status: Status
    constants: dict[str, Any]  # the first value of each constant metric, shared by a run's scrapes
    # For series whose `up` does not fall when the run dies. TrainmonRunVanished goes by the last
    # phase alone for a run with the label `pod`, which it reads from one metric.
    pod: str | None = None

    def collect(self) -> Iterator[Family]:
        run = {"run": _label_value(self.status.name)}
        for metric in METRICS:
            value = metric.value(self.status)
            if metric.constant:
                value = self.constants.setdefault(metric.name, value)
            if value is None:
                continue
            name = metric.name.removesuffix(_SUFFIXES.get(metric.kind, ""))
            family = Family(name, metric.help, metric.kind)
            pod = {"pod": self.pod} if self.pod and metric.name == _WITH_POD else {}
            for series, labels, number in _samples(metric, value):
                family.add_sample(series, run | labels | pod, number)
            if family.samples:
                yield family


def _samples(metric: Metric, value: Any) -> Iterator[tuple[str, dict[str, str], float]]:
    if metric.kind == "histogram":
        buckets, count, total = value
        for bound, at_most in zip(_BOUNDS, (*buckets, count), strict=True):
            yield f"{metric.name}_bucket", {"le": bound}, at_most
        yield f"{metric.name}_count", {}, count
        yield f"{metric.name}_sum", {}, total
    elif metric.labels:
        # Through a dict, since two odd names may come out as one label.
        numbers = {
            tuple(map(_label_value, key if isinstance(key, tuple) else (key,))): number
            for key, number in value.items()
            if number is not None
        }
        for key, number in numbers.items():
            yield metric.name, dict(zip(metric.labels, key, strict=True)), number
    else:
        yield metric.name, {}, value


def _label_value(value: object) -> str:
    """A lone surrogate, as in a file name that is not UTF-8, would fail the whole scrape."""
    return str(value).encode(errors="backslashreplace").decode()
