"""A checkpoint folder, as the rest of trainmon uses it."""

import errno
import operator
import os
import re
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from contextlib import AbstractContextManager, suppress
from functools import partial
from pathlib import Path

from trainmon.runtime.checkpoints import claim, disk, retention, staging
from trainmon.runtime.checkpoints.advice import advice_for
from trainmon.runtime.checkpoints.draft import Draft
from trainmon.runtime.checkpoints.goal import Goal
from trainmon.runtime.checkpoints.marker import Entry, as_numbers, has_marker, read_entries
from trainmon.runtime.distributed.writers import Writers, gather_writers
from trainmon.runtime.futures import after, as_future
from trainmon.runtime.once import Once


class Folder:
    def __init__(self, path: Path, keep: int | None, goal: Goal | None) -> None:
        self.path, self.keep = path, keep
        self.goal = goal  # as given. Without one, `best` and pruning go by the markers' goal
        self._has_renamed = False
        self._warn = Once()

    def newest_first(self) -> list[Entry]:
        return read_entries(self.path)

    def latest(self) -> Entry | None:
        return retention.latest_of(self.newest_first())

    def best(self) -> Entry | None:
        entries = self.newest_first()
        return retention.best_of(entries, self.goal or retention.recorded_goal(entries))

    def save(
        self,
        step: int,
        writer: Callable[[Path], object],
        *,
        alone: bool,
        scalars: Mapping[str, object] | None,
        is_aside: bool = False,
        has_lost_ranks: Callable[[], bool] = bool,
    ) -> Path | Future[Path]:
        step, numbers = operator.index(step), self._read_scalars(scalars)
        path = self.path / f"step-{step:08d}"
        since, is_resumable = advice_for(self.path)
        numbers, is_aside = (numbers, is_aside) if is_resumable else ({}, True)
        entry = Entry(step, path, time.time_ns(), time.time(), numbers, self.goal, is_aside, since)
        writers = Writers() if alone else gather_writers(step, has_lost_ranks)
        draft = Draft(entry, self.keep, writers, self._can_rename)
        with draft.abandoned_on_error():
            upload = as_future(writer(draft.begin()))
        return after(upload, partial(draft.finish, upload)) if upload else draft.finish()

    def claimed(self) -> AbstractContextManager[str]:
        """Keeps other runs out while entered. Raises RuntimeError if a live one is here."""
        return claim.claimed(self.path)

    def check_writable(self) -> None:
        """Makes the folder, and raises OSError unless this process can write there."""
        probe = disk.new_scratch(self.path)  # so that a save sweeps it away after a kill
        try:
            disk.make_folder(self.path)
            probe.write_bytes(b"probe")
            with suppress(FileNotFoundError):  # a quicker rank may be saving, and sweeping
                disk.flush(probe)
                probe.unlink()
        except OSError as error:
            with suppress(OSError):
                probe.unlink()
            code, cause = _cause(self.path, error)
            raise OSError(code, f"can't save checkpoints in {self.path}: {cause}") from error

    def check_shared(self, name: str) -> None:
        """Raises unless this host comes to see a file that another has made here."""
        if not disk.appears(self.path / name):
            raise FileNotFoundError(
                f"{self.path} is not the folder that rank 0 saves to: all ranks must share it"
            )

    def unmarked(self) -> list[Path]:
        """Checkpoints that have lost their marker, as a copy does that leaves out hidden files."""
        return [
            path
            for path in sorted(self.path.glob("step-*"), reverse=True)
            if re.fullmatch(r"step-\d{8,}(\.\d+)?", path.name)
            if (path / "trainmon").is_dir() and not has_marker(path)
        ]

    def mark_damaged(self, entry: Entry) -> Path:
        """Sets a checkpoint apart, never to be chosen or pruned. Returns where it now lies."""
        return staging.disown(entry)

    def _can_rename(self) -> bool:
        self._has_renamed = self._has_renamed or staging.can_rename_folders(self.path)
        return self._has_renamed

    def _read_scalars(self, scalars: Mapping[str, object] | None) -> dict[str, float]:
        if scalars is None:
            return {}
        if not isinstance(scalars, Mapping):
            raise TypeError(f"scalars must be a dict of names and numbers, not {scalars!r:.80}")
        numbers = as_numbers(scalars)
        if self.goal and (wanted := self.goal.name) not in numbers:
            if scalars.get(wanted) is not None:
                self._warn(f"{wanted!r} is not one number, so this save can't be the best", "value")
            elif alike := [name for name in numbers if _letters(name) == _letters(wanted)]:
                self._warn(f"best= names {wanted!r}, but the scalar is spelled {alike[0]!r}")
        return numbers


def set_doubted_aside(folder: Path, since_step: int) -> None:
    """For a doubt that has proved right. Without a good checkpoint, they are all that there is."""
    entries = [entry for entry in read_entries(folder) if not entry.is_aside]
    doubted = [entry for entry in entries if entry.doubted_since == since_step]
    for entry in doubted if len(doubted) < len(entries) else ():
        staging.set_aside(entry)


def _letters(name: str) -> str:
    return re.sub(r"[\W_]", "", name).casefold()


def _cause(folder: Path, error: OSError) -> tuple[int | None, str]:
    """Where something is in the way, mkdir says only "File exists"."""
    for path in (folder, *folder.parents):
        with suppress(OSError):
            if os.path.lexists(path) and not path.is_dir():
                what = "a file, not a folder" if path.exists() else "a link that leads nowhere"
                return errno.ENOTDIR, f"{'it' if path == folder else path} is {what}"
    return error.errno, error.strerror or str(error)
