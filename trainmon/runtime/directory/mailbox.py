"""Commands through files, for whoever shares the run directory but can't reach the port.

A sender leaves `commands/ID.json`. Only one of the two can delete that file: the run, which then
obeys it and keeps `replies/ID.json` up to date, or the sender, who thereby withdraws it.
"""

import secrets
import time
from collections import deque
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from trainmon.core.requests import (
    MAX_REMEMBERED,
    Request,
    Requests,
    RunEndedError,
    TooManyRequestsError,
)
from trainmon.runtime.directory import files
from trainmon.runtime.directory.layout import COMMANDS, REPLIES


@dataclass(frozen=True)
class Letter:
    """The sender's side of one command."""

    folder: Path
    file_name: str

    @classmethod
    def send(
        cls, folder: Path, process_id: str, action: str, parameters: Mapping[str, Any]
    ) -> "Letter":
        letter = cls(folder, f"{time.time_ns()}-{secrets.token_hex(4)}.json")  # sorts by age
        files.make_private_folder(folder / COMMANDS)
        changes = dict(parameters)
        save = changes.pop("save", True)  # the file format has a key of its own for this one
        command = {"process_id": process_id, "action": action, "save": save, "changes": changes}
        files.write_record(folder / COMMANDS / letter.file_name, command)
        return letter

    def reply(self) -> dict[str, Any] | None:
        return files.read_record(self.folder / REPLIES / self.file_name)

    def withdraw(self) -> bool:
        """False if the run has taken the command already."""
        return _take(self.folder / COMMANDS / self.file_name)


class Mailbox:
    """The run's side."""

    def __init__(self, folder: Path, process_id: str) -> None:
        self._folder, self._process_id = folder, process_id
        self._open: dict[str, Request] = {}  # by file name
        self._replied: dict[str, Request] = {}
        self._finished: deque[str] = deque()

    def serve(self, requests: Requests) -> None:
        for path in sorted((self._folder / COMMANDS).glob("*.json")):
            command = files.read_record(path)
            if command and command.get("process_id") == self._process_id and _take(path):
                self._open[path.name] = _submit(command, requests)
        for file_name, request in list(self._open.items()):
            self._reply(file_name, requests.get(request.id) or request)
        while len(self._finished) > MAX_REMEMBERED:
            _take(self._folder / REPLIES / self._finished.popleft())

    def _reply(self, file_name: str, request: Request) -> None:
        if self._replied.get(file_name) != request:
            files.make_private_folder(self._folder / REPLIES)
            files.write_record(self._folder / REPLIES / file_name, asdict(request))
            self._replied[file_name] = request
        if not request.is_open:
            del self._open[file_name], self._replied[file_name]
            self._finished.append(file_name)


def _submit(command: Mapping[str, Any], requests: Requests) -> Request:
    action = str(command.get("action"))
    unsaved = {"save": False} if command.get("save") is False else {}
    try:
        return requests.submit(action, {**command.get("changes", {}), **unsaved})
    except (TypeError, ValueError, RunEndedError, TooManyRequestsError) as error:
        return Request(secrets.token_hex(8), action, "failed", error=str(error))


def _take(path: Path) -> bool:
    try:
        path.unlink()
    except FileNotFoundError:
        return False
    return True
