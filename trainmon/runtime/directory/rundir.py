"""A run's own folder in the run directory: claiming it, and keeping it up to date.

A name belongs to the highest `claim-N.json` in its folder. To take it, a process creates the next
one exclusively, so of several that try at once only one succeeds. That needs no file lock, which
cluster file systems often lack.
"""

import itertools
import json
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from trainmon.core.requests import Requests
from trainmon.core.status import Status, exit_code
from trainmon.runtime.directory import files, layout
from trainmon.runtime.directory.layout import (
    ADDRESS,
    COMMANDS,
    REPLIES,
    STATUS,
    SUMMARY,
    TOKEN,
    PublishedRun,
    RunDirectory,
)
from trainmon.runtime.directory.mailbox import Mailbox
from trainmon.runtime.directory.owner import Owner
from trainmon.runtime.once import Once
from trainmon.runtime.terminal.text import outcome

# A start adds one folder, so this keeps up, and takes no longer among thousands of them.
_PRUNED_AT_A_START = 32


class RunFolder:
    """No method raises for a directory that is full, read-only or gone: together they warn once."""

    def __init__(self, directory: RunDirectory, owner: Owner, warn: Once) -> None:
        self._directory, self._owner = directory, owner
        self.name = owner.name
        self.path = directory.folder(owner.name)
        self.token_path = self.path / TOKEN
        self._target_path = directory.target(self.path)
        self._mailbox = Mailbox(self.path, owner.process_id)
        self._warn, self._closed = warn, False

    @classmethod
    def claim(
        cls, name: str, *, job_id: str | None = None, process_id: str = "", warn: Once | None = None
    ) -> "RunFolder":
        """Takes `name`, or the first of name-2, name-3, ... that no live run has."""
        directory, owner = RunDirectory(), Owner.this_process(name, job_id, process_id)
        for suffix in itertools.count(2):
            folder = cls(directory, owner, warn or Once())
            with folder._warning_once():
                if not folder._holds_name():
                    owner = replace(owner, name=f"{name}-{suffix}")
                    continue
                directory.prune(at_most=_PRUNED_AT_A_START)
            break
        return folder

    def publish(self, status: Status, *, url: str | None = None, token: str | None = None) -> None:
        """Writes the status, which is also the heartbeat, and whatever else is missing."""
        if self._closed:
            return
        with self._warning_once():
            if not self._holds_name():
                raise OSError(f"another process has taken the name {self.name!r}")
            self._write(STATUS, {"status": status.to_json()})
            if token and not self.token_path.exists():
                files.replace(self.token_path, token + "\n")
            if url and not (self.path / ADDRESS).exists():
                self._write(ADDRESS, {"url": url})
            if url and not self._target_path.exists():
                self._write_target(url)

    def serve_mailbox(self, requests: Requests) -> None:
        """Submits the commands that were left for this process, and writes their outcomes back."""
        with self._warning_once():
            self._mailbox.serve(requests)

    def close(self, status: Status) -> None:
        self._closed = True
        with self._warning_once():
            if not self._holds_name():
                return
            for path in self._access_files():
                with self._warning_once():
                    path.unlink(missing_ok=True)
            self._write(STATUS, {"status": status.to_json()})
            self._write(SUMMARY, _summary(status))  # last, because it frees the name

    def withdraw_target(self) -> None:
        """After `close`, once Prometheus has had its chance to see the end."""
        with self._warning_once():
            holder = PublishedRun.at(self.path)
            if holder and holder.owner == self._owner:
                self._target_path.unlink(missing_ok=True)

    def read_journal(self, run_id: str) -> dict[str, Any] | None:
        """What `write_journal` last stored for this run, under any name and in any process."""
        journal = (files.read_record(self._directory.journal(run_id)) or {}).get("journal")
        return journal if isinstance(journal, dict) else None

    def write_journal(self, run_id: str, data: Mapping[str, Any]) -> None:
        with self._warning_once():
            files.make_private_folder(self._directory.journals)
            files.write_record(self._directory.journal(run_id), {"journal": data})

    def _holds_name(self) -> bool:
        """Whether the name is this process's, after taking it if it is free."""
        files.make_public_folder(self._directory.path)
        files.make_private_folder(self._directory.runs)
        files.make_private_folder(self.path)
        if holder := PublishedRun.at(self.path):
            if holder.owner == self._owner:
                return True
            is_free = holder.state() != "live" or self._owner.is_requeue_of(holder.owner)
            return is_free and self._take_name(holder.claim_number + 1)
        number = max(layout.claim_numbers(self.path), default=0)
        claim = layout.claim_path(self.path, number)
        if claim.exists() and not claim.is_file():
            self._warn(f"ignoring {claim}, which is not a regular file", "claim")
            return self._take_name(number + 1)
        # A claim that can't be read is being written right now, unless it is old.
        quiet_seconds = layout.quiet_seconds(claim, *([self.path / STATUS] if number else []))
        return quiet_seconds >= layout.SILENT_SECONDS and self._take_name(number + 1)

    def _take_name(self, number: int) -> bool:
        try:
            files.create(layout.claim_path(self.path, number), files.encode(asdict(self._owner)))
        except FileExistsError:
            return False
        *earlier, latest = layout.claim_numbers(self.path)
        if latest != number:  # others came and went since this process looked
            return False
        leftovers = [layout.claim_path(self.path, old) for old in earlier]
        leftovers += self.path.glob(files.DRAFTS)  # of a process killed while it wrote
        leftovers += [self.path / SUMMARY, self.path / STATUS, self._target_path]
        for path in [*leftovers, *self._access_files()]:
            path.unlink(missing_ok=True)
        for name in (COMMANDS, REPLIES):
            shutil.rmtree(self.path / name, ignore_errors=True)
        return True

    def _access_files(self) -> list[Path]:
        return [self.token_path, self.path / layout.SIGN_IN, self.path / ADDRESS]

    def _write(self, file_name: str, record: Mapping[str, Any]) -> None:
        files.write_record(self.path / file_name, {"process_id": self._owner.process_id, **record})

    def _write_target(self, url: str) -> None:
        # Prometheus drops __meta labels after relabelling, so these can't clash with a series' own.
        labels = {"__meta_trainmon_run": self.name, "__meta_trainmon_host": self._owner.host}
        groups = [{"targets": [urlsplit(url).netloc], "labels": labels}]
        files.make_public_folder(self._directory.targets)
        files.replace(self._target_path, json.dumps(groups) + "\n", files.WORLD_READABLE)

    @contextmanager
    def _warning_once(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self._warn(
                f"can't publish this run in {self._directory.path} ({error}). Training goes on, "
                "but the trainmon command and Prometheus may not find it, and its history may "
                "have a gap. TRAINMON_DIR chooses another directory"
            )


def write_stacks(folder_path: Path, rank: int, text: str) -> Path | None:
    """Any rank may call this. None if the file could not be written."""
    path = folder_path / layout.STACKS.replace("*", str(rank))
    with suppress(OSError):
        files.make_private_folder(folder_path)  # a rank on another node may not have it yet
        files.replace(path, text)
        return path
    return None


def _summary(status: Status) -> dict[str, Any]:
    return {
        "name": status.name,
        "run_id": status.run_id,
        "outcome": outcome(status.stop_reason),
        "stop_reason": status.stop_reason,
        "exit_code": exit_code(status.stop_reason),
        "error": status.error,
        "step": status.step,
        "last_checkpoint": status.last_checkpoint and asdict(status.last_checkpoint),
        "elapsed_seconds": status.elapsed_seconds,
        "phase_seconds": status.phase_seconds,
    }
