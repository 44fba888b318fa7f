"""The one account of all runs: the folders in runs/, joined with the histories.

A run is a pair of a run id and a name. Its folder lasts until the name is used again or a month
has passed, and its history until `trainmon rm`. Either is enough to make it a row.
"""

import re
from dataclasses import replace

from trainmon.runs.found import LocalRun, RunInFolder, RunInHistory
from trainmon.runs.observation import Observation, key_without_history
from trainmon.runtime.directory.layout import SILENT_SECONDS, PublishedRun, RunDirectory
from trainmon.runtime.history.attempts import RunHistory, all_histories, histories_of

_KEY = re.compile(r"(?P<run_id>[0-9a-f]{32})(?:\.(?P<attempt>\d{1,9})|-[0-9a-f]{8})")


def all_runs() -> list[Observation]:
    """Live ones first, and then the one that was seen last."""
    histories = {(history.run_id, history.name): history for history in all_histories()}
    runs = [
        replace(seen, history=histories.pop((seen.status.run_id, published.owner.name), None))
        for published in RunDirectory().published()
        if (seen := RunInFolder(published).read_folder())
    ]
    runs += [RunInHistory(history).observe() for history in histories.values()]
    return sorted(runs, key=_order)


def current_runs() -> list[Observation]:
    """Those that are live or have only just gone, without their histories. It reads no others."""
    return [
        seen
        for published in RunDirectory().unfinished(ended_within_seconds=SILENT_SECONDS)
        if (seen := RunInFolder(published).read_folder())
        and (seen.state == "live" or _has_just_gone(seen, published))
    ]


def latest_of_each_name(runs: list[Observation]) -> list[Observation]:
    """Takes and keeps the order of `all_runs`."""
    latest: dict[str, Observation] = {}
    for run in runs:
        latest.setdefault(run.status.name, run)
    return list(latest.values())


def run_by_key(key: str) -> LocalRun | None:
    if not (parts := _KEY.fullmatch(key)):
        return None
    run_id, attempt = parts["run_id"], parts["attempt"]
    for history in histories_of(run_id):
        numbers = [str(each.number) for each in history.attempts]
        if attempt in numbers or key == key_without_history(run_id, history.name):
            return run_of(history)
    if attempt is None:
        for published in RunDirectory().published():
            is_named = key == key_without_history(run_id, published.owner.name)
            if is_named and run_id_of(published) == run_id:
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


def _has_just_gone(seen: Observation, published: PublishedRun) -> bool:
    return seen.state != "silent" and published.quiet_seconds() < SILENT_SECONDS


def _order(run: Observation) -> tuple[bool, float, str]:
    has_gone = run.state != "live"
    return has_gone, -run.status.timestamp_seconds if has_gone else 0.0, run.status.name
