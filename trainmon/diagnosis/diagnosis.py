"""The extension that keeps the findings `slowed` and `input_bound` current."""

from collections.abc import Mapping
from statistics import median
from typing import Annotated, Any

from pydantic import BaseModel, Field, ValidationError

from trainmon.core.commands import first_problem
from trainmon.core.intents import Intents
from trainmon.core.intervals import format_duration, roughly
from trainmon.core.status import FindingKind
from trainmon.diagnosis import causes
from trainmon.diagnosis.causes import Case
from trainmon.diagnosis.host import usable_cores
from trainmon.diagnosis.meter import READING_SECONDS, Meter
from trainmon.diagnosis.rule import Rule, Spell
from trainmon.diagnosis.stretch import Stretch
from trainmon.loop.run import TICK_SECONDS, Run

_Sum = Annotated[float, Field(ge=0, le=1e30)]

WORSE = 1.5  # a slowdown is told again once steps take this many times as long as was told


class _Memory(BaseModel):
    """What a checkpoint carries to the next process."""

    ranks: int = 1
    age_seconds: _Sum = 0
    sums: dict[str, _Sum] = {}

    @property
    def stretch(self) -> Stretch:
        known = Stretch._make(self.sums.get(name, 0) for name in Stretch._fields)
        return known._replace(spare_bytes=0, held_bytes=0)  # which were another process's


class Diagnosis:
    """Every rank keeps its pace, as any rank's state may be stored. Only rank 0 reports."""

    name = "pace"

    def __init__(self, run: Run) -> None:
        self.meter = Meter(run)
        self._rule, self._memory = Rule(), _Memory()
        self._has_begun = False
        self._onsets: dict[FindingKind, int] = {}
        self._told_seconds = 0.0  # of a step, when the slowdown was last told
        self._undone_steps = 0
        self._earliest_onset = 1  # the steps before a restart or a rollback are not these

    def __call__(self, run: Run, intents: Intents) -> None:
        if run.control.stop_reason:
            return
        if not self._has_begun and run.steps.count:
            self._begin(run)
        if has_rolled_back := run.undone_steps != self._undone_steps:
            self._undone_steps, self._earliest_onset = run.undone_steps, run.position.step
            self._onsets = {kind: min(at, run.position.step) for kind, at in self._onsets.items()}
        has_new_block = (new := self.meter.read(run)) and self._rule.add(new)
        if (has_new_block or has_rolled_back) and run.peers.rank == 0:
            self._report(run, "slowed", self._rule.slowed)
            self._report(run, "input_bound", self._rule.waiting)
        run.tick_seconds = min(max(self._rule.seconds_to_next_block, READING_SECONDS), TICK_SECONDS)

    def state_dict(self) -> dict[str, Any]:
        if not self._has_begun:
            return self._memory.model_dump()
        sums = {name: value for name, value in self._rule.latest._asdict().items() if value}
        return {"ranks": self._memory.ranks, "age_seconds": self._rule.age_seconds, "sums": sums}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        try:
            self._memory = _Memory.model_validate(state)
        except ValidationError as error:
            problem = first_problem(error.errors())
            raise ValueError(f"the trainmon state is damaged at its pace: {problem}") from None

    def _begin(self, run: Run) -> None:
        """Only now is the number of ranks known. With another one, the pace is another."""
        self._has_begun, self._earliest_onset = True, run.first_step + 1
        earlier = self._memory.stretch
        if self._memory.ranks != run.peers.size:
            self._memory = _Memory(ranks=run.peers.size)
        elif earlier.steps and earlier.seconds:
            self._rule.go_on_from(earlier, self._memory.age_seconds)

    def _report(self, run: Run, kind: FindingKind, spell: Spell | None) -> None:
        message, since, is_news = None, 0, False
        if spell:
            is_news = kind == "slowed" and self._is_worse(spell)
            onset = round(max(run.position.step - spell.steps + 1, self._earliest_onset))
            since = self._onsets.setdefault(kind, onset)
            describe = _slowed if kind == "slowed" else _input_bound
            message = describe(_case(run, spell, since), since)
        else:
            self._onsets.pop(kind, None)
        with run.lock:
            news = run.findings.report(kind, message, since, run.clock(), is_news=is_news)
            run.outputs.post(news)

    def _is_worse(self, spell: Spell) -> bool:
        paces = [part.pace for part in spell.parts]
        if "slowed" in self._onsets and min(paces) <= WORSE * self._told_seconds:
            return False
        self._told_seconds = median(paces)
        return True


def _case(run: Run, spell: Spell, since_step: int) -> Case:
    now, planned = spell.now.per_step(), run.position.planned_steps()
    ranks, is_since_restart = run.peers.summary, 0 < run.first_step == since_step - 1
    now = now._replace(waited_seconds=min(now.waited_seconds, now.seconds))  # a GPU reports late
    usual = spell.usual.per_step() if spell.usual else now
    load = max(1.0, now.load_over(usual))
    return Case(
        usual=usual._replace(
            seconds=load * usual.seconds, waited_seconds=load * usual.waited_seconds
        ),
        now=now,
        parts=spell.parts,
        seconds_left=max(0, planned - run.position.step) * now.seconds if planned else None,
        workers=run.workers,
        cores=usable_cores(),
        slowest=ranks.slowest if ranks else None,
        gpu=run.device_health,
        restarted_on=run.host if is_since_restart else None,
    )


def _slowed(case: Case, since_step: int) -> str:
    before, now = case.usual.seconds, case.now.seconds
    return (
        f"Since step {since_step}, a step takes {format_duration(now)} in place of "
        f"{format_duration(before)} ({now / before - 1:.0%} longer, mostly in the phase "
        f"'{'data' if case.is_in_data else 'compute'}'), {_cost(case, now - before)}; "
        f"{causes.slowdown(case)}."
    )


def _input_bound(case: Case, since_step: int) -> str:
    now = case.now
    return (
        f"Since step {since_step}, {now.waited_seconds / now.seconds:.0%} of each step of "
        f"{format_duration(now.seconds)} is spent waiting in the phase 'data', "
        f"{_cost(case, now.waited_seconds)}; {causes.loader(case)}."
    )


def _cost(case: Case, seconds_per_step: float) -> str:
    share = seconds_per_step / case.now.seconds
    if case.seconds_left is None:
        return f"which costs {round(60 * share)} minutes in each hour"
    return f"which delays the finish by {roughly(share * case.seconds_left)}"
