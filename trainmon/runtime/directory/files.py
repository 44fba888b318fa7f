"""Small files that appear whole, and that are believed only if they belong to this user."""

import json
import os
import secrets
import stat
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

FORMAT = 1
OWNER_ONLY = 0o600
WORLD_READABLE = 0o644
DRAFTS = ".*.tmp"


def make_private_folder(path: Path) -> None:
    path.mkdir(0o700, parents=True, exist_ok=True)
    found = path.stat()
    _refuse_foreign(path, found)
    if found.st_mode & 0o077:
        path.chmod(0o700)


def make_public_folder(path: Path) -> None:
    """Open to every reader, whatever the umask. A folder that exists keeps its mode."""
    if not path.is_dir():
        path.mkdir(parents=True, exist_ok=True)
        path.chmod(0o755)


def create(path: Path, text: str) -> None:
    """Writes a file that is owner-only from its first moment, or raises FileExistsError."""
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, OWNER_ONLY)
    try:
        with os.fdopen(descriptor, "w", encoding="utf-8", errors="backslashreplace") as file:
            file.write(text)
    except OSError:
        path.unlink(missing_ok=True)
        raise


def replace(path: Path, text: str, mode: int = OWNER_ONLY) -> None:
    draft = _draft_of(path)
    create(draft, text)
    try:
        if mode != OWNER_ONLY:
            draft.chmod(mode)
        draft.replace(path)
    except OSError:
        draft.unlink(missing_ok=True)
        raise


def replace_durably(path: Path, data: memoryview) -> None:
    """Has the data on the disk before the name, so that a power cut leaves no empty file."""
    draft = _draft_of(path)
    try:
        with open(draft, "xb", opener=_owner_only) as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    except OSError:
        draft.unlink(missing_ok=True)
        raise


def append(path: Path, data: bytes | memoryview) -> None:
    """Adds all of `data` or, as far as the disk allows, none.

    The file is opened each time, because NFS shows other hosts only what came before a close.
    """
    with open(path, "ab", 0, opener=_owner_only) as file:
        size, rest = file.tell(), memoryview(data)
        try:
            while rest:
                rest = rest[file.write(rest) :]
        except OSError:
            file.truncate(size)
            raise


def read(path: Path) -> str:
    return read_bytes(path).decode()


def read_bytes(path: Path) -> bytes:
    with reading(path) as file:
        return file.read()


@contextmanager
def reading(path: Path) -> Iterator[BinaryIO]:
    # Opening a FIFO would wait for a writer, and reading a device might never end.
    without_waiting = getattr(os, "O_NONBLOCK", 0)
    with open(path, "rb", opener=lambda at, flags: os.open(at, flags | without_waiting)) as file:
        found = os.fstat(file.fileno())
        _refuse_foreign(path, found)
        if not stat.S_ISREG(found.st_mode):
            raise OSError(f"{path} is not a regular file")
        yield file


def encode(record: Mapping[str, Any]) -> str:
    return json.dumps({"format": FORMAT, **record}) + "\n"


def write_record(path: Path, record: Mapping[str, Any]) -> None:
    replace(path, encode(record))


def read_record(path: Path) -> dict[str, Any] | None:
    """None for a file that is missing, damaged, of another format or another user's."""
    try:
        record = json.loads(read(path))
    except (OSError, RecursionError, ValueError):
        return None
    return record if isinstance(record, dict) and record.pop("format", None) == FORMAT else None


def _draft_of(path: Path) -> Path:
    return path.with_name(DRAFTS.replace("*", secrets.token_hex(8)))


def _owner_only(path: str, flags: int) -> int:
    return os.open(path, flags, OWNER_ONLY)


def _refuse_foreign(path: Path, found: os.stat_result) -> None:
    if sys.platform != "win32" and found.st_uid != os.geteuid():
        raise PermissionError(f"{path} belongs to another user")
