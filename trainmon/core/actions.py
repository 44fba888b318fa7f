"""What `Control` has the training thread do."""

from dataclasses import dataclass

from trainmon.core.intents import Intents


@dataclass(frozen=True)
class Due:
    """What the loop should do now. An action that has a callback is done, and never shows here."""

    save: bool = False
    evaluate: bool = False
    log: bool = False
    stop: bool = False

    def __bool__(self) -> bool:
        return self.save or self.evaluate or self.log or self.stop


NOTHING_DUE = Due()


@dataclass(frozen=True)
class Meet:
    """Wait for the other ranks, and learn which of these intents any of them has."""

    among: Intents
    seconds_needed: float = 0.0  # a rank whose deadline is nearer adds "short_of_time"


@dataclass(frozen=True)
class Reschedule:
    """Give every rank the intervals that these requests ask for."""

    requests: list[str]


@dataclass(frozen=True)
class RunExtensions:
    intents: Intents


@dataclass(frozen=True)
class Evaluate:
    optional: bool  # the script does not expect it here, so its failure must not end the run
    is_last_chance: bool  # if it is cut short, it can only be done at a later step


@dataclass(frozen=True)
class Save:
    pass


@dataclass(frozen=True)
class SettleSave:
    """Find out whether the background save is over on every rank."""

    wait: bool


@dataclass(frozen=True)
class EndTraining:
    """Stop timing steps, and add up the ranks' counts."""


@dataclass(frozen=True)
class Raise:
    error: BaseException


Action = Meet | Reschedule | RunExtensions | Evaluate | Save | SettleSave | EndTraining | Raise
