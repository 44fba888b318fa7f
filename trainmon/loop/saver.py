"""Carries out a save, and follows it until it is over on every rank."""

import os
import time
import traceback
from collections.abc import Callable, Iterator
from concurrent import futures
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

from trainmon.core.state import Lifetime
from trainmon.core.status import Checkpoint
from trainmon.loop.run import Run
from trainmon.runtime.distributed.peers import RanksLostError
from trainmon.runtime.distributed.store import poll
from trainmon.runtime.futures import as_future

# All else is a failed save: torch.distributed.checkpoint's errors are not Exceptions.
_FATAL = (KeyboardInterrupt, SystemExit, GeneratorExit, RanksLostError)
_WAIT_AFTER_ERROR_SECONDS = 60.0


@dataclass(slots=True)
class Saving:
    """What `saving()` yields. Set `path` to where the checkpoint is, or `future` to its work."""

    path: str | os.PathLike[str] | None = None
    future: Any = None


@dataclass
class _Write:
    """This rank's part of a save."""

    step: int
    began: float
    handle: Saving = field(default_factory=Saving)
    blocked_seconds: float | None = None  # known once the writer has returned
    future: futures.Future[Any] | None = None
    ended: float | None = None
    error: BaseException | None = None


class Saver:
    def __init__(self, run: Run, callback: Callable[[int], object] | None) -> None:
        self._run, self.callback = run, callback
        self.needs_no_loop = False  # a write ends without any collective of the script's
        self._write: _Write | None = None

    @property
    def is_writing(self) -> bool:
        """Whether the caller is inside a save."""
        return self._write is not None and self._write.blocked_seconds is None

    def save(self) -> None:
        """By the callback. A failure is only recorded, since `Control` decides what follows."""
        assert self.callback
        with self._writing() as write:
            result = self.callback(write.step)
            if isinstance(result, str | os.PathLike):
                write.handle.path = result
            elif future := as_future(result):
                write.handle.future = future

    @contextmanager
    def saving(self) -> Iterator[Saving]:
        """By the loop, which also gets its own error back."""
        if self._write and self.is_writing:
            yield self._write.handle
            return
        self.finish()
        with self._writing() as write:
            yield write.handle
        if write.error and not write.future:
            self._run.control.take_last_save_error()
            raise write.error
        if self._run.control.stop_reason:
            self.finish(wait=self._run.peers.size > 1)

    def finish(self, *, wait: bool = True) -> None:
        """Raises if the run's last save has failed."""
        if wait:
            self.settle(wait=True)
        if error := self._run.control.take_last_save_error():
            raise error

    def settle(self, *, wait: bool) -> None:
        """Records the outcome of the save under way, if it is over on every rank."""
        if (write := self._write) is None:
            return
        if wait:
            with self._run.pausing("save"):
                self._wait(write, None)
                self._agree(write)
        else:
            self._agree(write)

    def wait_after_error(self) -> None:
        """A save that is under way may yet keep the work. No rank can meet another now."""
        write, peers = self._write, self._run.peers
        if write and peers.size == 1:
            with self._run.pausing("save"):
                self._wait(write, _WAIT_AFTER_ERROR_SECONDS)
        elif write and (future := write.future) and self.needs_no_loop:
            with self._run.pausing("save"):
                poll(lambda: future.done() or peers.are_lost(), _WAIT_AFTER_ERROR_SECONDS)

    @contextmanager
    def _writing(self) -> Iterator[_Write]:
        run = self._run
        self._write = write = _Write(run.position.step, run.clock())
        with run.controlling() as control:
            control.begin_save(write.began)
            if run.watcher:
                run.watcher.begin_save()
        try:
            with run.pausing("save") as pause:
                self._share_figures()
                try:
                    yield write
                    write.future = as_future(write.handle.future)
                except _FATAL:
                    raise
                except BaseException as error:
                    write.error = error
                self._follow(write)
                self._agree(write)
        except BaseException as error:
            write.error = write.error or error
            self._record(write, failed_rank=run.peers.rank, ends_run=True)
            raise
        with run.lock:
            run.forecast.add_pause("save", pause.seconds, write.step)

    def _share_figures(self) -> None:
        """Any rank's state may be the one that is stored, and only rank 0 reads the journal."""
        run = self._run
        run.read_tensors(wait=True)
        run.peers.add_up(run.position.step)
        if run.peers.size > 1 and run.resumed_from:
            run.past = Lifetime.model_validate(run.peers.share(run.past.model_dump()))

    def _follow(self, write: _Write) -> None:
        run = self._run
        write.blocked_seconds = run.clock() - write.began
        if write.future:
            with run.controlling() as control:
                control.record_in_flight(write.began)
            write.future.add_done_callback(lambda _: self._collect(write))
        else:
            write.ended = run.clock()

    def _wait(self, write: _Write, seconds: float | None) -> None:
        if write.future:
            with suppress(futures.CancelledError, futures.TimeoutError):
                write.future.exception(seconds)
            if write.future.done():
                self._collect(write)

    def _collect(self, write: _Write) -> None:
        """Takes the outcome from a future that is done, on whichever thread sees it first."""
        assert write.future
        run = self._run
        with run.controlling() as control:
            if write is not self._write or write.ended is not None:
                return
            try:
                if isinstance(result := write.future.result(), str | os.PathLike):
                    write.handle.path = result
            except BaseException as error:  # it is done, so this is its own
                write.error = error
            write.ended = run.clock()
            if run.peers.size == 1:
                self._record(write, failed_rank=0 if write.error else None)
            else:
                control.record_part_written(write.ended)

    def _agree(self, write: _Write) -> None:
        run = self._run
        with run.lock:
            is_open, has_failed = write.ended is None, write.error is not None
        is_open_anywhere, failed = run.peers.maximum(
            "finish a save", [is_open, run.peers.rank + 1 if has_failed else 0]
        )
        if not is_open_anywhere:
            self._record(write, failed_rank=failed - 1 if failed else None)
        elif not write.future:  # only other ranks write in the background
            with run.controlling() as control:
                control.record_in_flight(write.began)
                control.record_part_written(run.clock() + 1)

    def _record(self, write: _Write, *, failed_rank: int | None, ends_run: bool = False) -> None:
        run = self._run
        with run.controlling() as control:
            if write is not self._write:
                return
            self._write, now = None, run.clock()
            if failed_rank is None:
                path = None if write.handle.path is None else os.fspath(write.handle.path)
                # Ranks learn only at a later step that a background save is over.
                seconds = (write.ended or now if write.future else now) - write.began
                run.learn_pause("save", seconds)
                checkpoint = Checkpoint(write.step, path, time.time(), seconds)
                control.record_saved(checkpoint, write.blocked_seconds or 0.0, now)
            elif write.error:
                trace = "".join(traceback.format_exception(write.error)).rstrip()
                cause, trace = run.cause_of(write.error), run.settings.without_secrets(trace)
                control.record_save_failed(write.error, cause, trace, now, ends_run=ends_run)
            else:
                error = RuntimeError(f"the save failed on rank {failed_rank}")
                control.record_save_failed(error, run.cause_of(error), None, now)
