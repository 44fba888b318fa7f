"""Where things lie in the run directory, and how to read them. docs/command.md has the map."""

import hashlib
import os
import re
import shutil
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import platformdirs

from trainmon.runtime.directory import files
from trainmon.runtime.directory.owner import Owner
from trainmon.runtime.inputs import expand_home, variable

# "silent" is a run on another host with no heartbeat: killed, frozen or cut off.
RunState = Literal["live", "ended", "killed", "silent"]

SILENT_SECONDS = 60
KEEP_SECONDS = 30 * 86400
RUN_ID = re.compile("[0-9a-f]{32}")

STATUS, ADDRESS, TOKEN, SUMMARY = "status.json", "address.json", "token", "summary.json"
SIGN_IN = ".open.html"  # left by `trainmon open`; it holds the token

# Lower case, and none of Windows' device names, so that it is one folder on every file system.
_PLAIN_NAME = re.compile(r"(?!(con|prn|aux|nul|com\d|lpt\d)(\.|$))[a-z0-9][a-z0-9_.-]{0,79}(?<!\.)")


def custom_directory() -> Path | None:
    if not (setting := variable("TRAINMON_DIR")):
        return None
    path = expand_home(setting)
    with suppress(OSError):  # the working directory has been deleted
        path = path.absolute()
    return path


def folder_name(name: str) -> str:
    """A plain name is its own folder. Any other gets a "+", which no plain name has, and a hash."""
    if _PLAIN_NAME.fullmatch(name):
        return name
    readable = "-".join(re.findall("[a-z0-9]+", name.lower()))[:40] or "run"
    return f"{readable}+{hashlib.sha256(name.encode(errors='surrogatepass')).hexdigest()[:16]}"


def claim_path(folder: Path, number: int) -> Path:
    return folder / f"claim-{number}.json"


def claim_numbers(folder: Path) -> list[int]:
    matches = (re.fullmatch(r"claim-(\d+)\.json", path.name) for path in folder.iterdir())
    return sorted(int(match[1]) for match in matches if match)


@dataclass(frozen=True)
class PublishedRun:
    """A run's folder, seen through one claim. Files of any other process count as missing."""

    path: Path
    claim_number: int
    owner: Owner

    @classmethod
    def at(cls, path: Path) -> "PublishedRun | None":
        try:
            number = max(claim_numbers(path))
            return cls(path, number, Owner(**files.read_record(claim_path(path, number)) or {}))
        except (OSError, TypeError, ValueError):
            return None

    def read(self, file_name: str) -> dict[str, Any] | None:
        record = files.read_record(self.path / file_name)
        return record if record and record.get("process_id") == self.owner.process_id else None

    def state(self) -> RunState:
        # In this order, a run that ends and exits between the two looks is not taken for killed.
        is_alive = self.owner.is_alive()
        if self.read(SUMMARY):
            return "ended"
        if is_alive is None:
            return "live" if self.quiet_seconds() < SILENT_SECONDS else "silent"
        return "live" if is_alive else "killed"

    def is_replaced(self) -> bool:
        """Whether a later process has taken the name."""
        latest = PublishedRun.at(self.path)
        return latest is not None and latest.owner != self.owner

    def quiet_seconds(self) -> float:
        return quiet_seconds(self.path / STATUS, claim_path(self.path, self.claim_number))


def quiet_seconds(*paths: Path) -> float:
    """How long ago any of these files of one run was written. Infinite if there is none."""
    written = -float("inf")
    for path in paths:
        with suppress(OSError):
            written = max(written, path.stat().st_mtime)
    return max(0.0, _file_system_time(paths[0].parent.parent) - written)


def _written(path: str) -> float:
    """Infinite for a file that is missing."""
    try:
        return os.stat(path).st_mtime  # noqa: PTH116 (a Path would be most of the cost)
    except OSError:
        return float("inf")


def _names_in(folder: Path) -> list[str]:
    try:
        return sorted(os.listdir(folder))  # noqa: PTH208
    except OSError:
        return []


def _file_system_time(folder: Path) -> float:
    """A file server stamps files by its own clock, which may be far from this host's."""
    try:
        os.utime(folder)
        return folder.stat().st_mtime
    except OSError:
        return time.time()


class RunDirectory:
    def __init__(self) -> None:
        self.path = custom_directory() or platformdirs.user_state_path("trainmon", appauthor=False)
        self.runs = self.path / "runs"
        self.targets = self.path / "targets"
        self.journals = self.path / "journals"

    def folder(self, name: str) -> Path:
        return self.runs / folder_name(name)

    def target(self, folder: Path) -> Path:
        return self.targets / f"{folder.name}.json"

    def published(self) -> list[PublishedRun]:
        return [run for path in sorted(self.runs.glob("*")) if (run := PublishedRun.at(path))]

    def unfinished(self, *, ended_within_seconds: float = 0.0) -> list[PublishedRun]:
        """Those that have left no summary, or only lately. Each other one costs a single stat."""
        since = _file_system_time(self.runs) - ended_within_seconds
        paths = (
            self.runs / name
            for name in _names_in(self.runs)
            if not _written(f"{self.runs}/{name}/{SUMMARY}") < since
        )
        return [run for path in paths if (run := PublishedRun.at(path))]

    def prune(self) -> None:
        """Removes the targets of runs that were killed, and whatever has been idle for a month."""
        for run in self.published():
            with suppress(OSError):
                state = run.state()
                may_linger = state == "ended" and run.owner.is_alive() is not False
                if state != "live" and not (may_linger and run.quiet_seconds() < SILENT_SECONDS):
                    self.target(run.path).unlink(missing_ok=True)
                    if KEEP_SECONDS < run.quiet_seconds() < float("inf"):
                        shutil.rmtree(run.path)
        for journal in self.journals.glob("*.json"):
            with suppress(OSError):
                is_old = time.time() - journal.stat().st_mtime > KEEP_SECONDS
                if is_old and RUN_ID.fullmatch(journal.stem):
                    journal.unlink()
