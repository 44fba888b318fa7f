"""Gives the good checkpoint a name of its own before its file is deleted or written over.

A path that merely stayed would never be pruned: ModelCheckpoint forgets what it has deleted.
"""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from trainmon.integrations.attachment import Attachment
from trainmon.integrations.lightning_folder import duplicate
from trainmon.integrations.ownership import Found, is_same, newest_at

GOOD = "good"


class GoodFile:
    """Every rank keeps these books, and rank 0 alone changes files."""

    def __init__(
        self,
        attachment: Attachment[Any],
        trainer: Any,
        path_for: Callable[[str, int], str],
        remove: Callable[[str], None],
    ) -> None:
        self._session, self._safeguard = attachment.session, attachment.safeguard
        self._trainer, self._path_for, self._remove = trainer, path_for, remove
        self._may_link = False
        self._rescued: list[str] = []

    def begin(self, own: Sequence[Found], rescued: list[str], *, may_link: bool) -> None:
        """`own` are this run's checkpoints on rank 0, and `rescued` those of earlier rescues."""
        self._rescued, self._may_link = rescued, may_link
        if spared := self._safeguard.spared:
            found = newest_at(own, spared.step)
            if path := self._session.share(found and found.path):
                self._safeguard.locate(spared.step, _behind_link(path))
        if resumed := self._trainer.ckpt_path:
            self._safeguard.locate(self._trainer.global_step, _behind_link(str(resumed)))

    def rescue(self, doomed: Any) -> bool:
        """False if that is the good checkpoint's only file, and has to stay."""
        spared = self._safeguard.spared
        if not (spared and spared.path and is_same(spared.path, str(doomed))):
            return True
        path = self._path_for(GOOD, spared.step)
        if is_same(path, spared.path):
            return False
        try:
            if self._trainer.is_global_zero:
                duplicate(spared.path, path, may_link=self._may_link)
        except OSError as error:
            self._session.warn(f"could not keep the good checkpoint as {path}: {error}", "rescue")
            return False
        self._rescued.append(path)
        self._safeguard.locate(spared.step, path)
        return True

    def prune(self) -> None:
        """Deletes what was rescued for a doubt that has passed."""
        needed = {self._path_for(GOOD, each.step) for each in self._safeguard.needed}
        for path in [path for path in self._rescued if path not in needed]:
            self._rescued.remove(path)
            self._remove(path)


def _behind_link(path: str) -> str:
    """With save_last="link", last.ckpt will point elsewhere after the next save."""
    return str(Path(path).resolve()) if Path(path).is_symlink() else path
