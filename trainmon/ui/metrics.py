"""One scrape for all runs, on which the alerts mean what they mean for a run's own server.

Each series has the labels that the run itself gives it. The rules tell an end from a kill by the
last phase that was scraped, so a run that has ended stays for a while, and one that was killed or
has fallen silent is left out at once.
"""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from prometheus_client.core import Metric as Family

from trainmon.core.status import Status
from trainmon.runs.found import RunInFolder
from trainmon.runtime.directory.layout import SUMMARY, PublishedRun, RunDirectory, written_time
from trainmon.runtime.directory.owner import Owner
from trainmon.runtime.once import Once
from trainmon.server.exposition import StatusCollector

END_SECONDS = 120.0  # an end stays so long after Prometheus first saw it, for slower replicas
MEMORY_SECONDS = 3600.0  # the rules remember a run for an hour, so an older end can't matter
MAX_MISSED_ENDS = 50  # of runs that were never shown live, as after a sweep or a restart of the ui


@dataclass
class _Shown:
    """What is remembered of a process between scrapes."""

    constants: dict[str, Any] = field(default_factory=dict)
    leaves_at: float = float("inf")


@dataclass(frozen=True)
class Scrape:
    families: list[Family]

    def collect(self) -> list[Family]:
        return self.families


class AllMetrics:
    def __init__(
        self, directory: RunDirectory, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._directory, self._clock = directory, clock
        self._shown: dict[Owner, _Shown] = {}
        self._warn = Once()

    def scrape(self, *, by_prometheus: bool) -> Scrape:
        merged: dict[str, Family] = {}
        names: set[str] = set()
        for status, shown in self._runs():
            if status.name in names:  # a folder was copied
                continue
            names.add(status.name)
            if by_prometheus and status.phase == "ended":
                shown.leaves_at = min(shown.leaves_at, self._clock() + END_SECONDS)
            for family in self._families(status, shown):
                if merged.setdefault(family.name, family) is not family:
                    merged[family.name].samples += family.samples
        return Scrape(list(merged.values()))

    def _runs(self) -> Iterator[tuple[Status, _Shown]]:
        folders = self._directory.unfinished(ended_within_seconds=MEMORY_SECONDS)
        present = {folder.owner for folder in folders}
        self._shown = {key: shown for key, shown in self._shown.items() if key in present}
        for folder in self._worth_reading(folders):
            shown = self._shown.get(folder.owner, _Shown())
            if self._clock() >= shown.leaves_at or not (seen := RunInFolder(folder).read_folder()):
                continue
            if seen.state in ("live", "ended") and not seen.is_frozen:
                yield seen.status, self._shown.setdefault(folder.owner, shown)

    def _worth_reading(self, folders: list[PublishedRun]) -> Iterator[PublishedRun]:
        """The live, those that were shown before, and the latest of the other ends."""
        ends = []
        for folder in folders:
            if ended_at := written_time(f"{folder.path}/{SUMMARY}"):
                ends.append((ended_at, folder))
            elif folder.owner in self._shown or folder.state() == "live":
                yield folder
        ends.sort(key=lambda end: end[0], reverse=True)
        for rank, (_, folder) in enumerate(ends):
            if rank < MAX_MISSED_ENDS or folder.owner in self._shown:
                yield folder

    def _families(self, status: Status, shown: _Shown) -> list[Family]:
        """None at all for a damaged status, which must not fail the scrape of the others."""
        try:
            families = list(StatusCollector(status, shown.constants, pod="trainmon-ui").collect())
            for family in families:
                family.samples = [s._replace(value=float(s.value)) for s in family.samples]
        except (ArithmeticError, AttributeError, TypeError, ValueError) as error:
            self._warn(f"leaving {status.name!r} out of /metrics: {error!r}", status.name)
            return []
        return families
