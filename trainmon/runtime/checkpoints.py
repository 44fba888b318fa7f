"""A folder of checkpoints, each of which is there whole or not at all.

A checkpoint is written inside a scratch folder, flushed to disk, and only then renamed into place.
It leaves the same way, by a rename before the first file goes. So whenever the power fails, all
that is incomplete lies in scratch folders, which nothing reads and the next save removes.
"""

import errno
import itertools
import json
import logging
import operator
import os
import secrets
import shutil
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

from trainmon.runtime.distributed.writers import Writers, gather_writers
from trainmon.runtime.futures import after, as_future
from trainmon.runtime.inputs import NoFolderError, expand_home, is_url

logger = logging.getLogger("trainmon")

_FORMAT = 1
_MARKER = ".trainmon-checkpoint.json"
_SCRATCH = ".trainmon-partial-"

_scratch_in_use: set[str] = set()  # by any Checkpoints of this process


class Checkpoints:
    """Keeps the newest `keep` checkpoints in `folder`, or all of them with `keep=None`."""

    def __init__(self, folder: str | os.PathLike[str], keep: int | None = 3) -> None:
        if keep is True or (keep is not None and operator.index(keep) < 1):
            raise ValueError(f"keep must be at least 1, or None to keep all, not {keep}")
        if is_url(folder):
            raise NoFolderError(
                "Checkpoints: a folder is needed, not a URL. For a bucket, give where it is mounted"
            )
        self.folder = expand_home(folder).absolute()
        self._keep = keep

    def latest(self) -> Path | None:
        """The complete checkpoint that was saved last. After a rollback, not the highest step."""
        return next((entry.path for entry in _newest_first(self.folder)), None)

    def save(
        self, step: int, writer: Callable[[Path], object], *, alone: bool = False
    ) -> Path | Future[Path]:
        """Calls `writer` with an empty folder, publishes that folder and returns its final path.

        If `writer` returns a future, so does this, and publishing waits for it. Under
        torch.distributed every rank must call this, unless the one that does passes `alone=True`.
        """
        step = operator.index(step)
        draft = _Draft(self.folder, step, self._keep, Writers() if alone else gather_writers(step))
        with draft.abandoned_on_error():
            upload = as_future(writer(draft.begin()))
        return after(upload, partial(draft.finish, upload)) if upload else draft.finish()


