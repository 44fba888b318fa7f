"""Reports the runs that were killed or went silent, as those can't speak for themselves."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager

from trainmon.notifying import wording
from trainmon.notifying.message import Message
from trainmon.notifying.sender import Sender
from trainmon.runs.found import RunInFolder
from trainmon.runs.observation import Observation
from trainmon.runtime.directory.layout import PublishedRun, RunDirectory
from trainmon.runtime.ticker import Ticker

# How long a run has to come back, from its last sign of life.
RESTART_SECONDS = 30.0  # if a script on this host would restart it
REQUEUE_SECONDS = 300.0  # otherwise. Slurm holds a requeued job for two minutes

SPACING_SECONDS = 60.0  # between messages, as a node that fails takes many runs with it
LOOK_SECONDS = 5.0


@contextmanager
def reporting_losses(urls: Sequence[str]) -> Iterator[None]:
    with closing(Sender(urls)) as sender, Ticker("lookout", LOOK_SECONDS, Losses(sender.send).look):
        yield


class Losses:
    def __init__(
        self, send: Callable[[Message], object], clock: Callable[[], float] = time.time
    ) -> None:
        self._send, self._clock = send, clock
        self._started_at, self._sent_at = clock(), -math.inf
        self._settled: set[str] = set()  # processes that were reported, or need no report

    def look(self) -> None:
        now = self._clock()
        if now - self._sent_at < SPACING_SECONDS:
            return
        # Those that ended lately too, as one of them may have carried on a run that was killed.
        folders = RunDirectory().unfinished(ended_within_seconds=2 * REQUEUE_SECONDS)
        runs = [(folder, seen) for folder in folders if (seen := RunInFolder(folder).read_folder())]
        lost = []
        for folder, seen in runs:
            overdue_seconds = _overdue_seconds(folder, seen)
            if overdue_seconds is None or folder.owner.process_id in self._settled:
                continue
            self._settled.add(folder.owner.process_id)
            # What fell due before this ui started is old, or an earlier ui has reported it.
            is_recent = overdue_seconds <= now - self._started_at
            if is_recent and not any(_carries_on(other, seen) for _, other in runs):
                lost.append((seen.status, seen.state == "killed"))
        if lost:
            self._sent_at = now
            self._send(wording.lost(lost))


def _overdue_seconds(folder: PublishedRun, seen: Observation) -> float | None:
    if seen.state not in ("killed", "silent") and not seen.is_frozen:
        return None
    is_quick = seen.state == "killed" and seen.status.job_id is None
    seconds = folder.quiet_seconds() - (RESTART_SECONDS if is_quick else REQUEUE_SECONDS)
    return seconds if seconds >= 0 else None


def _carries_on(other: Observation, lost: Observation) -> bool:
    """A restart takes over the run's folder, unless the run still seems live and keeps its name."""
    is_same_run = other.status.run_id == lost.status.run_id
    return is_same_run and other.status.restarts > lost.status.restarts
