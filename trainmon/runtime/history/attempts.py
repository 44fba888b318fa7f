"""Whose history lies where, and how the attempts of a run join into one.

An attempt is one process of a run, up to any rollback, and only that process appends to its folder.
Nothing here imports NumPy or pyarrow, so that the command starts quickly.
"""

import re
import shutil
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import asdict, dataclass, fields, replace
from itertools import chain, pairwise
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple

from trainmon.runtime.directory import files
from trainmon.runtime.directory.layout import RUN_ID, STATUS, RunDirectory, names_in
from trainmon.runtime.history.event_log import EVENTS, gap_event, read_events

ATTEMPT = "attempt.json"

_KEY = re.compile(r"([0-9a-f]{6,32})(?:\.(\d{1,9}))?")
_TYPES: dict[str, Any] = {
    **dict.fromkeys(("name", "process_id", "host"), str),
    "command": list,
    "started_timestamp_seconds": float,
    "first_step": int,
    **dict.fromkeys(("working_directory", "git_commit", "parent", "asked_name"), str | None),
}


@dataclass(frozen=True, kw_only=True)
class Attempt:
    path: Path
    name: str
    process_id: str
    host: str
    command: tuple[str, ...]
    working_directory: str | None = None
    git_commit: str | None = None
    started_timestamp_seconds: float
    first_step: int  # the steps that were done when it began
    parent: str | None = None  # the process_id of the attempt whose checkpoint it resumed from
    asked_name: str | None = None  # which another process may have held, so that `name` differs
    is_removed: bool = False  # and kept only because a run of another name is built on it

    @classmethod
    def at(cls, path: Path) -> "Attempt | None":
        record = files.read_record(path / ATTEMPT) or {}
        if not all(isinstance(record.get(key), kind) for key, kind in _TYPES.items()):
            return None
        record["command"] = tuple(map(str, record["command"]))
        return cls(path=path, **{key: record[key] for key in _STORED if key in record})

    def write(self) -> None:
        record = asdict(self)
        files.write_record(self.path / ATTEMPT, {key: record[key] for key in _STORED})

    @property
    def run_id(self) -> str:
        return self.path.parent.name

    @property
    def number(self) -> int:
        return int(self.path.name)

    def status(self) -> dict[str, Any] | None:
        status = (files.read_record(self.path / STATUS) or {}).get("status")
        return status if isinstance(status, dict) else None

    def last_step(self) -> int:
        """As of its last write."""
        step = (self.status() or {}).get("step")
        return step if isinstance(step, int) else self.first_step


_STORED = [field.name for field in fields(Attempt) if field.name != "path"]


class Part(NamedTuple):
    """What an attempt gives to the whole run. Its later steps were undone by a resume."""

    attempt: Attempt
    last_step: int | None


@dataclass(frozen=True)
class RunHistory:
    """A run as a table shows it. Experiments that began from one checkpoint share an id."""

    name: str
    family: tuple[Attempt, ...]  # all attempts with this id, under any name, oldest first

    @classmethod
    def of(cls, run_id: str, name: str) -> "RunHistory | None":
        return next((history for history in histories_of(run_id) if history.name == name), None)

    @property
    def attempts(self) -> tuple[Attempt, ...]:
        return tuple(a for a in self.family if a.name == self.name and not a.is_removed)

    @property
    def latest(self) -> Attempt:
        return self.attempts[-1]

    @property
    def run_id(self) -> str:
        return self.family[0].run_id

    @property
    def key(self) -> str:
        return f"{self.run_id}.{self.attempts[0].number}"

    def parts(self) -> list[Part]:
        """The attempts that led to the present weights, oldest first.

        A restart undoes nothing until it takes a step, so one that fails at once hides no curve.
        """
        own = self.attempts
        tip = next((a for a in reversed(own) if a.last_step() > a.first_step), own[-1])
        parts, cut = [Part(tip, None)], tip.first_step
        while parent := self._parent(child := parts[-1].attempt):
            cut = min(cut, child.first_step)
            parts.append(Part(parent, cut))
        return parts[::-1] + [Part(later, None) for later in own if later.number > tip.number]

    def events(self) -> list[dict[str, Any]]:
        """All that happened under this name, and to other names' attempts up to the branch."""
        return list(self.each_event())

    def each_event(self) -> Iterator[dict[str, Any]]:
        """For the training process, which can't spare the memory for all at once."""
        parts = self.parts()
        cuts = {part.attempt: part.last_step for part in parts} | dict.fromkeys(self.attempts)
        holes = {after.attempt: _hole(before, after.attempt) for before, after in pairwise(parts)}
        return (
            event | {"attempt": attempt.number}
            for attempt in self.family
            if attempt in cuts
            for event in chain(holes.get(attempt, ()), read_events(attempt.path / EVENTS))
            if (cut := cuts[attempt]) is None or (event["step"] <= cut and event["kind"] != "end")
        )

    def continuation(self) -> "RunHistory":
        """A restart that came while its predecessor still held the name goes on as NAME-2."""
        for history in reversed(_by_name(self.family)):
            is_renamed = history.latest.asked_name == self.name != history.name
            if is_renamed and any(part.attempt == self.latest for part in history.parts()):
                return history
        return self

    def remove(self) -> None:
        """Raises OSError, also where it can't tell what another attempt of the id is built on."""
        if unreadable := unreadable_attempts(self.latest.path.parent):
            raise OSError(f"{unreadable[0]} is damaged, or from a newer trainmon")
        others = [history for history in _by_name(self.family) if history.name != self.name]
        needed = {part.attempt for history in others for part in history.parts()}
        needed |= {attempt for history in others for attempt in history.attempts}
        if not needed:
            shutil.rmtree(self.latest.path.parent)
            return
        for attempt in self.family:
            if attempt not in needed:
                shutil.rmtree(attempt.path)
            elif attempt.name == self.name:
                replace(attempt, is_removed=True).write()

    def _parent(self, child: Attempt) -> Attempt | None:
        """Where the checkpoint's writer is not known, the latest attempt that may lead to it."""
        earlier = self.family[: bisect_left(self.family, child.number, key=attrgetter("number"))]
        writers = (a for a in reversed(earlier) if a.process_id == child.parent)
        others = (a for a in reversed(earlier) if a.first_step < child.first_step)
        alike = (a for a in others if child.parent is None or a.name == child.name)
        return next(chain(writers, alike), None)


