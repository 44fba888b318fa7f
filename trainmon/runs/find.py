"""Which run a command means."""

import re
from urllib.parse import urlsplit

from trainmon.runs.account import last_seen, run_by_key, run_id_of, run_of
from trainmon.runs.errors import CommandError
from trainmon.runs.found import FoundRun, LocalRun, RunAtAddress, RunInFolder
from trainmon.runtime.directory.layout import PublishedRun, RunDirectory
from trainmon.runtime.history.attempts import (
    RunHistory,
    histories_meant,
    history_folder,
    unreadable_attempts,
)
from trainmon.runtime.inputs import variable

_ADDRESS = re.compile(r"https?://.*|[^\s/]+:\d+(/.*)?", re.IGNORECASE)
_ID_PREFIX = re.compile("[0-9a-f]{6,32}")
_NAMES_SHOWN = 8


def find_run(wanted: str | None, *, or_latest: bool = False) -> FoundRun:
    """By name, key, id or address. By default the one live run, or with `or_latest` the last."""
    directory = RunDirectory()
    if wanted is None:
        return _only_run(directory, or_latest)
    if (published := PublishedRun.at(directory.folder(wanted))) and not _is_blank(published):
        return RunInFolder(published)
    if _ADDRESS.fullmatch(wanted.strip()) and not histories_meant(wanted):  # "seed:1" may be a name
        return _run_at(_url(wanted.strip()), _live(directory))
    return run_by_key(fold(wanted)) or _search(wanted, directory)


def find_local_run(wanted: str | None) -> LocalRun:
    run = find_run(wanted, or_latest=True)
    if isinstance(run, RunAtAddress):
        raise CommandError("an address leads to no run directory, so give a name or an id")
    return run


def find_history(wanted: str | None) -> RunHistory:
    run = find_local_run(wanted)
    seen = run.read()
    if seen is None and (earlier := histories_meant(run.name)):  # a restart is only starting
        return earlier[0]
    if seen and seen.history:
        is_named = wanted is not None and fold(wanted) == fold(run.name) and seen.state != "live"
        return seen.history.continuation() if is_named else seen.history
    if seen and (unreadable := unreadable_attempts(history_folder() / seen.status.run_id)):
        raise CommandError(f"{unreadable[-1]} is damaged, or from a newer trainmon")
    raise CommandError(
        f"{run.name} has no history: it was started with history=False or by an earlier "
        "trainmon, or has written none yet"
    )


def fold(name: str) -> str:
    return name.strip().casefold()


def _search(wanted: str, directory: RunDirectory) -> LocalRun:
    """Among the histories, and the runs that keep none."""
    histories, folders = histories_meant(wanted), directory.published()
    if exact := [history for history in histories if history.name == wanted]:
        return run_of(exact[0])
    alike = [run for run in folders if fold(wanted) in (fold(run.owner.name), run.path.name)]
    if not (alike or histories) and _ID_PREFIX.fullmatch(fold(wanted)):
        alike = [run for run in folders if (run_id_of(run) or "").startswith(fold(wanted))]
    if histories:
        alike = [run for run in alike if not _is_blank(run)]
    names = {run.owner.name for run in alike}  # the folder has the latest run of its name
    found = [*map(RunInFolder, alike), *(run_of(h) for h in histories if h.name not in names)]
    if len(found) == 1:
        return found[0]
    if found:
        choices = _names([run.name for run in found])
        raise CommandError(f"{wanted!r} could be any of {choices}; see `trainmon list --all`")
    live = [run.owner.name for run in _live(directory)]
    others = f"; live: {_names(live)}" if live else ""
    raise CommandError(f"there is no run named {wanted!r} in {directory.path}{others}")


def _is_blank(run: PublishedRun) -> bool:
    """Whether it is over and left no status, as after a power cut. Its history then knows more."""
    return run_id_of(run) is None and run.state() != "live"


def _only_run(directory: RunDirectory, or_latest: bool) -> LocalRun:
    live = _live(directory)
    if len(live) == 1:
        return RunInFolder(live[0])
    if live:
        names = _names([run.owner.name for run in live])
        raise CommandError(f"{len(live)} runs are live, so name one: {names}")
    if or_latest and (run := last_seen()):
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


def _names(names: list[str]) -> str:
    return ", ".join(map(repr, names[:_NAMES_SHOWN])) + (", ..." if names[_NAMES_SHOWN:] else "")
