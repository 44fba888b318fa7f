"""Decides what a run does between two steps. It alone owns that state, and it does no I/O.

Invariants, which tests/core/test_control.py checks for one rank and for many:
  1. At a boundary the order is log, evaluate, roll back, save, stop.
  2. An action depends only on what all ranks share: agreed intents, the position, and outcomes.
     A rank's own timers, requests and signals show in `wanted()`, and count once they are agreed.
  3. An intent stays due until its action begins, or the loop has ignored the offer of it.
  4. At most one save is under way. A step counts as saved only once that save has succeeded.
  5. Every stop but "stop:unsaved" ends with a checkpoint that holds everything, or with an error,
     unless `refuse_saves` was called, or the run is broken or stops as diverged. After
     `allow_unsaved_completion`, a run that completes may end with neither.
  6. An evaluation that a stop displaces is owed: the checkpoint says so, and a resume runs it.
  7. A request ends as done only if its action was completed, and causes at most one.
  8. The run is judged before each save. Unless it is sound, no save is made by the schedule.
"""

import math
from collections.abc import Iterator, Mapping, Set
from dataclasses import dataclass
from typing import Literal

from trainmon.core import actions, events
from trainmon.core.actions import NOTHING_DUE, Action, Due, Meet
from trainmon.core.evaluations import Evaluation, Evaluations
from trainmon.core.intents import (
    ANEW,
    LAPSING,
    MERGING,
    PLANNED,
    PROMPT,
    TABLE,
    URGENT,
    Intent,
    Intents,
    Kind,
    label,
    of_kind,
)
from trainmon.core.intervals import parse_every
from trainmon.core.position import Position
from trainmon.core.requests import Requests
from trainmon.core.saves import Contents, Health, SaveAttempt, Saves
from trainmon.core.schedule import Schedule
from trainmon.core.state import Owed
from trainmon.core.status import Checkpoint, StopReason, Trigger
from trainmon.core.steps import Steps
from trainmon.core.timers import Timers

Boundary = Literal[
    "load",  # a state was loaded, and the weights that go with it may not be yet
    "between",  # no batch is in the loop's hands, as before the first of a resumed run
    "substep",  # a framework has already taken a later step, which is counted next
    "step",
    "tail_end",  # the loop has run its code after `step()`, and asks for more
    "pass_end",  # the data has ended, and the rest of the epoch's body is to come
    "epoch_end",
    "body_end",  # an epoch's end, where the loop is known to have nothing left to do for it
    "exit",
]

# A loop that saves by itself is sure to look at `Due` only after a step. At an epoch's end, a
# signal or a request therefore waits for the next one.
_SAVE_IS_SEEN = ("step", "tail_end", "between", "exit")

IGNORED_SIGNAL_SECONDS = 10.0
MAX_DEFERRALS = 1000  # steps of one iteration, for whose end a save or a stop waits
_NOT_SAVED = (
    "nothing was saved: the Recorder has no `save` callback, and the loop did not answer Due.save "
    "with `with rec.saving():`"
)
_NOT_RESUMABLE = "the run was not finite at step {}, so that checkpoint is no place to resume from"
_NOT_EVALUATED = (
    "nothing was evaluated: the Recorder has no `evaluate` callback, and the loop did not answer "
    "Due.evaluate with `with rec.evaluating():`"
)


@dataclass(frozen=True)
class _Offer:
    """An action that has no callback, and so shows in `Due`."""

    boundary: Boundary
    step: int
    requests: list[str]
    is_seen: bool = False  # `step()` has returned it


