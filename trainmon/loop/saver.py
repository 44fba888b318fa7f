"""Sees each save through, from being due to being complete on every rank."""

import logging
import math
import os
import time
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, TimeoutError
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

from trainmon.core.intervals import format_duration
from trainmon.core.status import Checkpoint, Trigger
from trainmon.loop import resume
from trainmon.loop.run import Run
from trainmon.runtime.distributed.peers import RanksLostError
from trainmon.runtime.futures import as_future

logger = logging.getLogger("trainmon")

# All else is a failed save: torch.distributed.checkpoint's errors are not Exceptions.
_INTERRUPTS = (KeyboardInterrupt, SystemExit, GeneratorExit)
_CHECK_SECONDS = 1.0
_WAIT_AFTER_ERROR_SECONDS = 60.0
_IGNORED = (
    "nothing was saved: the Recorder has no `save` callback, and the loop did not answer Due.save "
    "with `with rec.saving():`"
)


@dataclass(slots=True)
class Saving:
    """What `saving()` yields. Set `path` to where the checkpoint is, or `future` to its work."""

    path: str | os.PathLike[str] | None = None
    future: Any = None


@dataclass
class _Save:
    trigger: Trigger
    requests: list[str]
    last: bool
    step: int
    handle: Saving = field(default_factory=Saving)
    error: BaseException | None = None
    began: float = 0.0
    ended: float | None = None
    blocked_seconds: float = 0.0
    step_seconds: float = 0.0


