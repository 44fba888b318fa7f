"""Keeps two live runs from sharing a folder.

A run writes a claim that says who it is, and holds the folder if it then sees no other. Whether an
earlier claim's run is alive shows by its pid on the same host, and by its heartbeat from elsewhere.
No lock is used, because Lustre and bucket mounts may grant one to each host. No two clocks are
compared. Each beat is an empty file of a new name, because a bucket mount may refuse to overwrite a
file, or show its old contents for minutes.
"""

import json
import logging
import os
import secrets
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, fields
from pathlib import Path

from trainmon.runtime.checkpoints import disk
from trainmon.runtime.directory.owner import Owner
from trainmon.runtime.inputs import variable
from trainmon.runtime.terminal.text import printable
from trainmon.runtime.ticker import Ticker

logger = logging.getLogger("trainmon")

BEAT_SECONDS = 2.0
SILENCE_SECONDS = 15.0  # without a beat, after which a run elsewhere counts as dead

_POLL_SECONDS = 0.1
_PREFIX = ".trainmon-claim-"

_ours: dict[str, "_Claim"] = {}  # by the name of the claim's file


class InUseError(RuntimeError):
    pass


@contextmanager
def claimed(folder: Path) -> Iterator[str]:
    """Yields the name of the claim's file."""
    disk.make_folder(folder)
    claim = _Claim(folder)
    try:
        _ours[claim.path.name] = claim
        claim.acquire()
        with Ticker("checkpoint folder's heartbeat", BEAT_SECONDS, claim.beat):
            yield claim.path.name
    finally:
        if claim.owner.pid == os.getpid():  # a forked child may leave its parent's `with` too
            claim.release()


def confirm(folder: Path) -> None:
    """Raises if this process claimed `folder`, and another run has since taken it for dead."""
    for claim in list(_ours.values()):
        is_holder = claim.is_held and claim.owner.pid == os.getpid()
        if is_holder and _is_same(claim.folder, folder):
            claim.confirm()


class _Claim:
    def __init__(self, folder: Path) -> None:
        self.folder, self.is_held = folder, False
        # The folder's path stands for the run's name, to tell the folder from a copy of it.
        self.owner = Owner.this_process(os.path.realpath(folder), variable("SLURM_JOB_ID"))
        self.path = folder / f"{_PREFIX}{self.owner.process_id}"
        self._beats = 0
        self._successor: str | None = None
        self._writing = threading.Lock()  # the heartbeat and a save may both restore the claim

    def acquire(self) -> None:
        while True:
            self._outwait_others()
            self._write()
            if not self._others():
                self.is_held = True
                return
            self.path.unlink(missing_ok=True)  # two came at once, so each tries again in its time
            time.sleep(secrets.randbelow(100) / 100 * _POLL_SECONDS)

    def confirm(self) -> None:
        with self._writing:
            if self.is_held and not self._successor and not self.path.exists():
                if others := self._others():
                    self._successor = _describe(_read_owner(others[0]))
                else:  # someone emptied the folder
                    self._write()
        if self._successor:
            raise RuntimeError(
                f"{self._successor} has taken over {self.folder}, because this run showed no sign "
                "of life for a while. This run saves there no more"
            )

    def beat(self) -> None:
        with suppress(FileNotFoundError):  # someone deleted the folder, and a save remakes it
            self.confirm()
            self._beat_file(self._beats + 1).touch()
            self._beat_file(self._beats).unlink(missing_ok=True)
            self._beats += 1

    def release(self) -> None:
        self.is_held = False
        _ours.pop(self.path.name, None)
        with suppress(OSError):  # the next run clears it away
            _remove(self.path)

    def _outwait_others(self) -> None:
        """Removes the claims of dead runs, and raises for a live one."""
        for path in self._others():
            beats, deadline = _beats_of(path), time.monotonic() + SILENCE_SECONDS
            is_announced = False
            while path in self._others():
                owner = _read_owner(path)
                is_alive = self._is_alive(owner, path) if owner else None
                if is_alive or _beats_of(path) - beats:
                    raise InUseError(
                        f"{self.folder} is in use by {_describe(owner)}. "
                        "Give each run a checkpoint folder of its own, or stop that one"
                    )
                if is_alive is False or time.monotonic() > deadline:
                    _remove(path)
                    break
                if owner and not is_announced:
                    is_announced = True
                    logger.warning(
                        "waiting up to %g s to see whether %s still uses %s",
                        SILENCE_SECONDS,
                        _describe(owner),
                        printable(str(self.folder)),
                    )
                time.sleep(_POLL_SECONDS)

    def _is_alive(self, owner: Owner, path: Path) -> bool | None:
        """Whether that run still uses this folder. None where only its heartbeat can tell."""
        if self.owner.is_requeue_of(owner):
            return False
        if not (is_alive := owner.is_alive()):
            return is_alive
        if owner.pid == os.getpid() and path.name not in _ours:  # as after an exec
            return False
        return _is_same(Path(owner.name), self.folder) or None

    def _others(self) -> list[Path]:
        claims = self.folder.glob(f"{_PREFIX}*")
        return [path for path in claims if path != self.path and not path.suffix]

    def _write(self) -> None:
        self.path.write_text(json.dumps(asdict(self.owner)))

    def _beat_file(self, number: int) -> Path:
        return self.path.with_suffix(f".{number}")


def _beats_of(claim: Path) -> set[Path]:
    return set(claim.parent.glob(f"{claim.name}.*"))


def _remove(claim: Path) -> None:
    for path in (*_beats_of(claim), claim):
        path.unlink(missing_ok=True)


def _read_owner(claim: Path) -> Owner | None:
    """None while the claim is still being written, and for one that is damaged."""
    try:
        record = json.loads(claim.read_bytes())
        return Owner(**{field.name: record[field.name] for field in fields(Owner)})
    except (OSError, ValueError, KeyError, TypeError):
        return None


def _describe(owner: Owner | None) -> str:
    return printable(f"another run (pid {owner.pid} on {owner.host})") if owner else "another run"


def _is_same(one: Path, other: Path) -> bool:
    try:
        return one.samefile(other)
    except OSError:
        return False
