"""Has the ranks judge the run together, and does what `on_divergence` says."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from trainmon.core.events import RolledBack, cause_of
from trainmon.core.intents import Intents
from trainmon.core.state import State
from trainmon.core.status import Checkpoint
from trainmon.guard.rule import OVERFLOWS
from trainmon.guard.signs import Signs
from trainmon.guard.watch import Watch
from trainmon.loop.run import Run
from trainmon.runtime.checkpoints import set_doubted_aside
from trainmon.runtime.checkpoints.advice import Advice, advising, leave_advice
from trainmon.runtime.distributed.peers import RanksLostError

_REMEDIES: dict[str, Intents] = {"warn": set(), "stop": {"stop:diverged"}, "rollback": {"rollback"}}
_STEPS_TO_SHOW_UP = 100  # for the watched scalar


class Guard:
    """The extension that answers the intents `judge`, `judge:last` and `rollback`."""

    def __init__(self, run: Run, watch: Watch) -> None:
        self._run, self.watch = run, watch
        self._remedy = _REMEDIES[run.settings.on_divergence]
        self.folders: set[Path] = set()  # that the run saves to
        # Where trainmon has the model. All ranks restore together, from before a step.
        self.are_weights_finite: Callable[[], bool] | None = None
        self.restore: Callable[[int], tuple[Checkpoint, State] | None] | None = None
        self._vouched_step: int | None = None  # whose weights are finite, despite a lone overflow

    @contextmanager
    def on_duty(self) -> Iterator[None]:
        run = self._run
        self.watch.leads = run.peers.rank == 0
        with advising(self._advise):
            try:
                yield
            finally:
                if self._remedy and run.control.stop_reason == "diverged":
                    self._set_doubted_aside()  # also one that was still being written
                self._warn_if_short()
                run.fold()
                leave_advice(self.folders, Advice(self.watch.signs.since_step, self.is_resumable()))
                self.are_weights_finite = self.restore = None

    def __call__(self, run: Run, intents: Intents) -> None:
        if run.control.stop_reason:  # other ranks may have left
            return
        is_last = "judge:last" in intents
        if "rollback" in intents:
            self._roll_back()
        elif is_last or "judge" in intents or (run.peers.size == 1 and self.watch.has_news):
            with suppress(RanksLostError):  # the save or the stop that follows will say so
                self._judge(is_last=is_last)
        if self._remedy:  # often enough to act at the very step that settles it
            run.tick_steps = OVERFLOWS if self.watch.seen.since_step is None else 1
        if is_last or run.steps_here >= _STEPS_TO_SHOW_UP:
            self._warn_if_blind()

    def _judge(self, *, is_last: bool) -> None:
        run, watch, peers = self._run, self.watch, self._run.peers
        run.read_tensors(wait=True)
        run.fold()
        has_values = watch.memory.rule.age > 0  # under pipelining, only the last stage has a loss
        [first] = peers.maximum("find the loss", [-peers.rank if has_values else -peers.size])
        watch.leads = peers.rank == -first % peers.size
        signs = Signs.from_numbers(peers.maximum("judge the run", self._examine().as_numbers()))
        is_intact = self.are_weights_finite and not signs.has_diverged
        self._vouched_step = run.position.step if is_intact and signs.overflows == 1 else None
        health = signs.health
        if is_last and signs.overflows > 1:  # no later value can clear it
            if is_intact:
                health = "unsure"  # so the last save is made, and set aside
            else:
                signs = signs._replace(overflows=OVERFLOWS)
        with run.controlling() as control:
            watch.hear(signs)
            control.record_verdict(health, is_resumable=self.is_resumable())
            if signs.has_diverged:
                control.hear(self._remedy)
        if signs.has_diverged and "stop:diverged" in self._remedy:
            self._set_doubted_aside()
        run.outputs.wait()

    def _examine(self) -> Signs:
        run, own = self._run, self.watch.own
        if self.are_weights_finite is None or own.overflows >= OVERFLOWS:
            return own
        with run.pausing("other"):
            if self.are_weights_finite():
                return own
        known = self.watch.signs
        since = known.since_step if known.has_bad_weights else run.position.step
        return own.with_those_of(Signs(since, has_bad_weights=True))

    def is_resumable(self) -> bool:
        return self.watch.signs.health == "sound" or self._vouched_step == self._run.position.step

    def _roll_back(self) -> None:
        run, watch = self._run, self.watch
        onset, from_step = watch.signs.since_step, run.position.step
        good = watch.spared_checkpoint
        onset, tries = run.peers.share([onset, watch.tries_left(good.step) if good else 0])
        if onset is None:  # it has recovered while the rollback waited
            return
        # A step's loss comes from the weights of the step before, so those may be spoilt already.
        restored = self._restore(onset - 1) if tries == 1 else None
        restored = restored or (self._restore(onset) if tries else None)
        if restored is None:
            self._set_doubted_aside()
            with run.controlling() as control:
                control.hear({"stop:diverged"})
            return
        checkpoint, state = restored
        self._set_doubted_aside()
        run.read_tensors(wait=True)
        with run.controlling() as control:
            run.rewind(checkpoint.step, state.history.productive_seconds)
            watch.roll_back(checkpoint.step, state.extras.extensions.get(watch.name))
            tries_left = watch.tries_left(checkpoint.step)
            control.record_rolled_back(RolledBack(onset, from_step, checkpoint, tries_left))

    def _restore(self, before_step: int) -> tuple[Checkpoint, State] | None:
        assert self.restore
        try:
            with self._run.pausing("other"):
                return self.restore(before_step)
        except RanksLostError:
            raise
        except Exception as error:
            self._run.warn(f"the rollback has failed: {cause_of(error)}")
            return None

    def _advise(self, folder: Path) -> Advice:
        run = self._run
        if threading.get_ident() == run.thread:
            run.read_tensors(wait=True)
        with run.lock:
            run.fold()
            self.folders.add(folder)
            return Advice(self.watch.signs.since_step, self.is_resumable())

    def _set_doubted_aside(self) -> None:
        """So that the good checkpoint is the one that a resume picks."""
        run, since = self._run, self.watch.signs.since_step
        if run.peers.rank or since is None:
            return
        for folder in self.folders.copy():
            try:
                set_doubted_aside(folder, since)
            except OSError as error:
                run.warn(f"a resume may pick a checkpoint from after step {since}: {error}")

    def _warn_if_short(self) -> None:
        run, position = self._run, self._run.position
        is_short = position.total_steps and not position.plan_met
        if run.undone_steps and is_short and run.control.stop_reason == "completed":
            run.warn(
                f"the loop has ended at step {position.step} of {position.total_steps}. To make up "
                "for the steps that a rollback undoes, count them with `for step in rec.steps()`"
            )

    def _warn_if_blind(self) -> None:
        run, wanted = self._run, self._run.settings.watch
        is_relied_on = wanted is not None or bool(self._remedy)
        may_be_a_score = run.schedule.evaluate.resolved() and not run.control.evaluations.count
        is_seen = self.watch.memory.scalar is not None or not self.watch.leads
        if is_relied_on and run.steps_here and not (is_seen or may_be_a_score):
            names = ", ".join(run.scalars.names) or "none"
            run.warn(
                f"the guard watches {wanted or 'loss'!r}, but the scalars are: {names}. "
                "Give it to step(), or name another with watch=",
                "nothing to watch",
            )
