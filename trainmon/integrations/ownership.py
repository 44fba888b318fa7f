"""Which of a folder's checkpoints belong to the run that uses it now, and in what order.

Names and file times can't tell, since folders are reused, copied and rolled back. So a run leaves
a claim in the folder as it begins, and every checkpoint holds its run's id and a save number that
counts up through the folder's life. Nothing is recorded after a save, so no kill can lose a record.
"""

import logging
import os
import posixpath
import secrets
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import PurePath
from typing import Any

import fsspec  # type: ignore[import-untyped]
from pydantic import AliasPath, BaseModel, Field, ValidationError

from trainmon.core.state import Stored
from trainmon.integrations.attachment import Attachment

logger = logging.getLogger("trainmon")

_CLAIM = "_trainmon.json"  # the Trainer's push_to_hub leaves out names that begin so
_FORMAT = 1


class Origin(BaseModel):
    """What trainmon's state inside a checkpoint says of it. Older checkpoints say less."""

    run_id: str | None = None
    save_number: int = 0
    is_resumable: bool = True  # false for a requested save of a run that had diverged
    timestamp_seconds: float = Field(
        default=0, validation_alias=AliasPath("history", "timestamp_seconds")
    )
    world_size: int | None = Field(default=None, validation_alias=AliasPath("place", "world_size"))


@dataclass(frozen=True)
class Found:
    """A complete checkpoint."""

    path: str
    step: int
    origin: Origin

    @property
    def name(self) -> str:
        return PurePath(self.path).name

    @property
    def order(self) -> tuple[int, float, int, str]:
        return self.origin.save_number, self.origin.timestamp_seconds, self.step, self.path


class _Versioned(Stored):
    format: int


class Claim(_Versioned):
    run_id: str
    run_name: str
    timestamp_seconds: float
    save_number: int  # above that of every earlier save
    # The checkpoint that the run went on from. It may predate trainmon, or follow a rollback.
    # Once the run has stopped as diverged, it is the good checkpoint.
    resumed_name: str | None
    resumed_step: int


def read_claim(folder: str) -> Claim | None:
    path = posixpath.join(folder, _CLAIM)
    files, where = fsspec.url_to_fs(path)
    try:
        text = files.cat_file(where)
        if _Versioned.model_validate_json(text).format > _FORMAT:
            raise RuntimeError(f"{path} was written by a newer trainmon: upgrade to use it")
        return Claim.model_validate_json(text)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except ValidationError:
        logger.warning("ignoring %s, which is damaged", path)
        return None


def of_run(found: Iterable[Found], claim: Claim | None) -> list[Found]:
    """The claiming run's checkpoints, oldest first. With no claim, the last saving run's."""
    if claim:
        found = [_as_claimed(each, claim) for each in found]
    ordered = sorted(found, key=lambda each: each.order)
    run_id = claim.run_id if claim else ordered and ordered[-1].origin.run_id
    return [each for each in ordered if each.origin.run_id == run_id and each.origin.is_resumable]


def newest_at(own: Sequence[Found], step: int) -> Found | None:
    return next((each for each in reversed(own) if each.step == step), None)


def _as_claimed(found: Found, claim: Claim) -> Found:
    is_resumed = (found.name, found.step) == (claim.resumed_name, claim.resumed_step)
    if not is_resumed or found.origin.save_number > claim.save_number:
        return found
    adopted = {"run_id": claim.run_id, "save_number": claim.save_number}
    return replace(found, origin=found.origin.model_copy(update=adopted))


def explain(chosen: str | None, others: Sequence[str], incomplete: Iterable[str]) -> None:
    """Says what `latest()` has passed over, where a user may have expected it to be taken."""
    for path in incomplete:
        logger.warning("not resuming from %s, which is incomplete or damaged", path)
    if others and not chosen:
        logger.warning(
            "starting afresh: this run has no complete checkpoint, and %s is another run's. "
            "To go on from that one, pass its path",
            others[-1],
        )


class Claimant:
    """A live run's hold on its folder. Only ranks that write checkpoints have one."""

    def __init__(
        self, attachment: Attachment[Any], folder: str, found: Sequence[Found], resumed: str | None
    ) -> None:
        self._folder, self._warn = folder, attachment.session.warn
        self._save_number = max((each.origin.save_number for each in found), default=0) + 1
        here = next((each for each in found if resumed and is_same(each.path, resumed)), None)
        self.claim = Claim(
            format=_FORMAT,
            run_id=attachment.session.run_id,
            run_name=attachment.name,
            timestamp_seconds=time.time(),
            save_number=self._save_number,
            resumed_name=here.name if here else None,
            resumed_step=here.step if here else 0,
        )
        self._is_written = self._write()

    def stamp(self) -> dict[str, int]:
        """What the save that begins now adds to trainmon's state."""
        self._is_written = self._is_written or self._write()
        self._save_number += 1
        return {"save_number": self._save_number}

    def fall_back_to(self, good: Found) -> None:
        """Makes an earlier checkpoint the one that a resume picks."""
        self._save_number += 1
        place = {"resumed_name": good.name, "resumed_step": good.step}
        self.claim = self.claim.model_copy(update={"save_number": self._save_number, **place})
        self._is_written = self._write()

    def _write(self) -> bool:
        files, where = fsspec.url_to_fs(self._folder)
        draft = posixpath.join(where, f"{_CLAIM}.{secrets.token_hex(4)}")
        try:
            files.makedirs(where, exist_ok=True)
            files.pipe_file(draft, self.claim.model_dump_json().encode())
            files.mv(draft, posixpath.join(where, _CLAIM))
        except OSError as error:
            self._warn(f"could not write to {self._folder}, so saves may fail: {error}", "claim")
            with suppress(OSError):
                files.rm_file(draft)
            return False
        return True


def is_same(path: str, other: str) -> bool:
    return os.path.realpath(path) == os.path.realpath(other)
