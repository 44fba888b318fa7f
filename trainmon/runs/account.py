"""The one account of all runs: the folders in runs/, joined with the histories.

A run is a pair of a run id and a name. Its folder lasts until the name is used again or a month
has passed, and its history until `trainmon rm`. Either is enough to make it a row.
"""

import re
from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from trainmon.runs.found import LocalRun, RunInFolder, RunInHistory
from trainmon.runs.observation import Observation, key_without_history
from trainmon.runtime.directory.layout import (
    STATUS,
    PublishedRun,
    RunDirectory,
    names_in,
    written_time,
)
from trainmon.runtime.history.attempts import (
    Attempt,
    RunHistory,
    histories_in,
    histories_of,
    history_folder,
    run_ids,
)

_KEY = re.compile(r"(?P<run_id>[0-9a-f]{32})(?:\.(?P<attempt>\d{1,9})|-(?P<name>[0-9a-f]{8}))")
_SHORT_ID = 8

T = TypeVar("T")


class Account:
    """For one who looks again and again: a run that is over is read again only if it changes."""

    def __init__(self) -> None:
        self._settled: dict[Hashable, Any] = {}

    def runs(self) -> list[Observation]:
        """Live ones first, and then the one that was seen last."""
        settled: dict[Hashable, Any] = {}

        def recall(stamp: Hashable, read: Callable[..., T], source: object) -> T:
            found: T = self._settled[stamp] if stamp in self._settled else read(source)
            if not (isinstance(found, Observation) and found.state == "live"):
                settled[stamp] = found
            return found

        # Files are replaced by renaming, which changes the time of their folder.
        root, folders = history_folder(), RunDirectory().runs
        stamps = {run_id: (run_id, *_times_in(f"{root}/{run_id}")) for run_id in run_ids()}
        histories = {
            (run_id, history.name): history
            for run_id, stamp in stamps.items()
            for history in recall(stamp, histories_in, root / run_id)
        }
        runs = [
            replace(seen, history=histories.pop((seen.status.run_id, seen.status.name), None))
            for name in names_in(folders)
            if (seen := recall((name, written_time(f"{folders}/{name}")), _read, folders / name))
        ]
        runs += [
            recall((stamps[run_id], name), RunInHistory.observe, RunInHistory(history))
            for (run_id, name), history in histories.items()
        ]
        self._settled = settled
        return sorted(runs, key=_order)


def all_runs() -> list[Observation]:
    return Account().runs()


def last_seen() -> LocalRun | None:
    """The run whose status was written last. The files' times tell that, so only one is read."""
    root, folders = history_folder(), RunDirectory().runs
    attempts = (f"{root}/{id_}/{n}" for id_ in run_ids() for n in names_in(f"{root}/{id_}"))
    paths = [*(f"{folders}/{name}" for name in names_in(folders)), *attempts]
    paths.sort(key=lambda path: written_time(f"{path}/{STATUS}") or 0.0, reverse=True)
    for path in map(Path, paths):
        if (published := PublishedRun.at(path)) and run_id_of(published):
            return RunInFolder(published)
        attempt = Attempt.at(path)
        if history := attempt and RunHistory.of(attempt.run_id, attempt.name):
            return run_of(history)
    return None


def latest_of_each_name(runs: list[Observation]) -> list[Observation]:
    """Takes and keeps the order of `all_runs`."""
    latest: dict[str, Observation] = {}
    for run in runs:
        latest.setdefault(run.status.name, run)
    return list(latest.values())


def short_ids(runs: list[Observation]) -> list[str]:
    """What to type for each of all the runs: the start of its id, or more where that is shared."""
    starts = Counter(run.key[:_SHORT_ID] for run in runs)
    ids = Counter(run.status.run_id for run in runs)

    def shorten(run: Observation) -> str:
        start, run_id = run.key[:_SHORT_ID], run.status.run_id
        if starts[start] == 1:
            return start
        is_start_enough = run.history and starts[start] == ids[run_id]
        return start + run.key.removeprefix(run_id) if is_start_enough else run.key

    return [shorten(run) for run in runs]


def run_by_key(key: str) -> LocalRun | None:
    if not (parts := _KEY.fullmatch(key)):
        return None
    run_id, attempt = parts["run_id"], parts["attempt"]
    for history in histories_of(run_id):
        numbers = [str(each.number) for each in history.attempts]
        if attempt in numbers or key == key_without_history(run_id, history.name):
            return run_of(history)
    if parts["name"]:
        for published in RunDirectory().with_name_hash(parts["name"]):
            if run_id_of(published) == run_id:
                return RunInFolder(published)
    return None


def run_of(history: RunHistory) -> LocalRun:
    """By its folder while it has one, since that alone leads to its process."""
    published = PublishedRun.at(RunDirectory().folder(history.name))
    if published and run_id_of(published) == history.run_id:
        return RunInFolder(published)
    return RunInHistory(history)


def run_id_of(published: PublishedRun) -> str | None:
    seen = RunInFolder(published).read_folder()
    return seen.status.run_id if seen else None


def _read(folder: Path) -> Observation | None:
    published = PublishedRun.at(folder)
    return RunInFolder(published).read_folder() if published else None


def _times_in(folder: str) -> list[tuple[str, float | None]]:
    return [(name, written_time(f"{folder}/{name}")) for name in names_in(folder)]


def _order(run: Observation) -> tuple[bool, float, str]:
    has_gone = run.state != "live"
    return has_gone, -run.status.timestamp_seconds if has_gone else 0.0, run.status.name
