"""What a training loop calls."""

import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack
from types import TracebackType
from typing import Any, Literal, TypeVar, overload

from typing_extensions import Unpack

from trainmon.core.actions import NOTHING_DUE, Due
from trainmon.core.intents import Kind
from trainmon.core.intervals import Duration, Intervals, parse_every
from trainmon.core.state import read_state
from trainmon.core.status import Status, exit_code
from trainmon.diagnosis.diagnosis import Diagnosis
from trainmon.guard.guard import Guard
from trainmon.guard.watch import Watch
from trainmon.loop import resume
from trainmon.loop.dispatcher import Dispatcher
from trainmon.loop.evaluator import CutShort, Evaluator
from trainmon.loop.extensions import Extension, Log, relieve_backlog, watch_device
from trainmon.loop.keywords import RareSettings
from trainmon.loop.plain import PlainLoop
from trainmon.loop.run import Run
from trainmon.loop.saver import Saver, Saving
from trainmon.loop.services import Services
from trainmon.loop.settings import check_callbacks, read_settings
from trainmon.loop.skipping import Skip, read_skip
from trainmon.loop.snapshot import snapshot
from trainmon.profiling.profiler import Profiler
from trainmon.runtime import process
from trainmon.runtime.checkpoints import Checkpoints, folder_of
from trainmon.runtime.compiler import hide_from_compiler

T = TypeVar("T")


