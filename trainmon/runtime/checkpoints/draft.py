"""One checkpoint on its way into the folder, on every rank that writes a part of it."""

import logging
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from trainmon.runtime.checkpoints import claim, disk, retention, staging
from trainmon.runtime.checkpoints.marker import Entry, read_entries
from trainmon.runtime.distributed.writers import Writers

logger = logging.getLogger("trainmon")


class Draft:
    """Only the leading rank renames or deletes."""

    def __init__(
        self, entry: Entry, keep: int | None, writers: Writers, can_rename: Callable[[], bool]
    ) -> None:
        self._entry, self._keep, self._writers, self._can_rename = entry, keep, writers, can_rename
        self._folder = entry.path.parent
        self._stage: staging.InScratch | staging.InPlace | None = None

    def begin(self) -> Path:
        self._contents = self._folder / self._writers.broadcast("begin", self._create)
        if not disk.appears(self._contents):
            raise FileNotFoundError(f"{self._folder} is not the folder that rank 0 saves to")
        self._writers.barrier("find")  # or a writer's collective would wait for a rank that failed
        return self._contents

    def finish(self, upload: Future[object] | None = None) -> Path:
        with self.abandoned_on_error():
            if upload:
                upload.result()
            self._writers.barrier("write")
            if self._writers.first_on_host:  # fsync reaches only its own host's cache
                disk.flush_tree(self._contents)
            self._writers.barrier("flush")
            name = self._writers.broadcast("publish", self._publish)
        self._writers.leave()
        return self._folder / name

    @contextmanager
    def abandoned_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            try:
                self._writers.fail(error)
            finally:
                if self._stage:
                    self._stage.close()
            raise

    def _create(self) -> str:
        disk.make_folder(self._folder)
        claim.confirm(self._folder)
        staging.sweep(self._folder)  # first, as the disk may be full

        entry, earlier = self._entry, read_entries(self._folder)
        latest = retention.latest_of(earlier)
        if latest and entry.step < latest.step and not entry.is_aside:
            logger.warning(
                "saving step %d, which will supersede the later %s", entry.step, latest.path
            )
        self._entry = replace(
            entry,
            order=max(entry.order, earlier[0].order + 1 if earlier else 0),  # hosts' clocks differ
            goal=entry.goal or retention.recorded_goal(earlier),
        )
        self._stage = (staging.InScratch if self._can_rename() else staging.InPlace)(entry.path)
        self._stage.open()
        return str(self._stage.contents.relative_to(self._folder))

    def _publish(self) -> str:
        assert self._stage
        claim.confirm(self._folder)
        self._stage.check()
        path = self._stage.publish(replace(self._entry, timestamp_seconds=time.time()))
        self._stage.close()
        entries = read_entries(self._folder)
        kept = {path, *retention.kept(entries, self._keep)}
        for entry in entries:
            if entry.path not in kept:
                staging.delete(entry.path)
        return path.name
