"""Turns each Status of a run into the samples that Prometheus would store after a scrape of it."""

import secrets
from collections.abc import Iterator, Mapping
from typing import Any

from trainmon.core.status import Status
from trainmon.pushing.wire import encode_labels, encode_sample
from trainmon.server.exposition import StatusCollector

INTERVAL_SECONDS = 5.0  # the shipped scrape interval, which the dashboards' rates assume


class Sampler:
    def __init__(self) -> None:
        # No two recorders share a series, so neither a restart nor a run of the same name can put
        # one out of order. A process id would not do: in a container it is the same at each start.
        self._id = secrets.token_hex(4)
        self._constants: dict[str, Any] = {}
        self._live: set[bytes] = set()
        self._milliseconds = 0

    def sample(self, status: Status) -> bytes:
        """An encoded WriteRequest, which also marks the series that have gone as stale."""
        # Times only go forward, even where the clock steps back, or the receiver would refuse them.
        self._milliseconds = max(round(1000 * status.timestamp_seconds), self._milliseconds + 1)
        request = self._encode(dict(self._values(status)))
        if status.phase == "ended":
            # Dated ahead, to when the next scrape would fail, so that the final values show first.
            self._milliseconds += round(1000 * INTERVAL_SECONDS)
            request += self._encode({})
        return request

    def _values(self, status: Status) -> Iterator[tuple[bytes, float]]:
        host = status.host.encode(errors="backslashreplace").decode()
        target = {"job": "trainmon", "instance": f"{host}/{self._id}"}
        for family in StatusCollector(status, self._constants, pod="trainmon-push").collect():
            for name, labels, value, *_ in family.samples:
                yield encode_labels({"__name__": name} | labels | target), value

    def _encode(self, values: Mapping[bytes, float]) -> bytes:
        known, self._live = self._live, set(values)
        return b"".join(
            encode_sample(series, values.get(series), self._milliseconds)
            for series in sorted(known | self._live)
        )
