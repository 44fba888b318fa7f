"""Keeps a run's history within its size, by thinning the oldest part first."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from trainmon.runtime.history.event_log import EVENTS, thin_events
from trainmon.runtime.history.segments import Contents, Segment, coarsen

MAX_RUN_BYTES = 2**30
# Of that. What is left over is for the open log, and for the files of a seal under way.
_SEALED_SHARE, _THINNED_SHARE, _EVENTS_SHARE = 15 / 16, 1 / 2, 1 / 128


class Cap:
    def __init__(self) -> None:
        self._sizes: dict[tuple[Path, str], int] = {}  # a segment's files never change

    def enforce(self, folders: Sequence[Path]) -> None:
        """Takes the folders of the run's attempts, oldest first."""
        _thin_events([folder / EVENTS for folder in folders])
        segments = _segments(folders)
        excess = sum(map(self._bytes, segments)) - _SEALED_SHARE * MAX_RUN_BYTES
        if excess <= 0:
            return
        for segment in segments:
            if excess > 0 and not segment.is_thinned:
                excess -= self._size(segment.folder, segment.steps_name)
                (segment.folder / segment.steps_name).unlink()
        while neighbours := self._to_coarsen([s for s in _segments(folders) if s.is_thinned]):
            coarsen(neighbours)
            self._sizes.clear()

    def _to_coarsen(self, thinned: list[Segment]) -> list[Segment]:
        """The oldest of the finest, with the next one if it is alike, so that files get fewer."""
        if sum(map(self._bytes, thinned)) <= _THINNED_SHARE * MAX_RUN_BYTES:
            return []
        finest = min(thinned, key=lambda segment: segment.width)
        pair = thinned[thinned.index(finest) :][:2]
        pair = [s for s in pair if (s.folder, s.width) == (finest.folder, finest.width)]
        return pair if finest.width <= max(segment.last_step for segment in thinned) else []

    def _bytes(self, segment: Segment) -> int:
        steps = 0 if segment.is_thinned else self._size(segment.folder, segment.steps_name)
        return steps + self._size(segment.folder, segment.summary_name)

    def _size(self, folder: Path, name: str) -> int:
        if (folder, name) not in self._sizes:
            self._sizes[folder, name] = (folder / name).stat().st_size
        return self._sizes[folder, name]


def _segments(folders: Sequence[Path]) -> list[Segment]:
    return [segment for folder in folders for segment in Contents.of(folder).segments]


def _thin_events(paths: list[Path]) -> None:
    sizes = {path: _size_or_zero(path) for path in paths}
    thinnable = {path for path in paths if sizes[path]}
    while thinnable and sum(sizes.values()) > _EVENTS_SHARE * MAX_RUN_BYTES:
        largest = max(thinnable, key=sizes.__getitem__)
        thin_events(largest)
        before, sizes[largest] = sizes[largest], _size_or_zero(largest)
        if sizes[largest] >= before:
            thinnable.remove(largest)


def _size_or_zero(path: Path) -> int:
    with suppress(FileNotFoundError):
        return path.stat().st_size
    return 0