class _Draft:
    """One checkpoint on its way into the folder. Only the leading rank renames or deletes."""

    def __init__(self, folder: Path, step: int, keep: int | None, writers: Writers) -> None:
        self._folder, self._step, self._keep, self._writers = folder, step, keep, writers
        self._scratch = _new_scratch(folder)
        self._order = 0

    @property
    def _contents(self) -> Path:
        return self._scratch / "contents"

    def begin(self) -> Path:
        self._scratch = self._folder / self._writers.broadcast("begin", self._create)
        if not self._contents.is_dir():
            raise FileNotFoundError(f"{self._folder} is not the folder that rank 0 saves to")
        return self._contents

    def finish(self, upload: Future[object] | None = None) -> Path:
        with self.abandoned_on_error():
            if upload:
                upload.result()
            self._writers.barrier("write")
            if self._writers.first_on_host:  # fsync reaches only its own host's cache
                _flush_tree(self._contents)
            self._writers.barrier("flush")
            name = self._writers.broadcast("publish", self._publish)
        self._writers.leave()
        return self._folder / name

    @contextmanager
    def abandoned_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            try:
                self._writers.fail(error)
            finally:
                if self._writers.leads:
                    self._remove_scratch()
            raise

    def _create(self) -> str:
        missing = [path for path in (self._folder, *self._folder.parents) if not path.exists()]
        self._folder.mkdir(parents=True, exist_ok=True)
        for path in missing:
            _flush(path.parent)
        for leftover in list(self._folder.glob(f"{_SCRATCH}*")):  # first, as the disk may be full
            if leftover.name not in _scratch_in_use:
                _delete(leftover)

        self._order = time.time_ns()
        for newest in _newest_first(self._folder)[:1]:
            self._order = max(self._order, newest.order + 1)  # hosts' clocks differ
            if self._step < newest.step:
                logger.warning(
                    "saving step %d, which will supersede the later %s", self._step, newest.path
                )
        _scratch_in_use.add(self._scratch.name)
        self._contents.mkdir(parents=True)
        (self._scratch / _MARKER).touch()
        return self._scratch.name

    def _publish(self) -> str:
        # A writer may have recreated the folder after another job swept it away, but not this file.
        if not (self._scratch / _MARKER).exists():
            raise RuntimeError(f"another process is saving to {self._folder} too")
        if not any(self._contents.iterdir()):
            raise ValueError("the writer put nothing into the folder that it was given")
        path = _unused_path(self._folder, self._step)
        marker = {"format": _FORMAT, "name": path.name, "step": self._step, "order": self._order}
        (self._contents / _MARKER).write_text(json.dumps(marker))
        _flush(self._contents / _MARKER)
        _flush(self._contents)
        self._contents.rename(path)
        _flush(self._folder)
        self._remove_scratch()
        self._prune(spare=path)
        return path.name

    def _prune(self, spare: Path) -> None:
        entries = _newest_first(self._folder)
        newest_of_step: dict[int, Path] = {}
        for entry in entries:
            newest_of_step.setdefault(entry.step, entry.path)
        kept = {spare, *itertools.islice(newest_of_step.values(), self._keep)}
        for entry in entries:
            if entry.path not in kept:
                _delete(entry.path)

    def _remove_scratch(self) -> None:
        shutil.rmtree(self._scratch, ignore_errors=True)
        _scratch_in_use.discard(self._scratch.name)


class _Entry(NamedTuple):
    order: int
    step: int
    path: Path


def _newest_first(folder: Path) -> list[_Entry]:
    entries = (_read_entry(path) for path in folder.glob("step-*"))
    return sorted(filter(None, entries), reverse=True)


def _read_entry(path: Path) -> _Entry | None:
    """None for what is not ours, and that includes a checkpoint copied or renamed to keep it."""
    try:
        marker = json.loads((path / _MARKER).read_bytes())
        if marker["format"] > _FORMAT:
            raise RuntimeError(f"{path} was written by a newer trainmon: upgrade to use it")
        entry = _Entry(int(marker["order"]), int(marker["step"]), path)
        return entry if marker["name"] == path.name else None
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (ValueError, KeyError, TypeError):
        logger.warning("ignoring %s, because its %s is damaged", path, _MARKER)
        return None


def _unused_path(folder: Path, step: int) -> Path:
    """No rename can replace a folder atomically, so a step's second copy gets another name."""
    suffixes = itertools.chain([""], (f".{copy}" for copy in itertools.count(2)))
    paths = (folder / f"step-{step:08d}{suffix}" for suffix in suffixes)
    return next(path for path in paths if not os.path.lexists(path))


def _new_scratch(folder: Path) -> Path:
    return folder / f"{_SCRATCH}{secrets.token_hex(8)}"


def _delete(path: Path) -> None:
    if path.is_symlink():  # the user moved it elsewhere and left a link
        return
    try:
        doomed = path.rename(_new_scratch(path.parent))
        _flush(path.parent)
        shutil.rmtree(doomed)
    except OSError as error:
        logger.warning("could not delete %s: %s", path, error)


def _flush_tree(folder: Path) -> None:
    for path in folder.rglob("*"):
        if not path.is_symlink():
            _flush(path)


def _flush(path: Path) -> None:
    windows = os.name == "nt"  # flushes no folders, and files only if they are open for writing
    if windows and path.is_dir():
        return
    descriptor = os.open(path, os.O_RDWR if windows else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # a file system without fsync
            raise
    finally:
        os.close(descriptor)
