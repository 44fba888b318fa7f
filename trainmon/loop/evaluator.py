"""Carries out an evaluation, and unwinds it when the run has to save and go."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

from trainmon.core.events import Evaluated, EvaluationCut
from trainmon.core.intents import URGENT, Intents
from trainmon.loop.run import Run
from trainmon.runtime import loaders
from trainmon.runtime.distributed.peers import RanksLostError
from trainmon.runtime.grace import grace_in_force
from trainmon.runtime.isolation import modes_kept, open_loaders_kept, random_state_kept

T = TypeVar("T")


class CutShort(BaseException):
    """Unwinds an evaluation, so that no code takes a part of a pass for the whole."""


@dataclass
class _InProgress:
    is_scripted: bool
    quorum: int | None  # it can be cut once this many ranks are in a pass; with None, never
    undo: ExitStack  # closing it puts back the random state, and the like
    scores: Mapping[str, float] = field(default_factory=dict)
    recorded: dict[str, None] = field(default_factory=dict)  # names, in their order
    is_worth_finishing: bool = False  # a resume could not carry on exactly where it was cut
    hurried_since: float = math.inf


class Listener(Protocol):
    def before_evaluation(self) -> Iterable[Any]:
        """Returns more generators to put back after one that the script does not have."""

    def on_cut(self) -> None:
        """Every rank has unwound the evaluation."""

    def before_pass(self, loader: object) -> None: ...

    def on_scores(self, names: Iterable[str]) -> None:
        """Every rank has finished the callback."""


class Evaluator:
    """An evaluation may change the random state only if the script has it without trainmon too.

    Those are the ones that nothing asked for, and those with a `scripted` intent.
    """

    def __init__(
        self, run: Run, callback: Callable[[int], object] | None, scripted: Intents
    ) -> None:
        self._run, self.callback, self._scripted = run, callback, scripted
        self.current: _InProgress | None = None
        self.listener: Listener | None = None
        self._passes = 0, 0  # a step, and how many passes have begun at it

    def evaluate(self, *, optional: bool, is_last_chance: bool) -> None:
        """By the callback, which the ranks leave together."""
        try:
            with (
                self._timed(frozenset(), quorum=1) as evaluation,
                nullcontext() if evaluation.is_scripted else modes_kept(),
            ):
                evaluation.is_worth_finishing = is_last_chance
                evaluation.scores = self._publish(self._call(optional))
        except CutShort:
            if self.listener:
                self.listener.on_cut()
        except Exception as error:
            if not optional or isinstance(error, RanksLostError):
                raise
            self._run.warn(
                f"an evaluation failed, and training goes on: {self._run.cause_of(error)}"
            )
        else:
            if self.listener:
                self.listener.on_scores(evaluation.scores)

    @contextmanager
    def evaluating(self, intents: Intents = frozenset(), *, may_cut: bool) -> Iterator[None]:
        """By the loop. A rank that is in no pass could not be unwound, so it takes all of them."""
        quorum = self._run.peers.size if may_cut else None
        if self.current:
            yield
            return
        with self._timed(intents, quorum) as evaluation:
            evaluation.is_worth_finishing = True
            yield

    def note_scores(self, scalars: Mapping[str, object]) -> None:
        """What is recorded during an evaluation is among its scores."""
        for name, value in scalars.items():
            if self.current and value is not None and name in self._run.scalars.names:
                self.current.recorded[name] = None

    def batches(self, iterable: Iterable[T]) -> Iterator[T]:
        """A pass within the evaluation: whole on every rank, or CutShort on every rank."""
        assert self.current
        run, evaluation, step = self._run, self.current, self._run.position.step
        self._passes = step, self._passes[1] + 1 if self._passes[0] == step else 1
        limit = run.peers.batch_limit(str(self._passes), evaluation.quorum or 1)
        if self.listener:
            self.listener.before_pass(iterable)
        evaluation.undo.enter_context(random_state_kept(iterable))
        began, length = run.clock(), loaders.declared_length(iterable)
        for done, batch in enumerate(iterable):
            hurry = run.control.is_urgent(run.clock()) or bool(run.peers.upcoming() & URGENT)
            if hurry and evaluation.is_worth_finishing and length and done < length:
                hurry = not self._can_spare((run.clock() - began) / (done or 1) * (length - done))
            if hurry and not evaluation.quorum:
                run.warn(
                    "finishing the evaluation before the last save, which only the loop can make. "
                    "With a `save` callback, a signal or the deadline cuts an evaluation short",
                    "uncut",
                )
            elif not limit.allows(done, hurry=hurry):
                raise CutShort
            run.timeline.marked = run.clock()
            yield batch
        if not limit.finish():
            raise CutShort

    def _can_spare(self, seconds: float) -> bool:
        """Whether that is under a quarter of the time that the last save leaves."""
        assert self.current
        run, evaluation, now = self._run, self.current, self._run.clock()
        evaluation.hurried_since = min(evaluation.hurried_since, now)
        ends = [run.schedule.deadline.at] if run.schedule.deadline else []
        if run.signals.received or not ends:
            grace = grace_in_force(run.settings.grace_period, run.job)
            ends.append(evaluation.hurried_since + grace.seconds)
        spare = min(ends) - evaluation.hurried_since - (run.control.saves.longest_seconds or 0.0)
        return now + seconds < evaluation.hurried_since + spare / 4

    @contextmanager
    def _timed(self, intents: Intents, quorum: int | None) -> Iterator[_InProgress]:
        run, step = self._run, self._run.position.step
        with run.controlling() as control:
            intents = control.begin_evaluation(intents)
        is_scripted = not intents or bool(intents & self._scripted)
        undo = random_state_kept(others=self.listener.before_evaluation() if self.listener else ())
        self.current = evaluation = _InProgress(is_scripted, quorum, undo)
        evaluation.undo.enter_context(open_loaders_kept())
        outcome: Evaluated | EvaluationCut | str
        try:
            with run.pausing("evaluate") as pause:
                yield evaluation
                run.read_tensors(wait=True)
            numbers = run.scalars.numbers()
            recorded = {name: numbers[name] for name in evaluation.recorded if name in numbers}
            outcome = Evaluated(step, pause.seconds, evaluation.scores or recorded)
            with run.lock:
                run.forecast.add_pause("evaluate", pause.seconds, step)
        except BaseException as error:
            outcome = EvaluationCut(step) if isinstance(error, CutShort) else run.cause_of(error)
            raise
        finally:
            self.current = None
            # Or the weights would depend on when a timer fired, or a request or a signal came.
            if not is_scripted or isinstance(outcome, EvaluationCut):
                evaluation.undo.close()
            with run.controlling() as control:
                control.record_evaluation(outcome, run.clock())

    def _call(self, optional: bool) -> object:
        assert self.callback

        def meet(*own: str) -> Intents:
            return self._run.peers.union("end an evaluation", set(own))

        try:
            scores = self.callback(self._run.position.step)
        except CutShort:
            meet("cut")
            raise
        except Exception as error:
            if optional and "cut" in meet("failed"):
                raise CutShort from error
            raise
        if others := meet():
            raise CutShort if "cut" in others else RuntimeError("it failed on another rank")
        return scores

    def _publish(self, scores: object) -> dict[str, float]:
        """An odd score is not worth the evaluation, nor the save that comes after it."""
        run = self._run
        if not isinstance(scores, Mapping):
            if scores is not None:
                run.warn(
                    f"ignoring the {type(scores).__name__} that `evaluate` returned: to publish "
                    "scores, return a mapping such as {'eval_loss': 0.3}",
                    "scores",
                )
            return {}
        for name, value in scores.items():
            run.record(str(name), value)
        run.read_tensors(wait=True)
        numbers = run.scalars.numbers()
        given = (str(name) for name, value in scores.items() if value is not None)
        return {name: numbers[name] for name in given if name in numbers}
