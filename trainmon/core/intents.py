"""All that can be asked of a run. Ranks agree on these names, so a new one takes only a row."""

from collections.abc import Callable, Set
from typing import Any, Literal, NamedTuple

Intent = str
Intents = Set[Intent]
Kind = Literal["log", "evaluate", "save", "stop", "control", "extension"]


class Row(NamedTuple):
    kind: Kind
    label: str = ""  # the trigger of a save, or the reason for a stop
    prompt: bool = False  # it takes effect without another step, such as after an evaluation
    urgent: bool = False  # the process is about to be killed, so no evaluation may delay it
    planned: bool = False  # every run of the script has it at this step, so it may change results
    merges: bool = False  # it waits for the same action at the epoch's end, if that is next
    lapses: bool = False  # any action of its kind answers it, even before the agreed step
    anew: bool = False  # a checkpoint of this step, whole or under way, does not serve for it


# Where several come at one step, the first names the save or the stop. A run that has diverged, is
# complete or was asked to stop must not be run again, so those reasons come before a signal.
TABLE: dict[Intent, Row] = {
    "log:steps": Row("log"),
    "log:epoch": Row("log"),
    "log:time": Row("log"),
    "evaluate:steps": Row("evaluate", planned=True),
    "evaluate:epoch": Row("evaluate", planned=True, merges=True),
    "evaluate:framework": Row("evaluate", planned=True, merges=True),  # it will do so by itself
    "evaluate:delegated": Row("evaluate", planned=True),  # a framework's own, for trainmon to start
    "evaluate:time": Row("evaluate", merges=True, lapses=True),
    "evaluate:request": Row("evaluate", merges=True, lapses=True),
    "save:request": Row("save", "request", prompt=True, lapses=True),
    "save:steps": Row("save", "steps", merges=True),
    "save:epoch": Row("save", "epoch", merges=True),
    "save:time": Row("save", "time", merges=True, lapses=True),
    "save:retry": Row("save", "retry", merges=True, lapses=True),
    "save:final": Row("save", "final", merges=True),
    "save:best": Row("save", "best", anew=True),
    "save:again": Row("save", "retry", anew=True),  # the state has changed since the step's save
    "stop:diverged": Row("stop", "diverged"),
    "stop:completed": Row("stop", "completed"),
    "stop:requested": Row("stop", "requested", prompt=True),
    "stop:unsaved": Row("stop", "requested", prompt=True),
    "stop:time_limit": Row("stop", "time_limit", prompt=True, urgent=True),
    "stop:signal": Row("stop", "signal", prompt=True, urgent=True),
    "stop:data_exhausted": Row("stop", "data_exhausted"),
    "stop:left": Row("stop", "completed"),  # the loop has left the `with` by itself
    "judge": Row("extension"),  # the ranks tell each other whether the run is sound
    "judge:last": Row("extension"),  # the same before a stop
    "profile": Row("extension"),
    "profile:end": Row("extension"),  # the profiled rank has had to stop recording early
    "rollback": Row("control"),
    "schedule": Row("control"),
    "settle": Row("control"),  # a background save may be over on every rank
    "short_of_time": Row("control"),  # the next action would not end before the deadline
}


def where(test: Callable[[Row], bool]) -> frozenset[Intent]:
    return frozenset(intent for intent, row in TABLE.items() if test(row))


def of_kind(intents: Intents, *kinds: Kind) -> frozenset[Intent]:
    return frozenset(intent for intent in intents if TABLE[intent].kind in kinds)


def label(intents: Intents) -> Any:
    """That of the first in the table, or None."""
    return next((row.label for intent, row in TABLE.items() if intent in intents), None)


PROMPT = where(lambda row: row.prompt)
URGENT = where(lambda row: row.urgent)
PLANNED = where(lambda row: row.planned)
ANEW = where(lambda row: row.anew)
LAPSING = where(lambda row: row.lapses)
MERGING = where(lambda row: row.merges)
