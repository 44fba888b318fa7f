"""Which evaluation is under way, and which step and epoch have had theirs."""

from typing import NamedTuple

from trainmon.core.events import Evaluated, EvaluationCut
from trainmon.core.intents import PLANNED, Intents
from trainmon.core.position import Position


class Evaluation(NamedTuple):
    intents: Intents
    requests: list[str]


class Evaluations:
    def __init__(self, position: Position) -> None:
        self._position = position
        self.count = 0
        self.last_seconds: float | None = None
        self.under_way: Evaluation | None = None
        self.refusal: str | None = None  # why there can be none
        self.done_epochs: int | None = None
        self._done_step: int | None = None
        self._cut_step: int | None = None

    @property
    def is_done(self) -> bool:
        """Whether the planned evaluation of this step has begun."""
        return self._done_step == self._position.step

    @property
    def was_cut(self) -> bool:
        return self._cut_step == self._position.step

    def mark_done(self, intents: Intents) -> None:
        """With no intents it is the loop's own, which stands in for a planned one."""
        self._cut_step = None
        if not intents or intents & PLANNED:
            self._done_step = self._position.step
        if "evaluate:epoch" in intents and self._position.closes_epoch:
            self.done_epochs = self._position.epoch + 1

    def resume(self, *, is_done: bool) -> None:
        self._done_step = self._position.step if is_done else None

    def begin(self, evaluation: Evaluation) -> None:
        self.under_way = evaluation
        self.mark_done(evaluation.intents)

    def end(self, outcome: Evaluated | EvaluationCut | str) -> Evaluation:
        assert self.under_way
        evaluation, self.under_way = self.under_way, None
        if isinstance(outcome, Evaluated):
            self.count += 1
            self.last_seconds = outcome.seconds
        elif isinstance(outcome, EvaluationCut):
            self._done_step = self.done_epochs = None
            self._cut_step = outcome.step
        return evaluation
