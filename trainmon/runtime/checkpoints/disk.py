"""The names that trainmon uses in a checkpoint folder, and making files durable."""

import errno
import itertools
import os
import secrets
from pathlib import Path

from trainmon.runtime.distributed.store import poll

APPEARING_SECONDS = 10.0
MARKER = ".trainmon-checkpoint.json"
SCRATCH = ".trainmon-partial-"


def new_scratch(folder: Path) -> Path:
    return folder / f"{SCRATCH}{secrets.token_hex(8)}"


def partial_tag(path: Path) -> Path:
    """The file that shows `path` to be ours while it has no marker. It does not fit a copy."""
    return path / f"{SCRATCH}{path.name}"


def unused(path: Path) -> Path:
    """No rename can replace a folder atomically, so a second copy gets another name."""
    suffixes = itertools.chain([""], (f".{copy}" for copy in itertools.count(2)))
    paths = (path.with_name(path.name + suffix) for suffix in suffixes)
    return next(path for path in paths if not os.path.lexists(path))


def make_folder(folder: Path) -> None:
    missing = [path for path in (folder, *folder.parents) if not path.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    for path in missing:
        flush(path.parent)


def flush_tree(folder: Path) -> None:
    for path in folder.rglob("*"):
        if not path.is_symlink():
            flush(path)


def flush(path: Path) -> None:
    windows = os.name == "nt"  # flushes no folders, and files only if they are open for writing
    if windows and path.is_dir():
        return
    descriptor = os.open(path, os.O_RDWR if windows else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS):  # a mount without fsync
            raise
    finally:
        os.close(descriptor)


def appears(path: Path) -> bool:
    """NFS may take a while to show what another host has made."""
    return poll(path.exists, APPEARING_SECONDS)
