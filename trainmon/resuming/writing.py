"""Writes one rank's part of each checkpoint, in the background where memory has room for a copy."""

import threading
import traceback
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, wait
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trainmon.resuming import files, trees
from trainmon.resuming.files import Parcel
from trainmon.resuming.marks import dump_what_can_be
from trainmon.resuming.staging import Staging
from trainmon.runtime.futures import in_background

if TYPE_CHECKING:
    from trainmon.resuming.shards import Shards

_GIVE_UP_SECONDS = 2.0


class Writing:
    def __init__(self, warn: Callable[[str, str], object]) -> None:
        self._warn, self._staging = warn, Staging()
        self._parcel: Parcel | None = None
        self._thread: Future[None] | None = None
        self._is_closed = threading.Event()

    def prepare(self, state: Mapping[str, Any], rank: int) -> None:
        """After the first step, when an optimizer has made its state."""
        roots = [tree.root for tree in dump_what_can_be(state).values()]
        shards = trees.shards(roots)
        self._staging.prepare(shards if rank else roots, on_every_rank=bool(shards))

    @contextmanager
    def writer(
        self, parcel: Parcel, rank: int, shards: "Shards | None"
    ) -> Iterator[Callable[[Path], object]]:
        """Goes around `Folder.save`. A write that ended inside would be published by the loop."""
        may_begin, write = threading.Event(), partial(self._write, rank, shards)

        def write_later(folder: Path) -> None:
            may_begin.wait()
            write(folder)

        def start(folder: Path) -> Future[None]:
            self._thread = in_background("save", partial(write_later, folder))
            return self._thread

        try:
            self._parcel = self._staging.copy(parcel, on_every_rank=bool(shards or rank))
        except MemoryError:
            self._parcel = parcel
            self._warn("memory has no room for a copy, so training waits for the save", "room")
        try:
            yield write if self._parcel is parcel else start
        except BaseException:
            self._let_go()
            raise
        finally:
            may_begin.set()

    def close(self) -> None:
        """A write that is left, as after a second Ctrl-C, would abort the interpreter's exit."""
        self._is_closed.set()
        self._staging.stop_preparing()
        if self._thread:
            wait([self._thread], _GIVE_UP_SECONDS)
        self._staging, self._thread = Staging(), None

    def _write(self, rank: int, shards: "Shards | None", folder: Path) -> None:
        try:
            assert self._parcel
            files.write(folder, self._parcel, rank, shards, self._is_closed.is_set)
        except BaseException as error:
            traceback.clear_frames(error.__traceback__)  # or the error would keep the copy
            raise
        finally:
            self._let_go()

    def _let_go(self) -> None:
        self._parcel = None
        self._staging.release()
