"""The run of a loop that trainmon sees only through hooks, and so can neither save nor evaluate."""

import sys
from collections.abc import Mapping
from typing import Any

from trainmon.core.actions import Due
from trainmon.core.events import Evaluated
from trainmon.core.intervals import OFF, plural
from trainmon.core.status import Phase, exit_code
from trainmon.launcher import ranks
from trainmon.launcher.feeds import Feed
from trainmon.launcher.options import Options
from trainmon.loop.dispatcher import Dispatcher
from trainmon.loop.plain import PlainLoop
from trainmon.loop.run import Run
from trainmon.loop.settings import Settings, read_settings
from trainmon.recorder import Recorder
from trainmon.runtime.distributed.peers import world_size

_LINES = (
    "Put the loop inside `with trainmon.Recorder(state={'model': model, 'optimizer': optimizer}, "
    "checkpoints='out') as rec:`, draw from `rec.epochs()` and `rec.batches(loader)`, and call "
    "`rec.step(loss=loss)` after the optimizer's step"
)
_NO_SAVES = f"`trainmon run` can't save or resume a plain loop. {_LINES}"
_NO_EVALUATIONS = (
    f"`trainmon run` can't evaluate a plain loop. {_LINES}. Give the Recorder `evaluate=` too"
)
_NO_SAVED_STOP = f"{_NO_SAVES}. `trainmon stop --no-save` ends the run as it is"
_WITHOUT_SAVES: dict[str, Any] = {
    "save_every": "off",
    "eval_every": "off",
    "time_limit": "off",
    "signals": False,
    "requeue": False,
}


