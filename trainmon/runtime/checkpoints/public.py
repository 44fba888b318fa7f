"""What users hold of a checkpoint folder."""

import operator
import os
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from pathlib import Path

from trainmon.runtime.checkpoints.folder import Folder
from trainmon.runtime.checkpoints.goal import Goal
from trainmon.runtime.inputs import NoFolderError, expand_home, is_url


class Checkpoints:
    """Keeps the newest `keep` checkpoints in `folder`, or all of them with `keep=None`.

    With `best`, such as "min eval_loss" or "max accuracy", it also keeps the best by that scalar.
    """

    def __init__(
        self, folder: str | os.PathLike[str], keep: int | None = 3, best: str | None = None
    ) -> None:
        if keep is True or (keep is not None and operator.index(keep) < 1):
            raise ValueError(f"keep must be at least 1, or None to keep all, not {keep}")
        if is_url(folder):
            raise NoFolderError(
                "Checkpoints: a folder is needed, not a URL. For a bucket, give where it is mounted"
            )
        goal = None if best is None else Goal.parse(best)
        self._folder = Folder(expand_home(folder).absolute(), keep, goal)

    @property
    def folder(self) -> Path:
        return self._folder.path

    @folder.setter
    def folder(self, path: Path) -> None:
        self._folder = Folder(path, self._folder.keep, self._folder.goal)

    def latest(self) -> Path | None:
        """The complete checkpoint that was saved last. After a rollback, not the highest step."""
        entry = self._folder.latest()
        return entry.path if entry else None

    def best(self) -> Path | None:
        """The checkpoint with the best score. Without `best=`, by the goal it was saved under."""
        entry = self._folder.best()
        return entry.path if entry else None

    def save(
        self,
        step: int,
        writer: Callable[[Path], object],
        *,
        alone: bool = False,
        scalars: Mapping[str, object] | None = None,
    ) -> Path | Future[Path]:
        """Calls `writer` with an empty folder, publishes that folder and returns its final path.

        If `writer` returns a future, so does this, and publishing waits for it. Under
        torch.distributed every rank must call this, unless the one that does passes `alone=True`.
        Rank 0's `scalars` are recorded with the checkpoint, and `best` chooses by them.
        """
        return self._folder.save(step, writer, alone=alone, scalars=scalars)


def folder_of(checkpoints: Checkpoints | str | os.PathLike[str]) -> Folder:
    if isinstance(checkpoints, Checkpoints):
        return checkpoints._folder
    if not isinstance(checkpoints, str | os.PathLike):
        raise TypeError(
            f"checkpoints must be a folder or a trainmon.Checkpoints, not {checkpoints!r:.80}"
        )
    if not os.fspath(checkpoints).strip():
        raise NoFolderError("checkpoints: a folder is needed, and this name is blank")
    return Checkpoints(checkpoints)._folder
