"""The output that keeps a run's folder in the run directory up to date."""

import logging
from collections.abc import Sequence

from pydantic import ValidationError

from trainmon.core.events import Ended, Resumed, RunEvent, Saved, Stamped, Started
from trainmon.core.state import Lifetime
from trainmon.core.status import Status
from trainmon.loop.outputs import HUNG_SECONDS
from trainmon.loop.run import Run
from trainmon.runtime import process
from trainmon.runtime.directory.layout import RunDirectory
from trainmon.runtime.directory.rundir import RunFolder
from trainmon.runtime.once import Once

logger = logging.getLogger("trainmon")

PUBLISH_SECONDS = 2.0
SAVE_SECONDS = 0.25  # a SIGKILL straight after a save should find that save published


class Publisher:
    def __init__(self, run: Run, token: str | None, warn: Once) -> None:
        self.name = f"the run directory {RunDirectory().path}"
        self.heartbeat_seconds: float | None = PUBLISH_SECONDS
        self._run, self._token, self._warn = run, token, warn
        self._folder: RunFolder | None = None
        self._started: Started | None = None
        self._journal_read_for: Lifetime | None = None

    def patience_seconds(self, event: RunEvent) -> float:
        if isinstance(event, Started | Resumed | Ended):
            return HUNG_SECONDS
        return SAVE_SECONDS if isinstance(event, Saved) else 0.0

    def write(self, happened: Sequence[Stamped], status: Status) -> None:
        run, events = self._run, [stamped.event for stamped in happened]
        if self._folder is None:
            job_id = run.job.id if run.job else None
            self._folder = RunFolder.claim(
                run.name, job_id=job_id, process_id=run.process_id, warn=self._warn
            )
            run.name = self._folder.name
        self._keep_journal(self._folder)
        self._started = next((e for e in events if isinstance(e, Started)), self._started)
        if Ended() in events:
            self.serve_mailbox()
            self._folder.close(status)
        elif self._started:
            run.host_memory_bytes = process.resident_bytes()
            self._folder.publish(status, url=self._started.public_url, token=self._token)

    def close(self) -> None:
        if self._folder:
            self._folder.withdraw_target()

    def serve_mailbox(self) -> None:
        if self._folder:
            self._folder.serve_mailbox(self._run.requests)

    def _keep_journal(self, folder: RunFolder) -> None:
        """How far the run got after its last checkpoint, which is all that a SIGKILL leaves."""
        run = self._run
        with run.lock:
            run_id, resumed_from, entry = run.id, run.resumed_from, run.lifetime()
            checkpoint = run.control.saves.last
        if resumed_from and resumed_from is not self._journal_read_for:
            try:
                last_seen = Lifetime.model_validate(folder.read_journal(run_id))
            except ValidationError:
                last_seen = None
            run.past = resumed_from.restarted(last_seen, run.started_timestamp)
            self._journal_read_for = resumed_from
            if not (checkpoint and checkpoint.path):  # or the event has said it, with the path
                logger.info("resuming at step %d, restart %d", run.first_step, run.past.restarts)
            entry = run.lifetime()
        if entry.step:
            folder.write_journal(run_id, entry.model_dump())