def _hole(before: Part, after: Attempt) -> list[dict[str, Any]]:
    """The steps up to a checkpoint that its process never wrote, and so could not tell of."""
    written = before.attempt.last_step()
    if before.last_step is None or written >= before.last_step:
        return []
    return [gap_event(written + 1, before.last_step, after.started_timestamp_seconds)]


def history_folder() -> Path:
    return RunDirectory().path / "history"


def attempt_numbers(folder: Path) -> list[int]:
    return sorted(int(name) for name in names_in(folder) if re.fullmatch("[1-9][0-9]*", name))


def unreadable_attempts(folder: Path) -> list[Path]:
    paths = (folder / str(number) for number in attempt_numbers(folder))
    return [path for path in paths if (path / ATTEMPT).exists() and not Attempt.at(path)]


def run_ids() -> list[str]:
    return [name for name in names_in(history_folder()) if RUN_ID.fullmatch(name)]


def histories_of(run_id: str) -> list[RunHistory]:
    """The one that was started or resumed last comes last."""
    return histories_in(history_folder() / run_id) if RUN_ID.fullmatch(run_id) else []


def all_histories() -> list[RunHistory]:
    root = history_folder()
    return [history for run_id in run_ids() for history in histories_in(root / run_id)]


def histories_meant(wanted: str) -> list[RunHistory]:
    """By key, id or name. A name means its latest run, and an id may be cut short."""
    key = _KEY.fullmatch(wanted.strip().lower())
    if key and len(key[1]) == 32 and (found := _with_key(key[1], key[2])):
        return [found]
    latest = _latest_of_each_name()
    if wanted in latest:
        return [latest[wanted]]
    alike = [h for name, h in latest.items() if name.casefold() == wanted.strip().casefold()]
    if alike or not key:
        return alike
    ids = sorted(run_id for run_id in run_ids() if run_id.startswith(key[1]))
    return [found for run_id in ids if (found := _with_key(run_id, key[2]))]


def _latest_of_each_name() -> dict[str, RunHistory]:
    histories = sorted(all_histories(), key=lambda h: h.latest.started_timestamp_seconds)
    return {history.name: history for history in histories}


def _with_key(run_id: str, number: str | None) -> RunHistory | None:
    for history in reversed(histories_of(run_id)):
        if number is None or any(attempt.number == int(number) for attempt in history.attempts):
            return history
    return None


def histories_in(folder: Path) -> list[RunHistory]:
    found = (Attempt.at(folder / str(number)) for number in attempt_numbers(folder))
    return _by_name(tuple(filter(None, found)))


def _by_name(family: tuple[Attempt, ...]) -> list[RunHistory]:
    newest_first = dict.fromkeys(a.name for a in reversed(family) if not a.is_removed)
    return [RunHistory(name, family) for name in reversed(newest_first)]
