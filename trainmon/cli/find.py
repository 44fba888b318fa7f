"""Which run a command means."""

import re
from urllib.parse import urlsplit

from trainmon.cli.errors import CommandError
from trainmon.cli.runs import FoundRun, RunAtAddress, RunInFolder
from trainmon.runtime.directory.layout import PublishedRun, RunDirectory
from trainmon.runtime.inputs import variable

_ADDRESS = re.compile(r"https?://.*|[^\s/]+:\d+(/.*)?", re.IGNORECASE)
_NAMES_SHOWN = 8


def find_run(wanted: str | None, *, or_latest: bool = False) -> FoundRun:
    """By name, folder or address. By default the one live run, or with `or_latest` the last."""
    directory = RunDirectory()
    if wanted is None:
        return RunInFolder(_only_run(directory, or_latest))
    if published := PublishedRun.at(directory.folder(wanted)):
        return RunInFolder(published)
    runs = directory.published()
    if _ADDRESS.fullmatch(wanted.strip()):
        return _run_at(_url(wanted.strip()), runs)
    alike = [run for run in runs if _fold(wanted) in (_fold(run.owner.name), run.path.name)]
    if len(alike) == 1:
        return RunInFolder(alike[0])
    if alike:
        raise CommandError(f"{wanted!r} could be any of {_names(alike)}")
    live = [run for run in runs if run.state() == "live"]
    others = f"; live: {_names(live)}" if live else ""
    raise CommandError(f"there is no run named {wanted!r} in {directory.path}{others}")


def _only_run(directory: RunDirectory, or_latest: bool) -> PublishedRun:
    runs = directory.published()
    live = [run for run in runs if run.state() == "live"]
    if len(live) == 1:
        return live[0]
    if live:
        raise CommandError(f"{len(live)} runs are live, so name one: {_names(live)}")
    if or_latest and runs:
        return min(runs, key=PublishedRun.quiet_seconds)
    raise CommandError(f"there is no live run in {directory.path}; give a URL or set TRAINMON_DIR")


def _run_at(url: str, runs: list[PublishedRun]) -> FoundRun:
    """A run's own token goes only to the address that it published."""
    for run in map(RunInFolder, runs):
        is_there = run.url and _place(run.url) == _place(url) and not run.is_bound_elsewhere
        if is_there and run.state() == "live":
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
