"""What has happened to a run. `runtime/terminal/prose.py` puts it into words."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from trainmon.core.status import Checkpoint, Finding, Phase, StopReason


@dataclass(frozen=True)
class Started:
    host: str
    url: str | None
    public_url: str | None  # also works on other machines, where the server listens for them


@dataclass(frozen=True)
class Resumed:
    step: int
    path: str | None = None  # known where the recorder has loaded it by itself


@dataclass(frozen=True)
class Damaged:
    """A resume has passed over this checkpoint for an older one."""

    path: str
    cause: str
    kept_at: str


@dataclass(frozen=True)
class FoundComplete:
    """A resumed run has nothing left to train."""

    step: int


@dataclass(frozen=True)
class Skipping:
    """A resumed pass draws and drops the batches that were done."""

    batches: int
    epoch: int
    reshuffled: bool


@dataclass(frozen=True)
class StillSkipping:
    done: int
    batches: int
    seconds_left: float
    can_jump: bool


@dataclass(frozen=True)
class Progress:
    """The default log line is due."""


@dataclass(frozen=True)
class Saved:
    checkpoint: Checkpoint


@dataclass(frozen=True)
class KeptBest:
    """A checkpoint for its score alone, from the middle of an iteration."""

    step: int
    path: str


@dataclass(frozen=True)
class SaveFailed:
    step: int
    cause: str
    retry_seconds: float | None  # None for the run's last save
    traceback: str | None  # empty where it is no news, and None if only other ranks failed


@dataclass(frozen=True)
class Evaluated:
    step: int
    seconds: float
    scores: Mapping[str, float]


@dataclass(frozen=True)
class EvaluationCut:
    step: int


@dataclass(frozen=True)
class Profiled:
    steps: int
    rank: int | None  # None in a job of one process
    path: str


@dataclass(frozen=True)
class Rescheduled:
    setting: str
    every: str


@dataclass(frozen=True)
class Stopping:
    reason: StopReason


@dataclass(frozen=True)
class Stalled:
    rank: int | None  # None in a job of one process
    phase: Phase
    step: int
    seconds: float
    stacks: str  # where they were written, or else their text


@dataclass(frozen=True)
class Found:
    finding: Finding


@dataclass(frozen=True)
class Recovered:
    """A finding that was announced has closed."""

    finding: Finding


@dataclass(frozen=True)
class RolledBack:
    onset_step: int
    from_step: int
    checkpoint: Checkpoint
    tries_left: int  # unless a later good checkpoint comes first


@dataclass(frozen=True)
class Warned:
    text: str
    kind: str = ""  # of several with one kind, only the first is passed on


@dataclass(frozen=True)
class Ended:
    """The status that comes with this is the run's last."""


RunEvent = (
    Started
    | Resumed
    | Damaged
    | FoundComplete
    | Skipping
    | StillSkipping
    | Progress
    | Saved
    | KeptBest
    | SaveFailed
    | Evaluated
    | EvaluationCut
    | Profiled
    | Rescheduled
    | Stopping
    | Stalled
    | Found
    | Recovered
    | RolledBack
    | Warned
    | Ended
)


class Stamped(NamedTuple):
    """An event, and when it happened."""

    event: RunEvent
    step: int
    timestamp_seconds: float


def cause_of(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"
