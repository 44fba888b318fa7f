"""A job in memory. Each rank has a real `Control` and `Agreement`, and a clock of its own.

A rank's training thread is a generator, which yields wherever another thread could come in. A
seeded scheduler interleaves those threads and the ranks' listeners. Nothing here decides anything:
it carries out actions as the dispatcher does, and notes what happened.
"""

import functools
import math
from dataclasses import dataclass, field

from trainmon.core import actions, events
from trainmon.core.agreement import Agreement, combine
from trainmon.core.control import Control
from trainmon.core.deadline import Deadline
from trainmon.core.intents import URGENT, of_kind
from trainmon.core.intervals import parse_every
from trainmon.core.position import Position
from trainmon.core.requests import Requests
from trainmon.core.schedule import Schedule
from trainmon.core.state import Extras
from trainmon.core.status import Checkpoint
from trainmon.core.steps import Steps


@dataclass(frozen=True)
class Plan:
    ranks: int = 1
    epochs: int = 2
    batches: int = 5
    every: tuple[str, str, str] = ("off", "off", "off")  # save, evaluate, log
    callbacks: frozenset[str] = frozenset({"save", "evaluate", "log"})
    time_limit: float | None = None
    overflows: frozenset[int] = frozenset()  # the steps whose loss is not finite


@dataclass
class Write:
    """One rank's part of a save."""

    step: int
    stored: tuple
    fails: bool
    is_over: bool


@dataclass
class Crossing:
    boundary: str
    step: int
    was_saving: bool = field(compare=False)
    actions: list[str] = field(default_factory=list)


class SaveError(Exception):
    pass


class Rank:
    def __init__(self, job, rng, agreement):
        plan = job.plan
        self.job, self.agreement = job, agreement
        self.pace, self.eagerness = rng.uniform(0.05, 1), rng.uniform(0.3, 1)
        self.now, self.step_seconds = rng.uniform(0, 1e6), rng.uniform(0.5, 2)
        self.position, self.steps = Position(None, plan.epochs), Steps(10)
        self.schedule = Schedule(*map(parse_every, plan.every), mtbf_seconds=1e5)
        self.schedule.restart(self.now)
        if plan.time_limit:
            self.schedule.deadline = Deadline(self.now + plan.time_limit, plan.time_limit)
        self.requests = Requests(self.ring)
        self.control = Control(
            self.position, self.steps, self.schedule, self.requests, plan.callbacks
        )
        self.control.record_ranks(plan.ranks)
        self.rung, self.alarm = True, (-math.inf, 0)
        self.next_save = "succeeds"
        self.write = self.proposal = self.error = None
        self.meetings = 0
        self.crossings, self.evaluated, self.attempted, self.saved = [], [], [], {}
        self.triggers = []
        self.thread = self.train()

    def ring(self):
        self.rung = True

    def resume(self, place, extras, evaluated):
        self.position.move_to(place, extras)
        self.control.record_resumed(Checkpoint(place.step, None, 0.0), extras.owed)
        self.evaluated, self.saved = [*evaluated], {place.step: (place, extras, evaluated)}

    def train(self):
        position, control = self.position, self.control
        try:
            if self.completion() or control.owed().evaluations:
                yield from self.cross("between", self.completion())
            while not control.stop_reason:
                yield from self.take_pass()
                if not control.stop_reason:
                    position.stage = "drained"
                    yield from self.cross("pass_end")
                if not control.stop_reason:
                    position.finish_epoch()
                    yield from self.cross("body_end", self.completion())
            yield from self.cross("exit")
        except SaveError as error:
            self.error = error

    def completion(self):
        return {"stop:completed"} if self.position.plan_met else set()

    def take_pass(self):
        position, control, batches = self.position, self.control, self.job.plan.batches
        position.begin_pass(batches, None, self.job.plan.ranks)
        while position.batches < batches and not control.stop_reason:
            position.batches += 1
            if position.batches == batches:
                position.stage, self.rung = "last_batch", True
            yield
            self.now += self.step_seconds
            self.steps.unfolded.append(self.step_seconds)
            self.steps.fold(position.step + 1)
            position.batches_at_step = position.batches
            position.step += 1
            yield
            if self.rung or self.now >= self.alarm[0] or position.step >= self.alarm[1]:
                yield from self.after_step()

    def after_step(self):
        control, agreement, step = self.control, self.agreement, self.position.step
        if self.job.plan.ranks == 1:
            control.read_timers(self.now)
            yield from self.cross("step", control.wanted())
        else:
            while agreement.must_wait(step, control.wanted(), self.now):
                yield
            yield from self.cross("step", agreement.due(step))
        self.rung, self.alarm = False, control.next_alarm()
        if self.job.plan.ranks > 1:
            self.rung |= agreement.done(step, control.wanted(), self.now)

    def cross(self, boundary, intents=frozenset()):
        control, crossing = self.control, Crossing(boundary, self.position.step, bool(self.write))
        self.crossings.append(crossing)
        self.ring()  # as each change to `Control` does
        for action in control.on(boundary, frozenset(intents), self.now):
            if not isinstance(action, actions.RunExtensions):
                crossing.actions.append(type(action).__name__)
            elif of_kind(action.intents, "log"):
                crossing.actions.append("Log")
            yield from self.carry_out(action)
            yield
        control.read_timers(self.now)
        if boundary != "exit" and control.due.evaluate:
            crossing.actions.append("own evaluation")
            yield from self.evaluate(may_cut=False)
        if boundary != "exit" and control.due.save:
            crossing.actions.append("own save")
            yield from self.settle(wait=True)
            yield from self.save()
            if control.stop_reason and self.job.plan.ranks > 1:
                yield from self.settle(wait=True)
            if error := control.take_last_save_error():
                raise error

    def carry_out(self, action):
        control = self.control
        match action:
            case actions.Meet():
                own = control.wanted_at(action, self.now)
                own |= self.agreement.upcoming() & URGENT & action.among
                control.hear(frozenset().union(*(yield from self.meet(action.among, own))))
            case actions.Reschedule(requests):
                changes = yield from self.meet("share", self.requests.parameters(requests))
                control.record_schedule(requests, changes[0])
            case actions.RunExtensions(intents):
                if intents & {"judge", "judge:last"}:
                    yield from self.judge()
                control.record_extensions(frozenset(), self.now)
            case actions.Evaluate():
                yield from self.evaluate(may_cut=not action.is_last_chance)
            case actions.Save():
                yield from self.save()
            case actions.SettleSave(wait):
                yield from self.settle(wait=wait)
            case actions.EndTraining():
                yield from self.meet("stop", None)
            case actions.Raise(error):
                raise error

    def meet(self, purpose, value):
        """Waits for all ranks, and returns their values."""
        meeting = self.job.meetings.setdefault(self.meetings, {})
        self.meetings += 1
        meeting[self] = (purpose, self.position.step), value
        while len(meeting) < len(self.job.ranks):
            yield
        first = self.job.ranks[0]
        assert meeting[self][0] == meeting[first][0], "the ranks came for different things"
        if self.meetings - 1 not in self.job.results:
            self.job.results[self.meetings - 1] = [meeting[rank][1] for rank in self.job.ranks]
        return self.job.results[self.meetings - 1]

    def judge(self):
        """As the guard does, which meets the other ranks."""
        step, overflows = self.position.step, self.job.plan.overflows
        yield from self.meet("judge", None)
        health = "sound" if step not in overflows else "unsure"
        health = "broken" if {step - 1, step} <= overflows else health
        self.control.record_verdict(health, is_resumable=health == "sound")

    def evaluate(self, *, may_cut):
        step = self.position.step
        self.control.begin_evaluation()
        yield
        self.now += 3
        hurries = yield from self.meet("evaluate", self.control.is_urgent(self.now))
        if may_cut and any(hurries):
            self.control.record_evaluation(events.EvaluationCut(step), self.now)
        else:
            self.evaluated.append(step)
            self.control.record_evaluation(events.Evaluated(step, 3, {}), self.now)

    def save(self):
        assert self.write is None, "two saves are under way"
        control, position = self.control, self.position
        control.begin_save(self.now)
        self.attempted.append(position.step)
        self.triggers.append((position.step, control.saves.under_way.trigger))
        extras = Extras(pass_is_over=position.pass_is_over, owed=control.owed())
        # An offer in the loop's hands is answered before the loop's own save, but after a callback.
        stored = position.place(), extras, self.evaluated + [position.step] * control.due.evaluate
        fate, self.next_save = self.next_save, "succeeds"
        self.write = Write(position.step, stored, "fails" in fate, "later" not in fate)
        self.now += 1
        if not self.write.is_over:
            control.record_in_flight(self.now)
        yield from self.settle(wait=False)

    def finish_write(self):
        """As the thread of a background save does."""
        if self.write and not self.write.is_over:
            self.write.is_over, self.rung = True, True
            if self.job.plan.ranks == 1:
                self.record([self.write])
            else:
                self.control.record_part_written(self.now)

    def settle(self, *, wait):
        if not (write := self.write):
            return
        write.is_over |= wait
        parts = yield from self.meet("finish a save", Write(**vars(write)))
        if all(part.is_over for part in parts):
            self.record(parts)
        elif write.is_over and self.control.saves.in_flight_since is None:
            self.control.record_in_flight(self.now)
            self.control.record_part_written(self.now + 1)

    def record(self, parts):
        write, self.write = self.write, None
        if any(part.fails for part in parts):
            self.control.record_save_failed(SaveError(), "SaveError", None, self.now)
        else:
            self.saved[write.step] = write.stored
            self.control.record_saved(Checkpoint(write.step, str(write.step), 0.0, 1), 1, self.now)


