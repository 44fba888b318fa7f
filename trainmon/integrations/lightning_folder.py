"""Lightning's folder of checkpoints, which may be a URL: what is in it, and how files get there."""

import os
import posixpath
import shutil
from collections.abc import Iterator
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any

import fsspec  # type: ignore[import-untyped]
from pydantic import ValidationError

from trainmon.integrations.attachment import Method
from trainmon.integrations.ownership import Found, Origin
from trainmon.integrations.tensor_files import read_outline

_DRAFT = ".trainmon-partial-"


def folder_of(trainer: Any) -> str:
    """Where trainmon's checkpoints go, once Lightning has set ModelCheckpoint up."""
    folder = getattr(trainer.checkpoint_callback, "dirpath", None)
    return str(folder or posixpath.join(trainer.default_root_dir, "checkpoints"))


def scan(trainer: Any, folder: str, *, strict: bool = False) -> tuple[list[Found], list[str]]:
    """The checkpoints that a fit can resume from, and the incomplete ones.

    It also covers other ModelCheckpoints' folders. Unless `strict`, it skips the unreadable.
    """
    places = {(folder, 0, ".ckpt")}
    for saver in trainer.checkpoint_callbacks:
        depth = (getattr(saver, "filename", None) or "").count("/")  # as in "{val/loss:.2f}"
        extension = getattr(saver, "FILE_EXTENSION", ".ckpt")
        places.add((str(getattr(saver, "dirpath", None) or folder), depth, extension))
    tolerance = nullcontext() if strict else suppress(OSError)
    paths: set[str] = set()
    for place in places:
        with tolerance:
            paths.update(_paths(*place))
    found, incomplete = [], []
    for path in sorted(paths):
        with tolerance:
            if (outline := _outline(path)) is None:
                incomplete.append(path)
            elif "lr_schedulers" in outline and isinstance(outline.get("global_step"), int):
                found.append(Found(path, outline["global_step"], _origin(outline)))
    return found, incomplete


def names_in(folder: str) -> list[str]:
    files, where = fsspec.url_to_fs(folder)
    paths = files.ls(where, detail=False, refresh=True) if files.isdir(where) else []
    return [posixpath.basename(path.rstrip("/")) for path in paths]


def write_whole(plain: Method, checkpoint: Any, path: Any, *args: Any, **kwargs: Any) -> None:
    """Lightning writes in TMPDIR, and from another file system it copies over the last file."""
    if "://" in str(path):  # a bucket shows an object only once it is whole
        plain(checkpoint, path, *args, **kwargs)
        return
    target = Path(path).expanduser()
    draft = target.with_name(_DRAFT + target.name)
    try:
        plain(checkpoint, str(draft), *args, **kwargs)
        if draft.exists():  # Lightning swallows a PermissionError
            shutil.move(draft, target)
    finally:
        with suppress(OSError):
            draft.unlink()


def duplicate(source: str, target: str, *, may_link: bool) -> None:
    """A hard link takes no time and no room, but would follow a file that is changed in place."""
    if may_link:
        with suppress(OSError):
            os.link(source, target)
            return
    files, where = fsspec.url_to_fs(target)
    if files.exists(where):  # what a kill has left, which may be a link to the source
        files.rm(where, recursive=True)
    files.copy(source, where, recursive=files.isdir(source))


def remove_drafts(folder: str) -> None:
    with suppress(OSError):
        for draft in list(Path(folder).glob(f"{_DRAFT}*.ckpt")):
            draft.unlink()


def _paths(folder: str, depth: int, extension: str) -> Iterator[str]:
    for name in names_in(folder):
        if name.startswith("."):  # a draft, or a tuner's temporary checkpoint
            continue
        if name.endswith(extension):
            yield posixpath.join(folder, name)
        elif depth:
            yield from _paths(posixpath.join(folder, name), depth - 1, extension)


def _outline(path: str) -> dict[str, Any] | None:
    files, where = fsspec.url_to_fs(path)
    if files.isdir(where):  # a sharded checkpoint, whose last file this is
        where = posixpath.join(where, "meta.pt")
    try:
        with files.open(where, "rb") as file:
            return read_outline(file)
    except FileNotFoundError:
        return None


def _origin(outline: dict[str, Any]) -> Origin:
    """A subclass of the callback has its state under another name."""
    with suppress(ValidationError, AttributeError):
        for state in outline.get("callbacks", {}).values():
            if isinstance(state, dict) and state.keys() >= {"run_id", "format_version"}:
                return Origin.model_validate(state)
    return Origin()