class Recorder:
    """Times a training loop, decides when it saves, evaluates, logs and stops, and serves it all.

    Args:
        name: The run's name. By default, the script's.
        total_steps, total_epochs: The plan. The first one reached ends the run.
        state: Names for the model, the optimizer and all else that a resume needs.
        checkpoints: The folder, or the `Checkpoints`, that `state` is saved to and resumed from.
        save: Without `state`, `save(step)` writes a checkpoint, and may return a path or future.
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

    _loop_type = PlainLoop

    def __init__(
        self,
        name: str | None = None,
        *,
        total_steps: int | None = None,
        total_epochs: int | None = None,
        state: Mapping[str, Any] | None = None,
        checkpoints: "str | os.PathLike[str] | Checkpoints | None" = None,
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
        **settings: Unpack[RareSettings],
    ) -> None:
        check_callbacks(save=save, evaluate=evaluate, log=log)
        _check_saving(state, checkpoints, save)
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
        if state is not None and "save_every" not in checked.model_fields_set:
            checked = checked.model_copy(
                update={"save_every": parse_every("auto", allow_auto=True)}
            )
        if checked.on_divergence == "rollback" and state is None:
            raise ValueError("on_divergence: 'rollback' needs `state`. Without it, use 'stop'")
        age = process.claim_age_seconds()
        given: dict[Kind, object] = {"save": state or save, "evaluate": evaluate, "log": log}
        callbacks = {kind for kind, callback in given.items() if callback is not None}
        self._run = run = Run(checked, callbacks, clock or time.monotonic, 0.0 if clock else age)
        self._at_hand = run.for_the_fast_path()
        evaluator = Evaluator(run, evaluate, self._loop_type.scripted_evaluations)
        self._profiler, self._diagnosis = Profiler(run), Diagnosis(run)
        extensions: list[Extension] = [watch_device, relieve_backlog, self._profiler, Log(log)]
        self._guard, self._stack = None, ExitStack()
        if checked.on_divergence != "off":
            run.watcher = watch = Watch(run)
            self._guard = Guard(run, watch)
            extensions += self._guard, watch
        extensions.append(self._diagnosis)  # last, as it has to see a rollback
        self._dispatcher = Dispatcher(run, Saver(run, save), evaluator, extensions)
        if state is None or checkpoints is None:
            self._loop = self._loop_type(run, self._dispatcher)
        else:
            from trainmon.resuming.loop import ResumingLoop  # it imports torch

            folder = folder_of(checkpoints)
            self._loop = ResumingLoop(run, self._dispatcher, state, folder, self._guard)
        self._services = Services(run)

    def __enter__(self) -> "Recorder":
        if self._run.entered or self._run.final_status:
            raise RuntimeError("a Recorder is entered once: make a new one for each run")
        hide_from_compiler(Recorder, type(self._loop), Saver, Evaluator)
        try:
            self._services.start()
            self._stack.callback(self._profiler.close)
            self._stack.callback(self._loop.close)
            if self._guard:
                self._stack.enter_context(self._guard.on_duty())
            if self._run.peers.rank == 0:
                with self._run.signals.interrupts_deferred():  # or its thread could be left behind
                    self._stack.enter_context(self._diagnosis.meter.gathering_evidence(self._run))
            self._loop.open()
            self._run.begin()
            self._loop.start(weights_are_loaded=True)
        except BaseException as error:
            self.__exit__(type(error), error, None)
            raise
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> bool:
        """Swallows only the unwinding of the loop's own evaluation, which is an orderly end."""
        if self._services.is_forked:
            return False
        was_cut = kind is CutShort and self._run.control.evaluations.was_cut  # not an outer run's
        linger = not isinstance(error, KeyboardInterrupt)
        try:
            if error is None or was_cut:
                self._loop.finish(was_cut=was_cut)
            else:
                self._dispatcher.abandon(error)
        except BaseException as failure:
            linger = not isinstance(failure, KeyboardInterrupt)
            self._dispatcher.abandon(failure)
            raise
        finally:
            self._dispatcher.release()
            try:
                self._stack.close()
            finally:
                self._services.stop(linger=linger)
        return was_cut

    def epochs(self) -> Iterator[int]:
        """Yields epoch numbers until the plan is met, a stop is due or a pass yields nothing."""
        self._loop.check_may_begin("epochs()")
        return self._loop.epochs()

    def steps(self) -> Iterator[int]:
        """For a loop without a loader: yields the steps done, until the plan is met or a stop."""
        self._loop.check_may_begin("steps()")
        if self._run.position.total_steps is None and self._run.position.total_epochs:
            raise ValueError("steps() counts no epochs: give total_steps, or use epochs()")
        return self._loop.steps()

    @overload
    def batches(
        self, iterable: Iterable[T], *, skip: Skip = True, numbered: Literal[False] = False
    ) -> Iterator[T]: ...

    @overload
    def batches(
        self, iterable: Iterable[T], *, skip: Skip = True, numbered: Literal[True]
    ) -> Iterator[tuple[int, T]]: ...

    def batches(
        self, iterable: Iterable[T], *, skip: Skip = True, numbered: bool = False
    ) -> Iterator[T] | Iterator[tuple[int, T]]:
        """One pass over the data, which ends early once the run is over.

        After a resume it skips the batches that were done, unless `skip` is false or the loader
        has a state of its own. With "indices" it does so without loading them. `numbered` is
        `enumerate` that counts the skipped ones too. Inside an evaluation it counts nothing.
        """
        if self._dispatcher.evaluator.current:
            batches = self._dispatcher.evaluator.batches(iterable)
            return enumerate(batches) if numbered else batches
        self._loop.check_may_begin("batches()")
        batches = self._loop.batches(iterable, skip=read_skip(skip, iterable))
        position = self._run.position
        return ((position.batches - 1, batch) for batch in batches) if numbered else batches

    def step(
        self, /, *, loss: Any = None, samples: Any = None, tokens: Any = None, **scalars: Any
    ) -> Due:
        """Call it once per optimizer step, after the scheduler: a save may happen inside it."""
        # The fast path: it stores a few numbers and compares them with the alarm, nothing more.
        clock, timeline, position, alarm, open_scalars, given, durations = self._at_hand
        if timeline.pause:
            self._loop.before_step()
        step = position.step + 1
        # `loss` is a scalar like any other. It has a name here, as that makes the call cheaper.
        if type(loss) is float and (noted := open_scalars.get("loss")) is not None:
            noted += step, loss
        elif loss is not None:
            self._run.scalars.put("loss", loss, step)
        if scalars:
            self._run.scalars.put_all(scalars, step)
        if samples is not given.samples or tokens is not given.tokens:
            # Larger counts are checked in convert(): Python compares small integers faster.
            if samples is not None and (type(samples) is not int or not 0 <= samples < 10**9):
                samples = self._run.sample_counts.convert(samples)
            if tokens is not None and (type(tokens) is not int or not 0 <= tokens < 10**9):
                tokens = self._run.token_counts.convert(tokens)
            given.changes += step, samples, tokens
            given.samples, given.tokens = samples, tokens

        now = clock()
        durations.append(now - timeline.step_began)
        timeline.step_began = now
        timeline.data_seconds_at_step = timeline.data_seconds
        position.batches_at_step = position.batches
        position.step = step
        if now < alarm.time and step < alarm.step and not alarm.rung:
            return NOTHING_DUE
        return self._loop.after_step(now)

    def record(self, /, **scalars: Any) -> None:
        """Adds scalars to the last step. Any string is a name: `record(**{"val/loss": x})`."""
        self._loop.record(scalars)

    def saving(self) -> AbstractContextManager[Saving]:
        """Wraps a save that the loop does itself. Set `path` or `future` on what it yields."""
        self._run.check_live("saving()")
        return self._loop.own_save()

    def evaluating(self) -> AbstractContextManager[None]:
        """Wraps an evaluation that the loop does itself."""
        self._run.check_live("evaluating()")
        return self._loop.own_evaluation()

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
        return resume.dump(self._run, self._dispatcher).dump()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Carries on from a checkpoint. Raises ValueError if the state is damaged or newer."""
        resume.load(self._run, self._dispatcher, read_state(state))
        if self._run.entered:
            self._loop.start(weights_are_loaded=False)

    @property
    def due(self) -> Due:
        """What is left for the loop to do. It also changes at the end of an epoch."""
        return self._run.control.due

    @property
    def url(self) -> str | None:
        return self._services.url

    @property
    def token(self) -> str | None:
        return self._services.token

    @property
    def exit_code(self) -> int:
        """75 ("run me again") after a time limit or a signal, 1 after any failure, else 0."""
        return exit_code(self._run.control.reason_on_leaving())


def _check_saving(state: object, checkpoints: object, save: object) -> None:
    if state is not None and save is not None:
        raise TypeError("give `state` or `save`, not both: with `state`, trainmon saves by itself")
    if state is not None and checkpoints is None:
        raise TypeError("`state` needs a folder to be saved to, such as checkpoints='out'")
    if state is None and checkpoints is not None:
        raise TypeError(
            "`checkpoints` needs `state`, such as {'model': model}. A `save` callback writes to a "
            "folder by itself, with Checkpoints.save"
        )
