"""All that runs beside the loop, from entering the `with` to leaving the process as it was."""

import errno
import logging
import math
import os
import secrets
import socket
import threading
import time
import weakref
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from trainmon.core.status import RUN_ME_AGAIN, exit_code
from trainmon.loop.conductor import Conductor
from trainmon.loop.resume import Journal
from trainmon.loop.run import Run
from trainmon.loop.settings import warn_of_misspelt_variables
from trainmon.loop.snapshot import freeze, report, snapshot
from trainmon.loop.watchdog import Watchdog
from trainmon.runtime import process
from trainmon.runtime.directory.rundir import RunFolder
from trainmon.runtime.distributed import peers
from trainmon.runtime.terminal.console import Console
from trainmon.runtime.ticker import Ticker

if TYPE_CHECKING:
    from trainmon.server.thread import Server

logger = logging.getLogger("trainmon")

PUBLISH_SECONDS = 2.0
MAILBOX_SECONDS = 0.5
WATCHDOG_SECONDS = 1.0
HURRIED_LINGER_SECONDS = 6.0  # enough for the shipped scrape interval
_ABORT_SECONDS = 3.0


class Services:
    """Every rank has signals and a watchdog. Only rank 0 serves, publishes and prints."""

    def __init__(self, run: Run, conductor: Conductor) -> None:
        self._run, self._conductor = run, conductor
        self._status = partial(snapshot, run)
        self._stack, self._tickers = ExitStack(), ExitStack()
        self._server: Server | None = None
        self._folder: RunFolder | None = None
        self._pid = os.getpid()
        self.url: str | None = None
        self.token: str | None = None
        if run.settings.serve and (token := run.settings.token):
            self.token = secrets.token_urlsafe(24) if token is True else token

    @property
    def is_forked(self) -> bool:
        """A child that unwinds through the `with` must leave the parent's run alone."""
        return os.getpid() != self._pid

    def start(self) -> None:
        """If this raises, `stop` undoes as much as was done."""
        run = self._run
        self._pid = os.getpid()
        self._stack.enter_context(run.signals.listening())
        self._join_ranks()
        self._console = self._stack.enter_context(
            Console(self._status, progress=run.settings.progress, leader=run.ranks.rank == 0)
        )
        if run.ranks.rank == 0:
            self._lead()
        if run.job:
            self._stack.enter_context(run.job.watching(run.update_deadline, run.ranks))
        watchdog = Watchdog(run, self._share_identity(), self._abort)
        self._tickers.enter_context(Ticker("watchdog", WATCHDOG_SECONDS, watchdog.look))

    def resumed(self) -> None:
        """A state was loaded. Inside the `with`, its journal can be read at once."""
        if self._folder:
            self._journal.read()

    def stop(self, *, linger: bool) -> None:
        with self._stack:
            self._tickers.close()
            self._publish_end()
            if self._server and linger:
                self._server.linger(self._seconds_to_spare())
            self._requeue()

    def _join_ranks(self) -> None:
        run = self._run
        if run.settings.distributed and peers.world_size() > 1:
            from trainmon.runtime.distributed.group import Group

            group = Group(
                self._conductor.triggers.wishes,
                finished_steps=lambda: run.steps_here,
                report=partial(report, run),
                wake_loop=run.alarm.ring,
                per_rank=run.settings.per_rank_metrics,
            )
            run.ranks = self._stack.enter_context(group)

    def _share_identity(self) -> Path:
        """Returns the run's folder, where each rank may leave its stacks."""
        run = self._run
        folder = str(self._folder.path) if self._folder else ""
        run.name, run.id, folder = run.ranks.share([run.name, run.id, folder])
        return Path(folder)

    def _lead(self) -> None:
        run, console = self._run, self._console
        warn_of_misspelt_variables()
        folder = self._folder = RunFolder.claim(run.name, job_id=run.job.id if run.job else None)
        self._journal = Journal(run, folder)
        self._stack.callback(folder.withdraw_target)
        run.name = folder.name
        if run.settings.serve:
            self._serve(folder.token_path)
        run.note("start", f"Started on {run.host}")
        console.announce(run.name, self.url, folder.token_path if self.token else None)
        self._journal.read()
        self._publish()
        console.start_bar()
        if not console.has_bar or "log_every" in run.settings.model_fields_set:
            self._conductor.default_log = console.log_line
        mailbox = partial(folder.serve_mailbox, run.requests)
        self._tickers.enter_context(Ticker("publisher", PUBLISH_SECONDS, self._publish))
        self._tickers.enter_context(Ticker("mailbox", MAILBOX_SECONDS, mailbox))

    def _serve(self, token_path: Path) -> None:
        from trainmon.server.thread import Server

        run, host = self._run, self._run.settings.host
        server = Server(
            # FastAPI's caches outlive the app, and the run leads to the callbacks and the model.
            partial(snapshot, weakref.proxy(run)),
            run.requests,
            host=host,
            port=run.settings.port,
            token=self.token,
            token_hint=f"{token_path} on {run.host}",
        )
        try:
            self._server = self._stack.enter_context(server)
        except OSError as error:
            if isinstance(error, socket.gaierror) or error.errno == errno.EADDRNOTAVAIL:
                raise ValueError(f"host: {host!r} is no address of this machine") from error
            run.warn(f"training without the HTTP server, which could not start: {error}")
        else:
            self.url = server.url

    def _publish(self) -> None:
        assert self._folder
        self._run.host_memory_bytes = process.resident_bytes()
        self._journal.write()
        url = self._server.public_url if self._server else None
        self._folder.publish(self._status(), url=url, token=self.token)

    def _publish_end(self) -> None:
        run = self._run
        if self._folder:
            self._journal.write()
        status = freeze(run)
        run.requests.close(f"the run ended first ({run.error or run.stop_reason})")
        if self._folder:
            self._folder.serve_mailbox(run.requests)
            self._folder.close(status)
            self._console.summarise(status)

    def _seconds_to_spare(self) -> float:
        run = self._run
        left = run.deadline.at - run.clock() if run.deadline else math.inf
        return min(left / 2, HURRIED_LINGER_SECONDS if run.signals.received else math.inf)

    def _requeue(self) -> None:
        run = self._run
        is_wanted = run.settings.requeue and exit_code(run.stop_reason) == RUN_ME_AGAIN
        if not (is_wanted and run.job and run.ranks.rank == 0):
            return
        if run.saves.step > run.first_step:
            run.job.requeue()
        else:
            logger.warning("not requeueing: this job saved no new step, and the next would not")

    def _abort(self) -> None:
        """The file system may be what hangs, so the exit does not depend on it."""
        self._run.stop_reason = "stalled"
        threading.Thread(target=self._publish_end, daemon=True).start()
        time.sleep(_ABORT_SECONDS)  # also lets the other ranks write their stacks
        os._exit(exit_code("stalled"))
