"""Each metric of the catalogue, by the names under which Prometheus stores it."""

from trainmon.server.catalogue import METRICS

SERIES = {
    metric.name + suffix: metric
    for metric in METRICS
    for suffix in (("_bucket", "_count", "_sum") if metric.kind == "histogram" else ("",))
}