class Saver:
    def __init__(self, run: Run, callback: Callable[[int], object] | None) -> None:
        self._run, self._callback = run, callback
        self._offered: _Save | None = None  # left to the loop, as Due.save
        self._writing: _Save | None = None
        self._in_flight: _Save | None = None
        self._last_error: BaseException | None = None
        self._checked_at = -math.inf
        self.postponed: Trigger | None = None  # came due while another was in flight

    @property
    def has_callback(self) -> bool:
        return self._callback is not None

    @property
    def offered(self) -> bool:
        return self._offered is not None

    @property
    def busy(self) -> bool:
        return self._in_flight is not None

    def save(self, trigger: Trigger, *, last: bool = False, stops: list[str] | None = None) -> None:
        """Saves this step, once. `stops` are requests that end with this save."""
        run, step = self._run, self._run.position.step
        if self.busy and not last:
            self.postponed = self.postponed or trigger
            return
        self.postponed = None
        requests = [*run.requests.start("save:request", step), *(stops or ())]
        if (earlier := self._in_flight) and earlier.step != step:
            self.wait()
        with run.lock:  # or a future's thread could settle it in between
            if same := self._in_flight or self._offered:
                same.requests += requests
                same.last |= last
        if same:
            self._wait_with_other_ranks()
            return
        if run.saves.step == step:
            run.requests.finish(requests, path=run.saves.last.path if run.saves.last else None)
            return
        self._offered = _Save(trigger, requests, last, step)
        run.schedule.save.restarted, run.saves.retry_at = run.clock(), math.inf
        if self._callback:
            self._call(self._callback, self._offered)

    @contextmanager
    def saving(self) -> Iterator[Saving]:
        if self._writing:  # inside the save callback
            yield self._writing.handle
            return
        self.wait()
        run = self._run
        save = self._offered or _Save("manual", [], run.stop_reason is not None, 0)
        save.step = run.position.step
        save.requests += run.requests.start("save:request", save.step)
        self._offered, self._writing, self.postponed = None, save, None
        try:
            with run.pausing("save") as pause:
                self._begin(save)
                try:
                    yield save.handle
                    save.handle.future = as_future(save.handle.future)
                except _INTERRUPTS:
                    raise
                except BaseException as error:
                    save.error, save.handle.future = error, None
                self._watch(save)
                self._settle()
        except BaseException as error:  # an interrupt, or the other ranks are out of reach
            save.error = save.error or error
            self._book(save, failed_rank=run.ranks.rank)
            raise
        finally:
            self._writing = None
            save.blocked_seconds = pause.seconds
        with run.lock:
            run.forecast.add_pause("save", pause.seconds, save.step)
        if save.error and not save.handle.future:
            self._last_error = None
            raise save.error
        if save.last:
            self._wait_with_other_ranks()
        self._raise_if_last_failed()

    @property
    def check_at(self) -> float:
        """When to ask the other ranks about a background save whose part here is over."""
        save = self._in_flight
        return self._checked_at + _CHECK_SECONDS if save and save.ended is not None else math.inf

    def check(self) -> None:
        self._checked_at = self._run.clock()
        self._settle()

    def wait(self) -> None:
        """Returns once no save is in flight."""
        if save := self._in_flight:
            with self._run.pausing("save"):
                if save.handle.future:
                    with suppress(CancelledError):
                        save.handle.future.exception()
                    self._collect(save)
                self._settle()
        self._raise_if_last_failed()

    def wait_after_error(self) -> None:
        """A save that is under way may yet keep the work. No rank can wait for another now."""
        if (save := self._in_flight) and self._run.ranks.size == 1:
            with self._run.pausing("save"), suppress(CancelledError, TimeoutError):
                save.handle.future.exception(_WAIT_AFTER_ERROR_SECONDS)
                self._collect(save)

    def withdraw_offer(self) -> None:
        """The loop went on without saving. An epoch's save stays due: it was easy to miss."""
        run, save = self._run, self._offered
        if save is None:
            return
        if not save.last:
            self._offered = None
        if save.trigger == "epoch" and not save.last:
            self.postponed = "epoch"
            run.requests.finish(save.requests, error=_IGNORED)
        elif run.schedule.save.every or save.trigger == "request":
            run.requests.finish(save.requests, error=_IGNORED)
            run.warn(f"at step {save.step}, {_IGNORED}", once="ignored save")
        else:  # a loop that never saves can still be stopped
            run.requests.finish(save.requests)

    def _wait_with_other_ranks(self) -> None:
        """Now, not at the exit: scripts destroy their process group straight after the loop."""
        if self._run.ranks.size > 1:
            self.wait()

    def _call(self, callback: Callable[[int], object], save: _Save) -> None:
        try:
            with self.saving() as handle:
                result = callback(save.step)
                if isinstance(result, str | os.PathLike):
                    handle.path = result
                elif future := as_future(result):
                    handle.future = future
        except _INTERRUPTS:
            raise
        except BaseException as error:
            if save.last or isinstance(error, RanksLostError):  # no later save could succeed
                raise

    def _begin(self, save: _Save) -> None:
        run = self._run
        save.began, save.step_seconds = run.clock(), run.steps.seconds
        run.read_tensors(wait=True)
        run.ranks.add_up(save.step)
        resume.copy_past_to_all_ranks(run)

    def _watch(self, save: _Save) -> None:
        run = self._run
        save.blocked_seconds = run.clock() - save.began
        with run.lock:
            self._in_flight, run.saves.in_flight_since = save, save.began
        if save.handle.future:
            save.handle.future.add_done_callback(lambda _: self._collect(save))
        else:
            save.ended = run.clock()

    def _collect(self, save: _Save) -> None:
        """Takes the outcome from a future that is done, on whichever thread sees it first."""
        run = self._run
        with run.lock:
            if save.ended is not None:
                return
            try:
                result = save.handle.future.result()
                if isinstance(result, str | os.PathLike):
                    save.handle.path = result
            except BaseException as error:  # it is done, so this is its own
                save.error = error
            save.ended = run.clock()
        if run.ranks.size == 1:
            self._settle()
        run.alarm.ring()

    def _settle(self) -> None:
        """Books the save in flight, if it is over on every rank."""
        save, ranks = self._in_flight, self._run.ranks
        if save is None:
            return
        is_open = save.ended is None
        is_open_anywhere, failed = ranks.maximum(
            "finish a save", [is_open, ranks.rank + 1 if save.error and not is_open else 0]
        )
        if not is_open_anywhere:
            self._book(save, failed_rank=failed - 1 if failed else None, once=True)

    def _book(self, save: _Save, *, failed_rank: int | None, once: bool = False) -> None:
        run = self._run
        with run.lock:
            if once and self._in_flight is not save:
                return
            now = run.clock()
            self._in_flight = run.saves.in_flight_since = None
            run.schedule.save.restarted = now
            if failed_rank is None:
                text = self._book_success(save, now)
            else:
                text = self._book_failure(save, now, failed_rank)
        run.alarm.ring()
        if failed_rank is None:
            logger.info("%s", text)
        elif save.error or run.ranks.rank == 0:
            is_news = run.saves.failures == 1 and not save.last
            logger.error("%s", text, exc_info=save.error if is_news else None)

    def _book_success(self, save: _Save, now: float) -> str:
        run = self._run
        path = None if save.handle.path is None else os.fspath(save.handle.path)
        # Ranks only learn at a later step that a background save is over.
        seconds = (save.ended or now if save.handle.future else now) - save.began
        run.measure_save(seconds, save.blocked_seconds)
        checkpoint = Checkpoint(save.step, path, time.time(), seconds)
        run.saves.succeed(checkpoint, save.trigger, save.step_seconds)
        run.requests.finish(save.requests, path=path)
        text = f"step {save.step}{f' to {path}' if path else ''} in {format_duration(seconds)}"
        run.note("save", f"Saved {text}")
        return f"saved {text}"

    def _book_failure(self, save: _Save, now: float, failed_rank: int) -> str:
        run = self._run
        error = save.error or RuntimeError(f"the save failed on rank {failed_rank}")
        self._last_error = error if save.last else None
        run.saves.fail(now)
        cause = f"{type(error).__name__}: {error}"
        run.requests.finish(save.requests, error=cause)
        retry = (
            "" if save.last else f", trying again in {format_duration(run.saves.retry_at - now)}"
        )
        text = f"the save of step {save.step} failed{retry}: {cause}"
        run.note("warning", text)
        return text

    def _raise_if_last_failed(self) -> None:
        error, self._last_error = self._last_error, None
        if error:
            raise error
