"""Which run a command means."""

import re
from urllib.parse import urlsplit

from trainmon.runs.account import all_runs, run_by_key, run_of
from trainmon.runs.errors import CommandError
from trainmon.runs.found import FoundRun, LocalRun, RunAtAddress, RunInFolder
from trainmon.runtime.directory.layout import PublishedRun, RunDirectory
from trainmon.runtime.history.attempts import find_history
from trainmon.runtime.inputs import variable

_ADDRESS = re.compile(r"https?://.*|[^\s/]+:\d+(/.*)?", re.IGNORECASE)
_NAMES_SHOWN = 8


def find_run(wanted: str | None, *, or_latest: bool = False) -> FoundRun:
    """By name, key, id or address. By default the one live run, or with `or_latest` the last."""
    directory = RunDirectory()
    if wanted is None:
        return _only_run(directory, or_latest)
    if published := PublishedRun.at(directory.folder(wanted)):
        return RunInFolder(published)
    if _ADDRESS.fullmatch(wanted.strip()):
        return _run_at(_url(wanted.strip()), _live(directory))
    if run := run_by_key(_fold(wanted)):
        return run
    runs = directory.published()
    alike = [run for run in runs if _fold(wanted) in (_fold(run.owner.name), run.path.name)]
    if len(alike) == 1:
        return RunInFolder(alike[0])
    if alike:
        raise CommandError(f"{wanted!r} could be any of {_names(alike)}")
    try:
        return run_of(find_history(wanted))
    except LookupError:
        live = _live(directory)
        others = f"; live: {_names(live)}" if live else ""
        raise CommandError(
            f"there is no run named {wanted!r} in {directory.path}{others}"
        ) from None


def _only_run(directory: RunDirectory, or_latest: bool) -> LocalRun:
    live = _live(directory)
    if len(live) == 1:
        return RunInFolder(live[0])
    if live:
        raise CommandError(f"{len(live)} runs are live, so name one: {_names(live)}")
    if or_latest and (runs := directory.published()):
        return RunInFolder(min(runs, key=PublishedRun.quiet_seconds))
    if or_latest and (earlier := all_runs()) and (run := run_by_key(earlier[0].key)):
        return run
    raise CommandError(f"there is no live run in {directory.path}; give a URL or set TRAINMON_DIR")


def _live(directory: RunDirectory) -> list[PublishedRun]:
    return [run for run in directory.unfinished() if run.state() == "live"]


def _run_at(url: str, live: list[PublishedRun]) -> FoundRun:
    """A run's own token goes only to the address that it published."""
    for run in map(RunInFolder, live):
        if run.url and _place(run.url) == _place(url) and not run.is_bound_elsewhere:
            return run
    return RunAtAddress(url, variable("TRAINMON_TOKEN"))


def _url(address: str) -> str:
    try:
        parts = urlsplit(address if "://" in address else f"http://{address}")
        if not parts.hostname or parts.port == 0:
            raise ValueError("it needs a host and a port")
    except ValueError as error:
        raise CommandError(f"can't read the address: {error}") from None
    path = re.sub("/(status|metrics|healthz)$", "", parts.path.rstrip("/"))
    return f"{parts.scheme}://{parts.netloc}{path}"


def _place(url: str) -> tuple[object, ...]:
    parts = urlsplit(url)
    is_local = parts.hostname in ("localhost", "127.0.0.1", "0.0.0.0")
    return parts.scheme, is_local or parts.hostname, parts.port, parts.path


def _fold(name: str) -> str:
    return name.strip().casefold()


def _names(runs: list[PublishedRun]) -> str:
    names = ", ".join(repr(run.owner.name) for run in runs[:_NAMES_SHOWN])
    return names + (", ..." if len(runs) > _NAMES_SHOWN else "")
