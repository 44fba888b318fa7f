"""The reasons to act between two steps, and what of them is left for the loop to do."""

from collections.abc import Set
from dataclasses import dataclass
from typing import Literal, get_args

from trainmon.core.status import StopReason, Trigger

Wish = Literal[
    "log",
    "evaluate",
    "save:request",
    "save:steps",
    "save:epoch",
    "save:time",
    "save:retry",
    "save:final",
    "check_save",  # a background save may have finished on every rank
    "schedule",
    "stop:completed",
    "stop:requested",
    "stop:data_exhausted",
    "stop:time_limit",
    "stop:signal",
]
Wishes = Set[Wish]

WISHES: tuple[Wish, ...] = get_args(Wish)
URGENT: Wishes = frozenset({"stop:time_limit", "stop:signal"})
# What does not wait for another step, where it comes up in an evaluation or after an epoch.
PROMPT: Wishes = frozenset({*URGENT, "stop:requested", "save:final", "save:request"})

# Where several come at one step, the first names the save or the stop. A run that is complete or
# was asked to stop must not be run again, so those reasons come before a signal.
_TRIGGERS: dict[Wish, Trigger] = {
    "save:request": "request",
    "save:steps": "steps",
    "save:epoch": "epoch",
    "save:time": "time",
    "save:retry": "retry",
    "save:final": "final",
}
_REASONS: dict[Wish, StopReason] = {
    "stop:completed": "completed",
    "stop:requested": "requested",
    "stop:data_exhausted": "data_exhausted",
    "stop:time_limit": "time_limit",
    "stop:signal": "signal",
}


@dataclass(frozen=True)
class Due:
    """What the loop should do now. An action that has a callback is done, and never shows here."""

    save: bool = False
    evaluate: bool = False
    log: bool = False
    stop: bool = False

    def __bool__(self) -> bool:
        return self.save or self.evaluate or self.log or self.stop


def save_trigger(wishes: Wishes) -> Trigger | None:
    """Every stop saves, except a requested one: that says so itself, with "save:final"."""
    if any(wish in wishes for wish in _REASONS if wish != "stop:requested"):
        wishes = wishes | {"save:final"}
    return next((trigger for wish, trigger in _TRIGGERS.items() if wish in wishes), None)


def stop_reason(wishes: Wishes) -> StopReason | None:
    return next((reason for wish, reason in _REASONS.items() if wish in wishes), None)
