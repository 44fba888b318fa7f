"""Where a run's page gets the run's past: from its history, or else from what is in memory."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from trainmon.runtime.history.attempts import RunHistory
from trainmon.server.chart_points import ChartPoints
from trainmon.server.coarse_curves import coarse_curves
from trainmon.server.models import Origin


@dataclass(frozen=True)
class Selection:
    """Which curves are wanted. The fields are the arguments of the history's `curves`."""

    points: int
    names: Sequence[str] | None = None
    first: int | None = None
    last: int | None = None
    width: int | None = None


class Source(Protocol):
    """Any of these may block on a disk."""

    def curves(self, selection: Selection) -> dict[str, Any]: ...

    def events(self) -> Iterable[Mapping[str, Any]]: ...

    def origin(self) -> Origin: ...


class StoredSource:
    def __init__(self, history: RunHistory) -> None:
        self._history = history

    def curves(self, selection: Selection) -> dict[str, Any]:
        from trainmon.runtime.history.reading import curves  # it loads NumPy and pyarrow

        return curves(self._history, **vars(selection)) | {"is_coarse": False}

    def events(self) -> Iterable[Mapping[str, Any]]:
        return self._history.each_event()

    def origin(self) -> Origin:
        latest = self._history.latest
        return Origin(latest.host, latest.git_commit, latest.command, latest.working_directory)


class MemorySource:
    """A run without a history has its status, and in its own process the coarse points."""

    def __init__(self, status: Mapping[str, Any], points: ChartPoints | None = None) -> None:
        self._status, self._points = status, points or ChartPoints()

    def curves(self, selection: Selection) -> dict[str, Any]:
        started = self._status["timestamp_seconds"] - self._status["elapsed_seconds"]
        return coarse_curves(self._points, started, **vars(selection)) | {"is_coarse": True}

    def events(self) -> Iterable[Mapping[str, Any]]:
        return list(self._status["events"])

    def origin(self) -> Origin:
        return Origin(self._status["host"])
