"""The one writer of an attempt's folder. A call that raises OSError may be tried again."""

import itertools
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from trainmon.core.status import Status
from trainmon.runtime.directory import files
from trainmon.runtime.directory.layout import STATUS
from trainmon.runtime.history import arrow
from trainmon.runtime.history.attempts import ATTEMPT, Attempt, attempt_numbers, histories_in
from trainmon.runtime.history.backlog import Stretches
from trainmon.runtime.history.cap import Cap
from trainmon.runtime.history.event_log import EVENTS, append_events
from trainmon.runtime.history.segments import Contents, log_name, seal

# A reader takes in the whole log, so it is sealed at the first of these.
LOG_BYTES = 4 * 2**20
LOG_APPENDS = 300


class Writer:
    def __init__(self) -> None:
        self._attempt: Attempt | None = None
        self._log: Path | None = None
        self._bytes = self._appends = 0  # since the last seal
        self._has_sealed_earlier = False
        self._cap = Cap()

    def open(self, attempt: Attempt) -> bool:
        """Takes the next number in the folder that `attempt.path` names, which is the run's.

        A state that is loaded inside the `with` brings another id, and the folder moves there.
        Tells whether the folder is new.
        """
        run_folder, old = attempt.path, self._attempt
        if old and not (old.path / ATTEMPT).exists():  # the run directory was deleted
            old = self._log = None
        path = old.path if old and old.path.parent == run_folder else _claim_number(run_folder)
        if old and old.path != path:
            for file in old.path.iterdir():
                file.replace(path / file.name)
            self._log, self._has_sealed_earlier = None, False
            with suppress(OSError):
                old.path.rmdir()
                old.path.parent.rmdir()
        if (placed := replace(attempt, path=path)) != old:
            try:
                placed.write()
            except OSError:
                with suppress(OSError):
                    path.rmdir()  # or a full disk would gain an empty folder with each try
                raise
            self._attempt = placed
        return old is None

    def leave(self) -> None:
        """The next `open` begins another attempt."""
        self._attempt, self._log, self._has_sealed_earlier = None, None, False
        self._bytes = self._appends = 0

    def append_values(self, series: Mapping[str, Stretches]) -> None:
        data, log, self._log = arrow.encode_backlog(series), self._log, None
        if log is None:  # also after a failure, which may have left a torn end
            log = self._folder / log_name(Contents.of(self._folder).next_log)
            try:
                files.append(log, arrow.LOG_HEADER + data)
            except OSError:
                log.unlink(missing_ok=True)
                raise
        else:
            files.append(log, data)
        self._log = log
        self._bytes += len(data)
        self._appends += 1

    def append_events(self, events: Sequence[Mapping[str, Any]]) -> None:
        self._bytes += append_events(self._folder / EVENTS, events)

    def write_status(self, status: Status) -> None:
        files.write_record(self._folder / STATUS, {"status": status.to_json()})

    def tidy(self) -> None:
        """Seals what is due, also what earlier attempts left, and keeps the run within its cap."""
        assert self._attempt
        is_due = self._bytes >= LOG_BYTES or self._appends >= LOG_APPENDS
        if self._has_sealed_earlier and not is_due:
            return
        # A name has one live process, so nobody writes to the earlier attempts of this one.
        histories = histories_in(self._folder.parent)
        attempts = next((h.attempts for h in histories if h.name == self._attempt.name), ())
        earlier = [attempt.path for attempt in attempts if attempt.number < self._attempt.number]
        to_seal = earlier.copy()
        self._has_sealed_earlier = True
        if is_due:
            to_seal.append(self._folder)
            self._log, self._bytes, self._appends = None, 0, 0
        for folder in to_seal:
            seal(folder)
        self._cap.enforce([*earlier, self._folder])
        if to_seal:
            arrow.release_memory()

    @property
    def _folder(self) -> Path:
        assert self._attempt
        return self._attempt.path


def _claim_number(run_folder: Path) -> Path:
    """Making a folder is atomic on every file system, so two processes never share a number."""
    files.make_public_folder(run_folder.parent.parent)
    files.make_private_folder(run_folder.parent.resolve())  # it may be a link to another disk
    files.make_private_folder(run_folder)
    for number in itertools.count(max(attempt_numbers(run_folder), default=0) + 1):
        with suppress(FileExistsError):
            (run_folder / str(number)).mkdir(0o700)
            break
    return run_folder / str(number)
