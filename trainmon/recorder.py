"""What a training loop calls."""

import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from types import TracebackType
from typing import Any, TypeVar

from trainmon.core.intervals import Duration, Intervals
from trainmon.core.status import Status, exit_code
from trainmon.core.wishes import Due
from trainmon.loop import resume
from trainmon.loop.conductor import NOTHING_DUE, Conductor
from trainmon.loop.passes import Passes
from trainmon.loop.run import Run
from trainmon.loop.saver import Saving
from trainmon.loop.services import Services
from trainmon.loop.settings import check_callbacks, read_settings
from trainmon.loop.snapshot import snapshot
from trainmon.runtime import process

T = TypeVar("T")


class Recorder:
    """Times a training loop, decides when it saves, evaluates, logs and stops, and serves it all.

    Args:
        name: The run's name. By default, the script's.
        total_steps, total_epochs: The plan. The first one reached ends the run.
        save: `save(step)` writes a checkpoint, and returns its path, nothing, or a future.
        evaluate: `evaluate(step)` may return a mapping of scalars.
        log: `log(status)`. By default, one line on the `trainmon` logger.
        save_every, eval_every, log_every: Like "15m", "500 steps" or ["15m", "1 epoch"].
        time_limit: Save and stop before the process is this old.
        window: Steps in the moving window (100).
        serve, host, port, token: The server: on, at 127.0.0.1:18666, with a generated token.
        progress: The progress bar. By default, on at a terminal.
        clock: Monotonic seconds, from which every duration comes.
        **settings: The rarer ones, listed in docs/loop.md.

    A setting that is left out comes from its TRAINMON_* variable, if that is set.
    """

    def __init__(
        self,
        name: str | None = None,
        *,
        total_steps: int | None = None,
        total_epochs: int | None = None,
        save: Callable[[int], object] | None = None,
        evaluate: Callable[[int], object] | None = None,
        log: Callable[[Status], object] | None = None,
        save_every: Intervals | None = None,
        eval_every: Intervals | None = None,
        log_every: Intervals | None = None,
        time_limit: Duration | None = None,
        window: int | None = None,
        serve: bool | None = None,
        host: str | None = None,
        port: int | None = None,
        token: str | bool | None = None,
        progress: bool | None = None,
        clock: Callable[[], float] | None = None,
        **settings: Any,
    ) -> None:
        check_callbacks(save=save, evaluate=evaluate, log=log)
        checked = read_settings(
            name=name,
            total_steps=total_steps,
            total_epochs=total_epochs,
            save_every=save_every,
            eval_every=eval_every,
            log_every=log_every,
            time_limit=time_limit,
            window=window,
            serve=serve,
            host=host,
            port=port,
            token=token,
            progress=progress,
            **settings,
        )
        age_seconds = process.claim_age_seconds()
        self._run = run = Run(checked, clock or time.monotonic, 0.0 if clock else age_seconds)
        self._at_hand = run.for_the_fast_path()
        self._conductor = Conductor(run, save=save, evaluate=evaluate, log=log)
        self._passes = Passes(run, self._conductor)
        self._services = Services(run, self._conductor)

    def __enter__(self) -> "Recorder":
        if self._run.entered:
            raise RuntimeError("a Recorder is entered once: make a new one for each run")
        try:
            self._services.start()
        except BaseException as error:
            self.__exit__(type(error), error, None)
            raise
        self._run.begin()
        self._conductor.stop_if_complete()
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if self._services.is_forked:
            return
        try:
            if error is None:
                self._passes.finish()
                self._conductor.finish()
            else:
                self._conductor.abandon(error)
        except BaseException as failure:
            error = failure
            self._conductor.abandon(failure)
            raise
        finally:
            self._services.stop(linger=not isinstance(error, KeyboardInterrupt))

    def epochs(self) -> Iterator[int]:
        """Yields epoch numbers until the plan is met, a stop is due or a pass yields nothing."""
        self._passes.check_may_begin("epochs()")
        return self._passes.epochs()

    def batches(self, iterable: Iterable[T], *, skip: bool = True) -> Iterator[T]:
        """One pass over the data, which ends early once the run is over.

        After a resume it skips the batches that were done, unless `skip` is false or the loader
        has a state of its own. Inside an evaluation it counts nothing.
        """
        if self._conductor.evaluator.active:
            return self._conductor.evaluator.batches(iterable)
        self._passes.check_may_begin("batches()")
        return self._passes.batches(iterable, skip=skip)

    def step(self, /, *, samples: Any = None, tokens: Any = None, **scalars: Any) -> Due:
        """Call it once per optimizer step, after the scheduler: a save may happen inside it."""
        # The fast path: it stores a few numbers and compares them with the alarm, nothing more.
        clock, timeline, position, alarm, latest, rows = self._at_hand
        if timeline.pause:
            self._conductor.before_step()
        for name in scalars:
            if type(scalars[name]) is float and name in latest:
                latest[name] = scalars[name]
            else:
                self._run.scalars.put(name, scalars[name])
        if samples is not None and (type(samples) is not int or samples < 0):
            samples = self._run.sample_counts.convert(samples)
        if tokens is not None and (type(tokens) is not int or tokens < 0):
            tokens = self._run.token_counts.convert(tokens)

        now = clock()
        rows += now - timeline.step_began, samples, tokens
        timeline.step_began = now
        position.batches_at_step = position.batches
        position.step = step = position.step + 1
        if now < alarm.time and step < alarm.step and not alarm.rung:
            return NOTHING_DUE
        return self._conductor.after_step(now)

    def record(self, /, **scalars: Any) -> None:
        """Notes scalars outside a step. Any string is a name: `record(**{"val/loss": x})`."""
        if not self._conductor.evaluator.was_cut:
            for name, value in scalars.items():
                self._run.scalars.put(name, value)

    def saving(self) -> AbstractContextManager[Saving]:
        """Wraps a save that the loop does itself. Set `path` or `future` on what it yields."""
        self._run.check_live("saving()")
        return self._conductor.saver.saving()

    def evaluating(self) -> AbstractContextManager[None]:
        """Wraps an evaluation that the loop does itself."""
        self._run.check_live("evaluating()")
        return self._conductor.evaluator.evaluating()

    def request_checkpoint(self) -> None:
        """Asks for a save at the next step. Like the other requests, it is safe from any thread."""
        self._run.requests.ask("checkpoint")

    def request_evaluation(self) -> None:
        self._run.requests.ask("evaluate")

    def request_stop(self, *, save: bool = True) -> None:
        self._run.requests.ask("stop", save=bool(save))

    def status(self) -> Status:
        """The run as of its last step, also after it has ended."""
        if threading.get_ident() == self._run.thread and not self._run.final_status:
            self._run.read_tensors(wait=True)
        return snapshot(self._run)

    def state_dict(self) -> dict[str, Any]:
        """Plain, versioned data to store inside a checkpoint."""
        return resume.dump(self._run)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Carries on from a checkpoint. Raises ValueError if the state is damaged or newer."""
        resume.load(self._run, state)
        self._services.resumed()
        if self._run.entered:
            self._conductor.stop_if_complete()

    @property
    def due(self) -> Due:
        """What is left for the loop to do. It also changes at the end of an epoch."""
        return self._conductor.due

    @property
    def url(self) -> str | None:
        return self._services.url

    @property
    def token(self) -> str | None:
        return self._services.token

    @property
    def exit_code(self) -> int:
        """75 ("run me again") after a time limit or a signal, 1 after an error or stall, else 0."""
        return exit_code(self._run.stop_reason)