class Control:
    """Its caller holds one lock around each call, except `ask`, `wanted` and `is_urgent`.

    Others may read `saves` and `evaluations`, but only this class changes them.
    """

    def __init__(
        self,
        position: Position,
        steps: Steps,
        schedule: Schedule,
        requests: Requests,
        callbacks: Set[Kind],
    ) -> None:
        self._position, self._steps, self._requests = position, steps, requests
        self._schedule, self._callbacks = schedule, callbacks
        self.saves, self.evaluations = Saves(), Evaluations(position)
        self._timers = Timers(schedule, steps, self.saves)
        self.stop_reason: StopReason | None = None
        self.error: str | None = None
        self._events: list[events.RunEvent] = []
        self._now = 0.0  # as of the latest boundary or outcome

        # Other threads read these. Only `_asked` is changed in place, since a signal adds to it.
        self._asked: set[Intent] = set()
        self._due: Intents = frozenset()
        self._stops: Intents = frozenset()  # those that have been carried out

        self._offers: dict[Kind, _Offer] = {}
        self._logged_step: int | None = None
        self._bodies_done = 0
        self._defers, self._deferrals = False, 0
        self._may_save, self._may_complete_unsaved = True, False
        self._health: Health = "sound"
        self._is_resumable = True
        self._health_step = 0  # at which it last changed
        self._signal_answered_at = math.inf

    # Deciding.

    def on(self, boundary: Boundary, intents: Intents, now: float) -> Iterator[Action]:
        """The actions for this boundary. Record the outcome of each before taking the next."""
        self._now = now
        defers = boundary == "step" and self._defers and self._deferrals < MAX_DEFERRALS
        self._deferrals = self._deferrals + 1 if defers and self.has_save_or_stop_due else 0
        if boundary in ("step", "substep"):
            self._withdraw_offers()
            yield from self._object_to_ignored_stop()
        self.hear(intents - LAPSING)
        if intents & LAPSING:  # a save or an evaluation since the agreement may have answered them
            yield Meet(intents & LAPSING)
        if self._take({"schedule"}):
            yield actions.Reschedule(self._start("schedule"))
            yield Meet({"log:time", "evaluate:time", "save:time"})
        if self._take({"settle"}):
            if self.saves.settle_at < math.inf:
                self.saves.settle_at = now + 1
            yield actions.SettleSave(wait=False)
        self._due |= self._scheduled(boundary)
        if boundary == "substep":
            return

        can_stop = (boundary in _SAVE_IS_SEEN and not defers) or (
            boundary in ("epoch_end", "body_end") and "save" in self._callbacks
        )
        if boundary == "exit":
            yield from self._meet_at_exit()
        elif boundary == "body_end" and can_stop:
            yield Meet(PROMPT)
        if boundary not in ("load", "tail_end"):
            yield from self._run_extensions(boundary)
            yield from self._evaluate(boundary)
        yield from self._judge(boundary, can_stop, defers)
        if "rollback" in self._due:
            if defers:
                return
            yield from self._roll_back(boundary)
        waits = self._waits_for_next_step(boundary)
        can_stop &= not waits
        if not (self._stops_due(can_stop) or defers or waits):
            yield from self._save_if_due(boundary, can_stop)
        if stops := self._take(self._stops_due(can_stop)):
            yield from self._stop(boundary, stops)
        # A loop that resumes complete may learn so only from a step, which is then one too many.
        overshot = self._steps.count == 1 and self._position.step - 1 == self._position.total_steps
        is_last_save_due = bool(stops) or boundary in ("tail_end", "between", "exit")
        if self._ends_with_save and is_last_save_due and not (overshot or defers):
            yield from self._save_last(boundary)
        if boundary == "exit":
            yield from self._wait_for_save()
            self._withdraw_offers(is_for_good=self.stop_reason == "completed")

    def _scheduled(self, boundary: Boundary) -> Intents:
        """What the intervals in steps and epochs ask for. It is the same on every rank."""
        position, intents = self._position, set[Intent]()
        if boundary in ("epoch_end", "body_end"):
            self._bodies_done = position.epoch if boundary == "body_end" else 0
            return self._after_epochs(position.epoch)
        if boundary in ("step", "substep"):
            intents |= self._schedule.at_step(position.step)
        if boundary == "step" and "stop:completed" in self._due:  # no end of the epoch will follow
            if position.closes_epoch or position.batches == position.epoch_batches:
                intents |= self._after_epochs(position.epoch + 1)
        elif boundary in ("step", "pass_end"):
            # The loop's own part has to show while it still looks, inside the epoch's body.
            kinds: set[Kind] = {"log", "evaluate"}
            kinds |= {"save"} if position.is_drained else set()
            intents |= of_kind(self._at_epoch_end(), *kinds - self._callbacks)
        return intents

    def _after_epochs(self, epochs: int) -> Intents:
        intents = self._schedule.after_epochs(epochs)
        return intents - {"evaluate:epoch"} if epochs == self.evaluations.done_epochs else intents

    def _at_epoch_end(self) -> Intents:
        """What the epoch's end will ask for, if that comes before any other step."""
        position = self._position
        if not position.closes_epoch:
            return frozenset()
        is_last = position.epoch + 1 == position.total_epochs
        return self._after_epochs(position.epoch + 1) | ({"save:final"} if is_last else set())

    def _is_held(self, kind: Kind, boundary: Boundary) -> bool:
        """Whether the same action comes later at this step, where one can serve for both."""
        if kind not in self._callbacks or "stop:completed" in self._due | self._stops:
            return False
        if (kind, boundary) == ("save", "pass_end"):  # it would count the epoch's body as done
            return True
        later = of_kind(self._at_epoch_end(), kind)
        if boundary in ("step", "pass_end"):
            later |= of_kind(self._due & {"evaluate:framework"}, kind)
        return bool(later) and of_kind(self._due, kind) <= MERGING

    def _run_extensions(self, boundary: Boundary) -> Iterator[Action]:
        step, logs = self._position.step, self._take(of_kind(self._due, "log"))
        if logs and self._logged_step != step:
            self._logged_step = step
            if "log" not in self._callbacks:
                self._offers["log"] = _Offer(boundary, step, [])
        else:
            logs = frozenset()
        yield actions.RunExtensions(logs | self._take(of_kind(self._due, "extension")))
        if logs:
            self._timers.restart("log", self._now)

    def _evaluate(self, boundary: Boundary) -> Iterator[Action]:
        if self.evaluations.is_done:
            self._take(of_kind(self._due, "evaluate"))
        intents = of_kind(self._due, "evaluate")
        if not intents or self._is_held("evaluate", boundary):
            return
        if boundary == "exit" and "evaluate" not in self._callbacks:
            return
        if refusal := self.evaluations.refusal:
            self._drop_evaluation(refusal, refusal)
            return
        # Meeting the other ranks is worth the wait: an evaluation could outlast a grace period.
        yield Meet(URGENT, self.evaluations.last_seconds or 0.0)
        if self._take({"short_of_time"}) and not self._due & URGENT:
            if intents.isdisjoint(PLANNED):
                warning = "skipping evaluations that would not fit before the deadline"
                self._drop_evaluation("skipped, as it would not fit before the deadline", warning)
                return
            self._due |= {"stop:time_limit"}
        # Where the loop has to take another step to save, no resume could come back to this one.
        is_last_chance = bool(intents & PLANNED) and not (
            boundary in _SAVE_IS_SEEN or "save" in self._callbacks or self.stop_reason
        )
        if (self._due | self._stops) & ({"stop:time_limit"} if is_last_chance else URGENT):
            self._take({"evaluate:request"})
            error = "skipped, as the run is saving and stopping"
            self._requests.finish(self._take_requests("evaluate"), error=error)
        elif "evaluate" in self._callbacks:
            # One that a loop without passes owes runs on entering, when not all may be set up.
            is_early = boundary == "between" and not (
                self._position.epoch or self._position.batches
            )
            yield actions.Evaluate(is_early or intents == {"evaluate:request"}, is_last_chance)
            yield Meet(PROMPT)  # such as the stop that early stopping has just asked for
            yield from self._give_up_if_no_job_is_long_enough()
        else:
            self._offer("evaluate", boundary)

    def _give_up_if_no_job_is_long_enough(self) -> Iterator[Action]:
        """For a cut evaluation that this job began with, and has spent most of its time on.

        The cut need not be the deadline's: a scheduler may send its signal well before that.
        """
        if not self.evaluations.was_cut or self._steps.count:
            return
        deadline = self._schedule.deadline
        yield Meet(frozenset(), deadline.limit_seconds / 2 if deadline else 0.0)
        if self._take({"short_of_time"}):
            self.evaluations.mark_done(of_kind(self._due, "evaluate"))
            self._drop_evaluation("", "giving up an evaluation that outlasts a whole job")

    def _drop_evaluation(self, error: str, warning: str) -> None:
        self._take(of_kind(self._due, "evaluate"))
        self._requests.finish(self._take_requests("evaluate"), error=error)
        self._timers.restart("evaluate", self._now)
        self._events.append(events.Warned(warning, warning))

    def _judge(self, boundary: Boundary, can_stop: bool, defers: bool) -> Iterator[Action]:
        if self.stop_reason:
            return
        if self._stops_due(can_stop):
            yield actions.RunExtensions({"judge:last"})
        elif self._could_save(boundary) and not defers:
            yield actions.RunExtensions({"judge"})

    def _roll_back(self, boundary: Boundary) -> Iterator[Action]:
        self._take({"rollback"})
        has_data = self._position.has_epochs_left and "stop:data_exhausted" not in self._due
        if has_data and boundary != "exit":
            yield from self._wait_for_save()
            yield actions.RunExtensions({"rollback"})
        else:
            self._due |= {"stop:diverged"}

    def _waits_for_next_step(self, boundary: Boundary) -> bool:
        """One more step shows whether an overflow was a lone one."""
        is_news = self._health == "unsure" and self._health_step == self._position.step
        return is_news and boundary not in ("load", "between", "exit") and not self._has_record

    @property
    def _has_record(self) -> bool:
        """A best score holds for its step alone, so its save can't wait."""
        return "save:best" in self._due and self._is_resumable

    def _could_save(self, boundary: Boundary) -> bool:
        is_due = bool(of_kind(self._due, "save")) and not self._is_held("save", boundary)
        is_free = not self.saves.under_way or boundary == "exit" or bool(self._due & ANEW)
        return is_due and is_free and self._may_save

    def _save_if_due(self, boundary: Boundary, can_stop: bool) -> Iterator[Action]:
        is_allowed = self._health == "sound" or "save:request" in self._due or self._has_record
        if not (is_allowed and self._could_save(boundary)):
            return
        if boundary == "exit" or self._due & ANEW:
            yield from self._wait_for_save()
        yield from self._save_now(boundary)
        if can_stop and not self.stop_reason:
            # If a signal came during this save, or it uses up the time, it can be the last.
            seconds = self.saves.blocked_seconds if "save" in self._offers else None
            yield Meet(URGENT, seconds or 0.0)
            if self._take({"short_of_time"}):
                self._due |= {"stop:time_limit"}

    def _save_now(self, boundary: Boundary) -> Iterator[Action]:
        if self._is_current(self.saves.contents):
            self._take(of_kind(self._due, "save"))
            last = self.saves.last
            self._requests.finish(self._take_requests("save"), path=last.path if last else None)
        elif "save" in self._callbacks:
            yield actions.Save()
            yield from self._raise_if_last_save_failed()
        else:
            self._offer("save", boundary)

    def _meet_at_exit(self) -> Iterator[Action]:
        if self.evaluations.was_cut:
            yield Meet(PROMPT)
            yield from self._give_up_if_no_job_is_long_enough()
        elif not self._ends_with_save:
            yield Meet(PROMPT - {"stop:time_limit"})  # a loop that is done needs no more time
        if self.evaluations.was_cut:
            self._position.reopen_body()
        elif self._position.stage == "drained":  # the loop has left at the end of an epoch's body
            self._bodies_done = self._position.stored_epoch
        if self.stop_reason is None:
            self._due |= {"stop:left"}

    def _stops_due(self, can_stop: bool) -> Intents:
        stops = of_kind(self._due, "stop")
        return stops if can_stop or stops - PROMPT else frozenset()

    def _stop(self, boundary: Boundary, stops: Intents) -> Iterator[Action]:
        is_first = self.stop_reason is None
        self._stops |= stops
        if self._health == "broken" and is_first and stops <= URGENT:
            self._stops |= {"stop:diverged"}  # or each new job would diverge in the same way
        if "stop:signal" in stops:
            self._signal_answered_at = min(self._signal_answered_at, self._now)
        if self._stops & URGENT and (self._owed() or self.evaluations.was_cut):
            self._stops -= {"stop:completed"}  # an evaluation is left for the next process
        if self.stop_reason in (None, "completed") and self.stop_reason != label(self._stops):
            self.stop_reason = reason = label(self._stops)
            self._events.append(events.Stopping(reason))
        if is_first:
            yield actions.EndTraining()
        if not self._ends_with_save:
            if "save:request" in self._due and self._may_save:
                yield from self._save_last(boundary)
            else:
                self._take(of_kind(self._due, "save"))
                self._requests.finish(self._take_requests("save"), error="stopped without saving")
            if self._has_diverged:
                self._requests.finish(self._start("stop:requested"))
        self._requests.finish(self._start("stop:unsaved"))

    def _save_last(self, boundary: Boundary) -> Iterator[Action]:
        if self.saves.under_way and not self._is_current(self.saves.under_way.contents):
            yield actions.SettleSave(wait=True)
        if save := self.saves.under_way:
            self._take(of_kind(self._due, "save"))
            save.requests += self._take_requests("save")
            save.is_last = True
        else:
            self._due |= {"save:final"}
            yield from self._save_now(boundary)
        # Several ranks can't leave it to the exit: scripts destroy their process group before it.
        if self._timers.world_size > 1:
            yield from self._wait_for_save()

    def _wait_for_save(self) -> Iterator[Action]:
        if self.saves.under_way:
            yield actions.SettleSave(wait=True)
        yield from self._raise_if_last_save_failed()

    def _raise_if_last_save_failed(self) -> Iterator[Action]:
        if error := self.take_last_save_error():
            yield actions.Raise(error)

    def _object_to_ignored_stop(self) -> Iterator[Action]:
        if self.stop_reason:
            advice = (
                f"training goes on after a stop ({self.stop_reason}): leave the loop with "
                "`if rec.due.stop: break`, or draw batches from rec.batches()"
            )
            # Without trainmon the signal would have ended the process, so it must not be lost.
            if self._now > self._signal_answered_at + IGNORED_SIGNAL_SECONDS:
                yield actions.Raise(RuntimeError(advice))
            self._events.append(events.Warned(advice, "ignored stop"))

    # Offers.

    def _offer(self, kind: Kind, boundary: Boundary) -> None:
        is_seen = boundary == "step" or (kind in self._offers and self._offers[kind].is_seen)
        requests = self._take_requests(kind)
        self._offers[kind] = _Offer(boundary, self._position.step, requests, is_seen)
        self._timers.restart(kind, self._now)
        if kind == "save":
            self.saves.retry_at = math.inf

    def _withdraw_offers(self, *, is_for_good: bool = False) -> None:
        """The loop has gone on. An offer made away from a step stands, as it may be unseen."""
        self._offers.pop("log", None)
        if (offer := self._offers.get("evaluate")) and (offer.is_seen or is_for_good):
            self._drop_evaluation(_NOT_EVALUATED, _NOT_EVALUATED)
        if not (offer := self._offers.get("save")):
            return
        is_lost = self.saves.step < offer.step
        if is_lost and self._due & {"save:epoch", "save:final"} and not self.stop_reason:
            return
        # A loop that never saves can still be stopped.
        is_missed = is_lost and bool(self._schedule.save.every or "save:request" in self._due)
        self._requests.finish(offer.requests, error=_NOT_SAVED if is_missed else None)
        if is_missed:
            self._events.append(events.Warned(f"at step {offer.step}, {_NOT_SAVED}", _NOT_SAVED))
        if not self._ends_with_save:  # the last one stands, even after the `with`
            del self._offers["save"]
            self._take(of_kind(self._due, "save"))

    @property
    def due(self) -> Due:
        offers, stop = self._offers, self.stop_reason is not None
        if offers or stop:
            return Due("save" in offers, "evaluate" in offers, "log" in offers, stop)
        return NOTHING_DUE

    @property
    def has_save_or_stop_due(self) -> bool:
        return bool(of_kind(self._due, "save", "stop")) or "rollback" in self._due

    # This rank's own intents.

    def ask(self, intent: Intent) -> None:
        """Safe from a signal handler."""
        self._asked.add(intent)

    def wanted(self) -> Intents:
        """What this rank would have all ranks agree on."""
        return self._news(self._requests.intents() | self._timers.fired | self._asked.copy())

    def wanted_at(self, meet: Meet, now: float) -> Intents:
        own = (self.wanted() | self._news(self._timers.expired(now))) & meet.among
        is_short = meet.seconds_needed and self._is_out_of_time(now + meet.seconds_needed)
        return own | {"short_of_time"} if is_short else own

    def hear(self, agreed: Intents) -> None:
        self._asked -= set(agreed)
        self._due |= agreed

    def is_urgent(self, now: float) -> bool:
        is_agreed = bool((self._due | self._stops) & URGENT)
        return is_agreed or "stop:signal" in self._asked or self._is_out_of_time(now)

    def read_timers(self, now: float) -> None:
        """On the training thread, so that no timer fires in the middle of a step."""
        self._timers.fired = self._timers.expired(now)

    def next_alarm(self) -> tuple[float, float]:
        """The time and the step from which a step's end has something to do."""
        position = self._position
        if self._due or self.due or self.wanted():
            return -math.inf, 0
        step = min(self._schedule.next_step(position.step), position.total_steps or math.inf)
        return min(self._timers.moments().values()), step

    def _news(self, own: Intents) -> Intents:
        """A run that has stopped has no deadline left to meet."""
        answered = self._stops & URGENT | ({"stop:time_limit"} if self.stop_reason else set())
        return own - self._due - answered

    def _is_out_of_time(self, now: float) -> bool:
        return not self.stop_reason and now >= self._timers.last_step_at()

    # Outcomes.

    def record_ranks(self, world_size: int) -> None:
        self._timers.world_size = world_size

    def defer_to_tail(self, defers: bool) -> None:
        """Whether the loop changes its state after `step()`, so that a save has to wait."""
        self._defers = defers

    def record_new_pass(self) -> None:
        """Where an epoch has several, the end of the one before was not the epoch's."""
        self.evaluations.done_epochs = None

    def record_extensions(self, raised: Intents, now: float) -> None:
        self._now = now
        self._asked |= set(raised)

    def record_verdict(self, health: Health, *, is_resumable: bool) -> None:
        if health != self._health:
            self._health, self._health_step = health, self._position.step
        self._is_resumable = is_resumable

    def record_rolled_back(self, rollback: events.RolledBack) -> None:
        """The step is saved again, with the place in the data that it now has."""
        self.record_verdict("sound", is_resumable=True)
        self._take({"stop:completed", "save:final", "save:best", "save:steps", "evaluate:steps"})
        self._due |= {"save:again"}
        self.evaluations.resume(is_done=False)
        self._logged_step, checkpoint = None, rollback.checkpoint
        self.saves.go_on_from(checkpoint, Contents(checkpoint.step), self._steps.seconds)
        self._events.append(rollback)

    def record_schedule(self, requests: list[str], changes: Mapping[str, str]) -> None:
        for setting, text in changes.items():
            self._schedule.by_setting[setting].every = parse_every(text, allow_auto=True)
            self._events.append(events.Rescheduled(setting, text))
        self._requests.finish(requests)

    def begin_evaluation(self, intents: Intents = frozenset()) -> Intents:
        """Due or not. Returns the intents that it answers."""
        intents |= self._take(of_kind(self._due, "evaluate"))
        self.evaluations.begin(Evaluation(intents, self._take_requests("evaluate")))
        self._timers.restart("evaluate", self._now)
        return intents

    def record_evaluation(
        self, outcome: events.Evaluated | events.EvaluationCut | str, now: float
    ) -> None:
        """A text is the cause of a failure."""
        evaluation, self._now = self.evaluations.end(outcome), now
        self._timers.restart("evaluate", now)
        error = outcome if isinstance(outcome, str) else None
        if isinstance(outcome, events.EvaluationCut):
            self._due |= evaluation.intents - {"evaluate:request"}
            error = "cut short, to save in time"
        if not isinstance(outcome, str):
            self._events.append(outcome)
        scores = outcome.scores if isinstance(outcome, events.Evaluated) else {}
        self._requests.finish(evaluation.requests, error=error, scores=scores)

    def begin_save(self, now: float) -> None:
        """Due or not. No other may be under way."""
        self._now = now
        trigger: Trigger = label(self._take(of_kind(self._due, "save"))) or "manual"
        contents = Contents(self._position.step, self._position.stored_epoch, bool(self._owed()))
        requests, is_last = self._take_requests("save"), self.stop_reason is not None
        seconds, is_resumable = self._steps.seconds, self._is_resumable
        self.saves.begin(SaveAttempt(contents, trigger, requests, seconds, is_last, is_resumable))
        self._timers.restart("save", now)

    def record_in_flight(self, since: float) -> None:
        self.saves.in_flight_since = since

    def record_part_written(self, now: float) -> None:
        """This rank's part of a background save is over, and the others' may be too."""
        self.saves.settle_at = now

    def record_saved(self, checkpoint: Checkpoint, blocked_seconds: float, now: float) -> None:
        save = self.saves.succeed(checkpoint)
        self._schedule.save.restarted = now
        self.measure_save(checkpoint.duration_seconds or 0.0, blocked_seconds)
        self._requests.finish(save.requests, path=checkpoint.path)
        self._events.append(events.Saved(checkpoint))
        if not save.is_resumable:
            self._events.append(events.Warned(_NOT_RESUMABLE.format(checkpoint.step), "unfit"))

    def record_save_failed(
        self,
        error: BaseException,
        cause: str,
        traceback: str | None,
        now: float,
        *,
        ends_run: bool = False,
    ) -> None:
        save, retry = self.saves.fail(error, cause, now), None
        self._schedule.save.restarted = now
        if save.is_last and self.stop_reason == "completed" and self._may_complete_unsaved:
            self.take_last_save_error()
            self.refuse_saves()
        if not (save.is_last or ends_run):
            pace = self._steps.mean_seconds(), self._position.steps_per_epoch()
            interval = self._schedule.save.expected_seconds(*pace) or math.inf
            retry = min(self.saves.retry_at - now, interval)
        if traceback and (self.saves.failures > 1 or retry is None):
            traceback = ""
        self._requests.finish(save.requests, error=cause)
        self._events.append(events.SaveFailed(save.contents.step, cause, retry, traceback))

    def record_moved(self, step: int, path: str) -> None:
        self.saves.locate(step, path)

    def measure_save(self, seconds: float, blocked_seconds: float) -> None:
        self.saves.measure(seconds, blocked_seconds)
        self._schedule.tune_saves(self.saves.blocked_seconds or 0.0)

    def take_last_save_error(self) -> BaseException | None:
        error, self.saves.last_error = self.saves.last_error, None
        return error

    def take_events(self) -> list[events.RunEvent]:
        taken, self._events = self._events, []
        return taken

    def refuse_evaluations(self, reason: str) -> None:
        self.evaluations.refusal = reason

    def ignore_deadline(self) -> None:
        """For a run that can't save, and so gains nothing by stopping early."""
        self._timers.heeds_deadline = False

    def refuse_saves(self) -> None:
        """What is in memory is no longer fit to resume from, and the run is about to stop."""
        self._may_save = False

    def allow_unsaved_completion(self) -> None:
        """The last save of a run that completes is tried once, and its failure only reported."""
        self._may_complete_unsaved = True

    def abort(self, reason: Literal["error", "stalled", "left"], error: str | None = None) -> None:
        """Ends the run with no further action. "left" is a sys.exit() that is no failure."""
        self.stop_reason = self.reason_on_leaving() if reason == "left" else reason
        self.error = error

    def reason_on_leaving(self) -> StopReason:
        is_signalled = "stop:signal" in self._asked or "stop:signal" in self._due
        return self.stop_reason or ("signal" if is_signalled else "completed")

    # What a checkpoint carries to the next process.

    def owed(self) -> Owed:
        is_evaluated = self.evaluations.is_done or (
            self._will_evaluate and bool(self._due & PLANNED)
        )
        return Owed(evaluations=sorted(self._owed()), is_evaluated=is_evaluated)

    def record_resumed(self, checkpoint: Checkpoint, owed: Owed) -> None:
        self._due = of_kind(TABLE.keys() & owed.evaluations, "evaluate")
        self.evaluations.resume(is_done=owed.is_evaluated)
        self._offers.clear()
        contents = Contents(checkpoint.step, self._position.epoch, bool(self._owed()))
        self.saves.go_on_from(checkpoint, contents, self._steps.seconds)
        self._events.append(events.Resumed(checkpoint.step, checkpoint.path))

    def _owed(self) -> Intents:
        """The evaluations that a resume from this moment would have to run."""
        evaluations = self.evaluations
        if (
            evaluations.is_done
            or evaluations.under_way
            or evaluations.refusal
            or self._will_evaluate
        ):
            return frozenset()
        return of_kind(self._due | self._at_epoch_end(), "evaluate") - {"evaluate:request"}

    def _is_current(self, contents: Contents) -> bool:
        is_same = (contents.step, contents.owes_evaluation) == (
            self._position.step,
            bool(self._owed()),
        )
        return is_same and contents.epoch >= self._bodies_done and not self._due & ANEW

    @property
    def _will_evaluate(self) -> bool:
        """Whether the loop has an offer in its hands. It may answer `Due.save` first."""
        if (offer := self._offers.get("evaluate")) is None:
            return False
        if "save" in self._callbacks:  # a run that is to go on saves again once it has evaluated
            is_unfinished = self.stop_reason not in (None, "completed")
            return offer.boundary in ("step", "pass_end") and not is_unfinished
        if offer.boundary == "step":  # it may look for an epoch's only behind its `break`
            return "evaluate:epoch" not in self._due or self.stop_reason == "completed"
        return offer.boundary == "pass_end" or self.stop_reason is not None

    @property
    def _ends_with_save(self) -> bool:
        return bool(self._stops - {"stop:unsaved"}) and self._may_save and not self._has_diverged

    @property
    def _has_diverged(self) -> bool:
        """Then a stop has nothing worth saving."""
        return self._health == "broken" or "stop:diverged" in self._stops

    def _take(self, intents: Intents) -> Intents:
        taken = self._due & intents
        self._due = self._due - taken
        return taken

    def _start(self, intent: Intent) -> list[str]:
        return self._requests.start(intent, self._position.step)

    def _take_requests(self, kind: Kind) -> list[str]:
        """Those behind the standing offer, which ends here, and those that have come since."""
        offer = self._offers.pop(kind, None)
        requests = (offer.requests if offer else []) + self._start(f"{kind}:request")
        self._requests.move(requests, self._position.step)
        if kind == "save" and self._ends_with_save:
            requests += self._start("stop:requested")
        return requests
