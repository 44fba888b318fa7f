"""Where things lie in the run directory, and how to read them. docs/scripting.md has the map."""

import hashlib
import os
import re
import shutil
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from random import SystemRandom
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
COMMANDS, REPLIES = "commands", "replies"
STACKS = "stacks-rank-*.txt"
TRACES = "profile-*.json.gz"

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
    return f"{readable}+{name_hash(name)}"


def name_hash(name: str) -> str:
    return hashlib.sha256(name.encode(errors="surrogatepass")).hexdigest()[:16]


def claim_path(folder: Path, number: int) -> Path:
    return folder / f"claim-{number}.json"


def claim_numbers(folder: Path) -> list[int]:
    matches = (re.fullmatch(r"claim-(\d+)\.json", name) for name in os.listdir(folder))  # noqa: PTH208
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

    def is_gone(self) -> bool:
        """After its end, a process may linger for Prometheus to see that."""
        state = self.state()
        may_linger = state == "ended" and self.owner.is_alive() is not False
        return state != "live" and not (may_linger and self.quiet_seconds() < SILENT_SECONDS)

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


def written_time(path: str) -> float | None:
    """Takes text, because over thousands of folders a Path for each would be most of the cost."""
    try:
        return os.stat(path).st_mtime  # noqa: PTH116
    except OSError:
        return None


def names_in(folder: Path | str) -> list[str]:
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

    def journal(self, run_id: str) -> Path:
        return self.journals / f"{folder_name(run_id)}.json"

    def published(self) -> list[PublishedRun]:
        return self._at(names_in(self.runs))

    def with_name_hash(self, start: str) -> list[PublishedRun]:
        """A folder's own name tells the hash of its run's, so no other folder is read."""
        return self._at(
            name
            for name in names_in(self.runs)
            if (name.partition("+")[2] or name_hash(name)).startswith(start)
        )

    def unfinished(self, *, ended_within_seconds: float = 0.0) -> list[PublishedRun]:
        """Those that have left no summary, or only lately. Each other one costs a single stat."""
        since = _file_system_time(self.runs) - ended_within_seconds
        return self._at(
            name
            for name in names_in(self.runs)
            if (written_time(f"{self.runs}/{name}/{SUMMARY}") or since) >= since
        )

    def prune(self, *, at_most: int | None = None) -> None:
        """Removes the targets of runs that were killed, and whatever has been idle for a month.

        With `at_most`, it looks for idle ones among that many folders and journals, drawn by lot.
        """
        for run in self._at(name.removesuffix(".json") for name in names_in(self.targets)):
            if run.is_gone():
                with suppress(OSError):
                    self.target(run.path).unlink()
        since = _file_system_time(self.runs) - KEEP_SECONDS
        for run in self._at(
            name
            for name in _some_of(names_in(self.runs), at_most)
            if (written_time(f"{self.runs}/{name}/{STATUS}") or since) <= since
        ):
            if run.is_gone() and KEEP_SECONDS < run.quiet_seconds() < float("inf"):
                with suppress(OSError):
                    self.remove(run)
        for name in _some_of(names_in(self.journals), at_most):
            is_old = (written_time(f"{self.journals}/{name}") or since) < since
            if is_old and RUN_ID.fullmatch(name.removesuffix(".json")):
                with suppress(OSError):
                    (self.journals / name).unlink()

    def remove(self, run: PublishedRun) -> None:
        """Only what trainmon wrote goes: someone may keep their checkpoints in runs/NAME too."""
        self.target(run.path).unlink(missing_ok=True)
        for name in (COMMANDS, REPLIES):
            shutil.rmtree(run.path / name, ignore_errors=True)
        for pattern in (files.DRAFTS, STACKS, TRACES, TOKEN, SIGN_IN, ADDRESS, STATUS, SUMMARY):
            for path in run.path.glob(pattern):
                path.unlink(missing_ok=True)
        claim_path(run.path, run.claim_number).unlink(missing_ok=True)
        with suppress(OSError):
            run.path.rmdir()

    def _at(self, folder_names: Iterable[str]) -> list[PublishedRun]:
        return [run for name in folder_names if (run := PublishedRun.at(self.runs / name))]


def _some_of(names: list[str], count: int | None) -> list[str]:
    # The system's generator, so as to leave the run's random state alone.
    return names if count is None else SystemRandom().sample(names, min(count, len(names)))
