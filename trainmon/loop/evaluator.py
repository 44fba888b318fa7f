"""Sees each evaluation through, and cuts it short when the run has to save and go."""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import TypeVar

from trainmon.core.intervals import format_duration
from trainmon.loop.run import Run
from trainmon.runtime.distributed.peers import BatchLimit

logger = logging.getLogger("trainmon")
T = TypeVar("T")

_IGNORED = (
    "nothing was evaluated: the Recorder has no `evaluate` callback, and the loop did not answer "
    "Due.evaluate with `with rec.evaluating():`"
)


class Evaluator:
    def __init__(
        self, run: Run, callback: Callable[[int], object] | None, in_a_hurry: Callable[[], bool]
    ) -> None:
        self._run, self._callback, self._in_a_hurry = run, callback, in_a_hurry
        self._offered: list[str] | None = None  # the requests behind Due.evaluate
        self._limits: list[BatchLimit] | None = None  # while evaluating: one for each pass
        self._begun = 0
        self._cut_step: int | None = None
        self.evaluated_step: int | None = None
        self.impossible: str | None = None  # why a framework has nothing to evaluate

    @property
    def has_callback(self) -> bool:
        return self._callback is not None

    @property
    def offered(self) -> bool:
        return self._offered is not None

    @property
    def active(self) -> bool:
        return self._limits is not None

    @property
    def was_cut(self) -> bool:
        """Also just after it, where a loop may go on to record its score."""
        if self._limits is None:
            return self._cut_step == self._run.position.step
        return any(limit.was_cut() for limit in self._limits)

    def evaluate(self) -> None:
        run = self._run
        if self.impossible:
            run.warn(self.impossible, once="impossible evaluation")
            self.skip(self.impossible)
            return
        self._offered = self._take_requests()
        run.schedule.evaluate.restarted = run.clock()
        if self._callback:
            with self.evaluating():
                scores = self._callback(run.position.step)
                if not self.was_cut:
                    self._publish(scores)

    def skip(self, reason: str) -> None:
        """Fails the requests for an evaluation that will not take place."""
        run = self._run
        run.requests.finish(self._take_requests(), error=reason)
        run.schedule.evaluate.restarted = run.clock()

    def withdraw_offer(self, *, warn: bool) -> None:
        requests, self._offered = self._offered, None
        if requests is not None:
            self._run.requests.finish(requests, error=_IGNORED)
            if warn:
                self._run.warn(_IGNORED, once="ignored evaluation")

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        if self.active:  # inside the evaluate callback
            yield
            return
        run, step = self._run, self._run.position.step
        requests = self._take_requests()
        self._limits, self.evaluated_step = [], step
        self._begun += 1
        try:
            with run.pausing("evaluate") as pause:
                yield
                was_cut = self.was_cut
                run.read_tensors(wait=True)
        except BaseException as error:
            run.requests.finish(requests, error=f"{type(error).__name__}: {error}")
            raise
        finally:
            self._limits = None
            run.schedule.evaluate.restarted = run.clock()
            run.alarm.ring()
        if was_cut:
            self._cut_step = step
            run.note("evaluate", "Cut an evaluation short, to save in time")
            logger.info("cut the evaluation at step %d short, to save in time", step)
            run.requests.finish(requests, error="cut short, to save in time")
            return
        with run.lock:
            run.evaluations += 1
            run.last_evaluation_seconds = pause.seconds
            run.forecast.add_pause("evaluate", pause.seconds, step)
        run.note("evaluate", f"Evaluated step {step} in {format_duration(pause.seconds)}")
        run.requests.finish(requests)

    def batches(self, iterable: Iterable[T]) -> Iterator[T]:
        """A pass within the evaluation. It yields at least one batch, so a mean can be taken."""
        assert self._limits is not None
        run = self._run
        limit = run.ranks.batch_limit(f"{self._begun}/{len(self._limits)}")
        self._limits.append(limit)
        for done, batch in enumerate(iterable):
            if not limit.allows(done, hurry=done > 0 and self._in_a_hurry()):
                return
            run.timeline.marked = run.clock()
            yield batch

    def _take_requests(self) -> list[str]:
        """Those behind the standing offer, which ends here, and those that have come since."""
        offered, self._offered = self._offered or [], None
        return offered + self._run.requests.start("evaluate:request", self._run.position.step)

    def _publish(self, scores: object) -> None:
        """An odd score is not worth the evaluation, nor the save that comes after it."""
        run = self._run
        if not isinstance(scores, Mapping):
            if scores is not None:
                run.warn(
                    f"ignoring the {type(scores).__name__} that `evaluate` returned: to publish "
                    "scores, return a mapping such as {'eval_loss': 0.3}",
                    once="scores",
                )
            return
        for name, value in scores.items():
            run.scalars.put(str(name), value)
        run.read_tensors(wait=True)
        numbers = run.scalars.numbers()
        shown = (f"{name!s} {numbers[str(name)]:.4g}" for name in scores if str(name) in numbers)
        logger.info("evaluated step %d: %s", run.position.step, ", ".join(shown))