class Job:
    """One process of each rank, from its start to its exit."""

    def __init__(self, plan, rng, stored=None, agreement=Agreement):
        self.plan, self.rng, self.meetings, self.results = plan, rng, {}, {}
        self.ranks = [Rank(self, rng, agreement()) for _ in range(plan.ranks)]
        self.running, self._listening, self._decision = list(self.ranks), [], None
        for rank in self.ranks if stored else ():
            rank.resume(*stored)

    def move(self, *, in_turn=False):
        if self.plan.ranks > 1:
            self._listen()
        for rank in self.running[:]:
            if (in_turn or self.rng.random() < rank.pace) and next(rank.thread, "over"):
                self.running.remove(rank)

    def finish(self):
        for _ in range(5000):
            if not self.running:
                return
            self.move(in_turn=True)
        raise AssertionError("the ranks wait for each other for ever")

    def _listen(self):
        """A move of each rank's listener, in a round that any rank's intent starts."""
        ranks = self.ranks
        if not self._listening and any(r.agreement.unheard(r.control.wanted()) for r in ranks):
            self._listening, self._decision = list(ranks), None
        for rank in self._listening[:]:
            if self.rng.random() > rank.eagerness:
                continue
            if rank.proposal is None:
                rank.ring()
                rank.proposal = rank.agreement.propose(rank.position.step, rank.control.wanted())
            elif self._decision:
                rank.agreement.decide(self._decision)
                rank.proposal = None
                self._listening.remove(rank)
        if self._listening and not self._decision and all(rank.proposal for rank in ranks):
            self._decision = functools.reduce(combine, (rank.proposal for rank in ranks))