class Session(PlainLoop):
    """It never waits for another rank except at a step, as only steps are sure to be alike."""

    _recorder: "_WatchingRecorder"

    def __init__(self, run: Run, dispatcher: Dispatcher) -> None:
        super().__init__(run, dispatcher)
        self._paused_at = 0.0
        self._evaluated_before: float | None = None  # the seconds, while an evaluation is under way
        self._unmet_options: list[str] = []
        run.control.ignore_deadline()
        run.requests.objection = _objection

    @staticmethod
    def begin(options: Options, step_seconds: float) -> "Session | None":
        asked = read_settings(**options.settings)
        given: dict[str, Any] = {**options.settings, **_WITHOUT_SAVES}
        if asked.on_divergence == "rollback":
            given["on_divergence"] = "warn"
        is_alone = asked.distributed and world_size() > 1 and not ranks.all_come_to_a_step()
        if is_alone:
            if sys.modules["torch.distributed"].get_rank():
                return None
            given |= {"distributed": False, "distinct_data": False}
        recorder = _WatchingRecorder(**given, progress=bool(asked.progress))
        session, run = recorder._loop, recorder._run
        session._recorder, run.may_hook_optimizers = recorder, False
        recorder.__enter__()
        run.peers.loosen()
        with run.lock:
            run.timeline.end_startup(run.clock())
            run.timeline.backdate(step_seconds)
        if is_alone:
            run.warn("watching rank 0 alone, as the ranks did not take their first step together")
        session._object_to(_unmet(asked), options)
        return session

    def _object_to(self, unmet: list[str], options: Options) -> None:
        """An option was typed for this script. A variable may be set for every job."""
        self._unmet_options = [name for name in unmet if name in options.settings]
        self._unmet_options += ["resume"] if options.resume else []
        if unmet and not self._unmet_options:
            variables = ", ".join(f"TRAINMON_{name.upper()}" for name in unmet)
            self._run.warn(f"ignoring {variables}: {_NO_SAVES}")

    def end(self, error: BaseException | None) -> None:
        position = self._run.position
        self.pause()
        if position.is_drained:
            position.finish_epoch()
        self._run.peers.wait_for_reports()
        # Hydra and torch.multiprocessing turn an exception into sys.exit(1).
        if isinstance(error, SystemExit) and error.code and not self._run.control.stop_reason:
            error = error.__context__ or error
        error = error or SystemExit()  # which ends the run without meeting the other ranks
        self._recorder.__exit__(type(error), error, None)

    # Steps.

    def start(self, *, weights_are_loaded: bool) -> None:
        """The script says itself when it is done."""

    @property
    def has_new_batch(self) -> bool:
        return not self._run.position.is_between_steps

    def step(self, loss: Any, samples: int | None, learning_rate: Any) -> None:
        self._recorder.step(loss=loss, samples=samples, learning_rate=learning_rate)

    def forget_losses(self) -> None:
        self._run.read_tensors(wait=self._run.device is None)
        with self._run.lock:
            self._run.fold()
            if self._run.watcher:
                self._run.watcher.forget_level()

    def after_step(self, now: float) -> Due:
        run, position = self._run, self._run.position
        if self._unmet_options:
            options = ", ".join(f"--{name.replace('_', '-')}" for name in self._unmet_options)
            raise SystemExit(f"{options}: {_NO_SAVES}")
        if position.total_steps and position.step > position.total_steps:
            self._drop_plan("step")
        if run.peers.size > 1 and not ranks.are_in_step(run, now):
            ranks.part(run)
        self._passes.after_step("step", frozenset(), now)
        if reason := run.control.stop_reason:
            raise SystemExit(exit_code(reason))
        if position.plan_met:
            self.pause()  # what follows is no step that hangs
        return run.control.due

    def _drop_plan(self, unit: str) -> None:
        planned = plural(getattr(self._run.position, f"total_{unit}s"), unit)
        setattr(self._run.position, f"total_{unit}s", None)
        self._run.warn(f"the script goes on past the {planned} that the ETA went by")

    # Passes.

    def _begin_pass(self, feed: Feed) -> None:
        run, position = self._run, self._run.position
        if self._passes.begun:
            with run.lock:
                position.finish_epoch()
        if position.total_epochs and position.epoch >= position.total_epochs:
            self._drop_plan("epoch")
        self._pass = self._passes.begin(feed, feed.length, feed.batch_size)
        position.batches += feed.drawn

    def begin_fetch(self) -> None:
        if self.is_paused:
            self._end_evaluation()
            self._run.switch(None)
        self._passes.begin_fetch()

    def end_fetch(self, batches: int) -> None:
        self._passes.end_fetch(batches)

    def end_pass(self) -> None:
        self._passes.end(self._pass)
        self.pause()

    # Pauses.

    @property
    def is_paused(self) -> bool:
        return self._run.timeline.pause is not None

    def pause(self) -> None:
        """From here on, the time is no step's, unless `resume` says so."""
        self._end_evaluation()
        self._switch("other")

    def stay_paused(self) -> None:
        if not self.is_paused:
            self.pause()

    def evaluate(self) -> None:
        """At each batch of an evaluation."""
        timeline = self._run.timeline
        if self._evaluated_before is None:
            self._evaluated_before = timeline.paused_seconds("evaluate")
            self._switch("evaluate")
        timeline.marked = self._run.clock()

    def resume(self, waited_seconds: float, *, was_work: bool, new_epoch: Feed | None) -> None:
        """The latest stretch of the pause was part of a step, unless it was an evaluation."""
        run, timeline = self._run, self._run.timeline
        waited = min(waited_seconds, run.clock() - self._paused_at) if self.is_paused else 0.0
        if self._evaluated_before is not None and not was_work:
            self._end_evaluation()
            run.switch(None)
        elif self.is_paused:
            self._evaluated_before = None
            with run.lock:
                timeline.end_pause_as_work(run.clock())
            run.tell_of_switch("compute")
        if new_epoch:
            self._begin_pass(new_epoch)
        timeline.data_seconds += waited if was_work else 0.0
        run.tell_probes("compute")

    def _switch(self, phase: Phase) -> None:
        self._run.switch(phase)
        self._paused_at = self._run.clock()

    def _end_evaluation(self) -> None:
        run, step = self._run, self._run.position.step
        before, self._evaluated_before = self._evaluated_before, None
        if before is None:
            return
        self._switch("other")
        seconds = run.timeline.paused_seconds("evaluate") - before
        run.learn_pause("evaluate", seconds)
        with run.controlling() as control:
            run.forecast.add_pause("evaluate", seconds, step)
            control.begin_evaluation()
            control.record_evaluation(Evaluated(step, seconds, {}), run.clock())


class _WatchingRecorder(Recorder):
    _loop_type = Session
    _loop: Session


def _unmet(asked: Settings) -> list[str]:
    """The settings that were given, and that need a save or an evaluation."""
    given = [name for name in _WITHOUT_SAVES if name in asked.model_fields_set]
    unmet = [name for name in given if getattr(asked, name)]
    return unmet + ["on_divergence"] * (asked.on_divergence == "rollback")


def _objection(command: str, parameters: Mapping[str, Any]) -> str | None:
    turned_on = {name for name, value in parameters.items() if value and value not in OFF}
    if command == "stop" and "save" in turned_on:
        return _NO_SAVED_STOP
    if command == "checkpoint" or "save_every" in turned_on:
        return _NO_SAVES
    return _NO_EVALUATIONS if command == "evaluate" or "eval_every" in turned_on else None
