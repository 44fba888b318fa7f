"""What `trainmon checkpoints` finds in a folder, and what it suggests when that is nothing."""

import os
import shlex
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainmon.core.status import json_numbers
from trainmon.runs.errors import CommandError
from trainmon.runs.find import find_run
from trainmon.runtime.checkpoints import Entry, Goal, retention
from trainmon.runtime.checkpoints.disk import MARKER
from trainmon.runtime.checkpoints.marker import read_entries
from trainmon.runtime.inputs import expand_home, is_url


@dataclass(frozen=True)
class Row:
    entry: Entry
    size_bytes: int
    is_latest: bool
    is_last_good: bool  # only where the latest may have diverged
    best_by: Goal | None  # on the best one only

    def to_json(self) -> dict[str, Any]:
        return {
            "step": self.entry.step,
            "path": str(self.entry.path),
            "timestamp_seconds": self.entry.timestamp_seconds,
            "size_bytes": self.size_bytes,
            "scalars": json_numbers(self.entry.scalars),
            "is_latest": self.is_latest,
            "is_last_good": self.is_last_good,
            "is_aside": self.entry.is_aside,
            "is_best": self.best_by is not None,
        }


def find_folder(typed: str) -> Path:
    if is_url(typed):
        raise CommandError(
            "a folder is needed, not a URL. For a bucket, give where it is mounted. "
            "To make a run save, use `trainmon checkpoint`"
        )
    path = expand_home(typed).absolute()
    try:
        os.scandir(path).close()  # a glob would pass over what it can't read in silence
    except FileNotFoundError:
        raise CommandError(f"there is no folder {path}{_hint_at_saving(typed)}") from None
    except NotADirectoryError:
        raise CommandError(f"{path} is not a folder") from None
    except OSError as error:
        raise CommandError(f"can't read {path}: {error.strerror}") from None
    return path


def read_rows(folder: Path) -> list[Row]:
    """Oldest first."""
    try:
        entries = read_entries(folder)
    except (OSError, RuntimeError) as error:
        raise CommandError(str(error)) from None
    latest, goal = retention.latest_of(entries), retention.recorded_goal(entries)
    best, good = retention.best_of(entries, goal), retention.good_of(entries)
    return [
        Row(
            entry,
            _size_bytes(entry.path),
            is_latest=entry is latest,
            is_last_good=entry is good and good is not latest,
            best_by=goal if entry is best else None,
        )
        for entry in reversed(entries)
    ]


def explain_empty(folder: Path, typed: str) -> str:
    if (folder / MARKER).exists():
        return f"{folder} is one checkpoint. Try {_command('checkpoints', folder.resolve().parent)}"
    words = f"no checkpoints in {folder}"
    with suppress(OSError):
        if marker := next(folder.glob(f"*/step-*/{MARKER}"), None):
            return f"{words}. Try {_command('checkpoints', marker.parent.parent)}"
    if any(not path.name.startswith(".") for path in folder.iterdir()):
        words += ": only those count that trainmon saved there, under the names that it gave them"
    return words + _hint_at_saving(typed)


def hint_at_listing(typed: str) -> str | None:
    """For `trainmon checkpoint`, where it was given a folder in place of a run."""
    if is_url(typed) or not (os.sep in typed or os.path.lexists(expand_home(typed))):
        return None
    return f"To list a folder's checkpoints, use {_command('checkpoints', typed)}"


def _hint_at_saving(typed: str) -> str:
    try:
        find_run(typed)
    except CommandError:
        return ""
    return f". To make the run of that name save, use {_command('checkpoint', typed)}"


def _command(name: str, argument: str | Path) -> str:
    return f"`trainmon {name} {shlex.quote(str(argument))}`"


def _size_bytes(folder: Path) -> int:
    total = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with suppress(OSError):  # a live run may be pruning it
                total += Path(parent, name).lstat().st_size
    return total
