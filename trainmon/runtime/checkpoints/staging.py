"""How a checkpoint enters and leaves the folder, so that a kill never leaves half of one.

As a rule it is written inside a scratch folder and renamed into place, and it leaves by a rename
before the first file goes. Where folders can't be renamed, it is written in place: the marker comes
last and goes first, and meanwhile a tag inside says that the folder is ours. Either way, nothing
reads what is incomplete, and the next save sweeps it away.
"""

import errno
import logging
import os
import shutil
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from trainmon.runtime.checkpoints import disk
from trainmon.runtime.checkpoints.marker import Entry, read_entry, write_marker

logger = logging.getLogger("trainmon")

# Some mounts rename only small folders, and so pass the probe.
_RENAME_REFUSED = (errno.EXDEV, errno.EMFILE, errno.ENOSYS, errno.ENOTSUP, errno.EPERM)

_in_use: set[str] = set()  # the real paths that saves of this process are writing to


class _Stage:
    """Where one checkpoint is written."""

    def __init__(self, root: Path, contents: Path, tag: Path) -> None:
        self.contents, self._root, self._tag = contents, root, tag
        self._key = os.path.realpath(root)

    def open(self) -> None:
        _in_use.add(self._key)
        self.contents.mkdir(parents=True)
        self._tag.touch()

    def check(self) -> None:
        # A writer may have recreated the folder after another job swept it away, but not the tag.
        if not self._tag.exists():
            raise RuntimeError(f"another process is saving to {self._root.parent} too")
        if all(path == self._tag for path in self.contents.iterdir()):
            raise ValueError("the writer put nothing into the folder that it was given")


class InScratch(_Stage):
    def __init__(self, wanted: Path) -> None:
        scratch = disk.new_scratch(wanted.parent)
        super().__init__(scratch, scratch / "contents", scratch / disk.MARKER)

    def publish(self, entry: Entry) -> Path:
        path = disk.unused(entry.path)
        write_marker(self.contents, replace(entry, path=path))
        try:
            self.contents.rename(path)
        except OSError as error:
            if error.errno not in _RENAME_REFUSED:
                raise
            return self._publish_a_copy(entry)
        disk.flush(path.parent)
        return path

    def close(self) -> None:
        shutil.rmtree(self._root, ignore_errors=True)
        _in_use.discard(self._key)

    def _publish_a_copy(self, entry: Entry) -> Path:
        (self.contents / disk.MARKER).unlink()
        copy = InPlace(entry.path)
        try:
            copy.open()
            _copy_into(copy.contents, self.contents)
            disk.flush_tree(copy.contents)
            return copy.publish(entry)
        finally:
            copy.close()


class InPlace(_Stage):
    def __init__(self, wanted: Path) -> None:
        path = disk.unused(wanted)
        super().__init__(path, path, disk.partial_tag(path))

    def publish(self, entry: Entry) -> Path:
        disk.flush(self._root)  # the files' names must be durable before the marker is
        write_marker(self._root, replace(entry, path=self._root))
        disk.flush(self._root.parent)
        return self._root

    def close(self) -> None:
        if self._key in _in_use:
            with suppress(OSError):  # the next save tries again
                _settle(self._root)
            _in_use.discard(self._key)


def can_rename_folders(folder: Path) -> bool:
    before, after = disk.new_scratch(folder), disk.new_scratch(folder)
    try:
        before.mkdir()
        (before / "probe").touch()  # a bucket mount may rename a folder only while it is empty
        with suppress(OSError):
            before.rename(after)
            return True
        return False
    finally:
        for path in (before, after):
            shutil.rmtree(path, ignore_errors=True)


def sweep(folder: Path) -> None:
    """Removes what killed saves have left."""
    for path in list(folder.glob(f"{disk.SCRATCH}*")):
        if os.path.realpath(path) not in _in_use:
            delete(path)
    for path in list(folder.glob("step-*")):
        if os.path.realpath(path) not in _in_use and not path.is_symlink():
            try:
                _settle(path)
            except OSError as error:
                logger.warning("could not delete %s: %s", path, error)


def delete(path: Path) -> None:
    if path.is_symlink():  # the user moved it elsewhere and left a link
        return
    try:
        try:
            # First, so that a process which still writes there can't publish half of its files.
            doomed = path.rename(disk.new_scratch(path.parent))
        except OSError:
            _delete_in_place(path)
        else:
            disk.flush(path.parent)
            _remove(doomed)
    except OSError as error:
        logger.warning("could not delete %s: %s", path, error)


def disown(entry: Entry) -> Path:
    """Like a user's `mv`, this leaves a marker that does not name its folder."""
    path = disk.unused(entry.path.with_name(f"{entry.path.name}.damaged"))
    try:
        entry.path.rename(path)
    except OSError:
        disk.partial_tag(entry.path).unlink(missing_ok=True)
        (entry.path / disk.MARKER).unlink()  # a bucket mount may not overwrite a file
        write_marker(entry.path, replace(entry, path=path))
        return entry.path
    disk.flush(path.parent)
    return path


def set_aside(entry: Entry) -> None:
    aside, scratch = replace(entry, is_aside=True), disk.new_scratch(entry.path.parent)
    try:
        scratch.mkdir()
        write_marker(scratch, aside)
        (scratch / disk.MARKER).replace(entry.path / disk.MARKER)
    except OSError:  # a bucket mount may neither rename nor overwrite a file
        (entry.path / disk.MARKER).unlink()
        write_marker(entry.path, aside)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _settle(path: Path) -> None:
    """Untags a tagged folder that is complete, and deletes one that is not."""
    tag = disk.partial_tag(path)
    if not os.path.lexists(tag):
        return
    if read_entry(path):
        tag.unlink()
    else:
        _delete_in_place(path)


def _delete_in_place(path: Path) -> None:
    if path.name.startswith(disk.SCRATCH):  # its name shows that it is ours
        _remove(path)
        return
    tag = disk.partial_tag(path)
    if not tag.exists():
        tag.touch()
    (path / disk.MARKER).unlink(missing_ok=True)
    disk.flush(path)
    for child in list(path.iterdir()):
        if child != tag:
            _remove(child)
    tag.unlink()
    with suppress(FileNotFoundError):  # in a bucket, a folder goes with its last file
        path.rmdir()


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink()


def _copy_into(target: Path, source: Path) -> None:
    """Unlike copytree, this sets no modes or times, which a bucket mount may refuse."""
    for path in source.iterdir():
        if path.is_dir() and not path.is_symlink():
            (target / path.name).mkdir()
            _copy_into(target / path.name, path)
        else:
            shutil.copyfile(path, target / path.name, follow_symlinks=False)
