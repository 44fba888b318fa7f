"""Follows the watched scalar on one rank, and keeps the finding and the good checkpoint current."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from pydantic import TypeAdapter, ValidationError

from trainmon.core import events
from trainmon.core.intents import Intents
from trainmon.core.status import Checkpoint
from trainmon.guard.rule import OVERFLOWS, Rule
from trainmon.guard.signs import Signs
from trainmon.loop.run import Run

TRIES = 3

_TRAINING_LOSS = re.compile(r"(train(ing)?[\W_]?)?loss", re.IGNORECASE)


@dataclass
class Memory:
    """What a checkpoint carries to the next process."""

    scalar: str | None = None
    rule: Rule = field(default_factory=Rule)
    spared: Checkpoint | None = None  # the good one, while later ones are in doubt
    rolled_back_to: int | None = None  # the furthest step of any rollback
    rollbacks: int = 0  # to that step or before it


class Watch:
    """An extension that asks for a judgement when it has news. The run's lock guards it."""

    name = "guard"

    def __init__(self, run: Run) -> None:
        self._wanted, self._policy = run.settings.watch, run.settings.on_divergence
        self._names, self._saves, self._findings = (
            run.scalars.names,
            run.control.saves,
            run.findings,
        )
        self._post, self._ring, self._clock = run.outputs.post, run.alarm.ring, run.clock
        self._lock = run.lock
        self.memory = Memory()
        self.leads = True  # ranks' losses differ, so only one of them looks for a blow-up
        self._is_resumed_diverged = False
        self._told = Signs()  # at the last judgement
        self._heard = Signs()  # what that added

    def __call__(self, run: Run, intents: Intents) -> Intents | None:
        with self._lock:
            run.fold()
            was_diverged, self._is_resumed_diverged = self._is_resumed_diverged, False
            if was_diverged and self.signs.has_diverged:
                self._post([events.Warned(f"resuming a run that has diverged. {self._message()}")])
            return {"judge"} if self.has_news and not run.control.stop_reason else None

    def see(self, name: str, steps: Sequence[int], values: list[float]) -> None:
        memory = self.memory
        if memory.scalar is None and self._may_be(name):
            exact = self._wanted or "loss"
            memory.scalar = exact if exact in self._names else name
        if name == memory.scalar:
            for _ in memory.rule.follow(steps, values):
                self._post(self._report())
                self._ring()

    @property
    def seen(self) -> Signs:
        """By this rank, whether or not it leads."""
        rule = self.memory.rule
        return Signs(rule.since_step, min(rule.overflows, OVERFLOWS), rule.has_blown_up)

    @property
    def own(self) -> Signs:
        seen = self.seen
        if self.leads:
            return seen
        return Signs(self.memory.rule.overflowed_at, seen.overflows) if seen.overflows else Signs()

    @property
    def signs(self) -> Signs:
        """All that this rank knows."""
        return self.own.with_those_of(self._heard)

    @property
    def has_news(self) -> bool:
        seen, told = self.seen, self._told
        return seen.has_diverged != told.has_diverged or told.overflows > seen.overflows

    def hear(self, agreed: Signs) -> None:
        self._told, self._heard = self.seen, Signs() if agreed == self.own else agreed
        self._post(self._report())

    def begin_save(self) -> None:
        self.memory.spared = self.spared_checkpoint

    def locate(self, step: int, path: str) -> None:
        if (spared := self.memory.spared) and spared.step == step:
            self.memory.spared = replace(spared, path=path)

    @property
    def spared_checkpoint(self) -> Checkpoint | None:
        """The newest from before all that is in doubt."""
        last, since = self._saves.resumable, self.signs.since_step
        return last if last and (since is None or last.step < since) else self.memory.spared

    @property
    def good_checkpoint(self) -> Checkpoint | None:
        return self.spared_checkpoint if self.signs.has_diverged else self._saves.resumable

    def tries_left(self, step: int) -> int:
        """A good checkpoint beyond the last rollback's is progress, and renews them."""
        back_to = self.memory.rolled_back_to
        return TRIES - (self.memory.rollbacks if back_to is not None and step <= back_to else 0)

    def forget_level(self) -> None:
        """Another training begins, whose losses may be higher. A divergence stays on record."""
        if not (self.memory.rule.overflows or self.memory.rule.has_blown_up):
            self.memory.rule = Rule()

    def roll_back(self, step: int, stored: Mapping[str, Any] | None) -> None:
        """The finding closes with no word, as that is no recovery."""
        earlier, scalar = _read(stored or {}), self.memory.scalar
        rule = earlier.rule if earlier.scalar == scalar else Rule()
        rule.excursion, rule.overflows = None, 0
        furthest = max(step, self.memory.rolled_back_to or 0)
        self.memory = Memory(scalar, rule, None, furthest, TRIES - self.tries_left(step) + 1)
        self._told = self._heard = Signs()
        self._report()

    def state_dict(self) -> dict[str, Any]:
        with self._lock:
            text = json.dumps(asdict(self.memory))
        return dict(json.loads(text, parse_constant=str))  # strict JSON has no infinity

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        memory = _read(state)
        with self._lock:
            self.memory = memory if self._may_be(memory.scalar or "") else Memory()
            self._is_resumed_diverged = bool(self._report())  # and was announced back then

    def _may_be(self, name: str) -> bool:
        if self._wanted is None:
            return bool(_TRAINING_LOSS.fullmatch(name))
        return name.casefold() == self._wanted.casefold()

    def _report(self) -> list[events.RunEvent]:
        signs = self.signs
        message = self._message() if signs.has_diverged else None
        return self._findings.report("diverged", message, signs.since_step or 0, self._clock())

    def _message(self) -> str:
        return f"{self._evidence()}; {self._remedy()}."

    def _evidence(self) -> str:
        signs, rule = self.signs, self.memory.rule
        name, since = self.memory.scalar or self._wanted or "loss", signs.since_step
        if signs.has_bad_weights:
            return f"The weights are no longer finite, after trouble that showed at step {since}"
        if signs.overflows >= OVERFLOWS:
            where = "" if rule.overflows else " on another rank"
            if rule.overflows and since != rule.overflowed_at:
                return f"The scalar '{name}' blew up at step {since}, and is no longer finite"
            return f"The scalar '{name}' has not been finite{where} since step {since}"
        if not (self.leads and rule.excursion):
            return f"The scalar '{name}' blew up at step {since}, and has stayed there"
        rise = f"from about {rule.baseline.level:.3g} to {rule.excursion.height:.3g}"
        return f"The scalar '{name}' blew up at step {since}, {rise}, and has stayed there"

    def _remedy(self) -> str:
        good = self.spared_checkpoint
        if good is None:
            return "no older checkpoint is known, so start again with a lower learning rate"
        advice = f"go on from the checkpoint of step {good.step}, and lower the learning rate"
        advice += " once that is loaded"  # which restores the old rate
        if self._policy != "rollback":
            return f"{advice}, or leave out the data of the onset"
        if self.tries_left(good.step):
            return f"unless it is rolled back, {advice}"
        return f"{TRIES} rollbacks have not cured it, so {advice}"


def _read(state: Mapping[str, Any]) -> Memory:
    try:
        return TypeAdapter(Memory).validate_python(state)
    except ValidationError as error:
        problem = error.errors()[0]["msg"]
        raise ValueError(f"the trainmon state is damaged at its guard: {problem}") from None
