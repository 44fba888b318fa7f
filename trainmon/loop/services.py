"""All that runs beside the loop, from entering the `with` to leaving the process as it was."""

import errno
import math
import os
import secrets
import socket
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING

from trainmon.core.events import Ended, Started
from trainmon.core.status import RUN_ME_AGAIN, exit_code
from trainmon.loop.device import start_watch, stop_watch
from trainmon.loop.publisher import Publisher
from trainmon.loop.run import Run
from trainmon.loop.settings import warn_of_mistaken_variables
from trainmon.loop.snapshot import freeze, report, snapshot
from trainmon.loop.watchdog import Watchdog
from trainmon.runtime.directory.layout import TOKEN, RunDirectory
from trainmon.runtime.distributed.peers import world_size
from trainmon.runtime.history.backlog import Backlog
from trainmon.runtime.once import Once
from trainmon.runtime.terminal.console import Console
from trainmon.runtime.ticker import Ticker

if TYPE_CHECKING:
    from trainmon.server.thread import Server

MAILBOX_SECONDS = 0.5
WATCHDOG_SECONDS = 1.0
HURRIED_LINGER_SECONDS = 6.0  # enough for the shipped scrape interval


class Services:
    """Every rank has signals, a log and a watchdog. Only rank 0 serves and publishes."""

    def __init__(self, run: Run) -> None:
        self._run, self._status = run, partial(snapshot, run)
        self._stack, self._tickers = ExitStack(), ExitStack()
        self._server: Server | None = None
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
        run, settings = self._run, self._run.settings
        self._pid = os.getpid()
        if settings.distributed and world_size() > 1:
            self._join_ranks()  # a long wait, which Ctrl-C or a signal must be able to end
        with run.signals.interrupts_deferred():
            self._stack.enter_context(run.signals.listening())
            self._stack.callback(run.outputs.close)
            console = Console(
                self._status,
                progress=settings.progress,
                lines_beside_bar="log_every" in settings.model_fields_set,
                leader=run.peers.rank == 0,
            )
            run.outputs.open(console, self._status)
            if run.peers.rank == 0:
                self._lead()
            if run.job:
                self._stack.enter_context(run.job.watching(run.update_deadline, run.peers))
            run.name, run.id, run.process_id = run.peers.share([run.name, run.id, run.process_id])
            watchdog = Watchdog(run, self._end)
            self._tickers.enter_context(Ticker("watchdog", WATCHDOG_SECONDS, watchdog.look))
            self._tickers.callback(stop_watch, run)
            if run.peers.size > 1 and run.may_hook_optimizers and (watch := start_watch(run)):
                watch.hook_optimizers()  # before the first step, at which torch.compile looks

    def stop(self, *, linger: bool) -> None:
        with self._stack:
            self._tickers.close()
            self._end()
            server, self._server = self._server, None
            if server and linger:
                server.linger(self._seconds_to_spare())
            self._requeue()

    def _join_ranks(self) -> None:
        from trainmon.runtime.distributed.group import Group

        run = self._run
        group = Group(
            run.control.wanted,
            finished_steps=lambda: run.steps_here,
            report=partial(report, run),
            wake_loop=run.alarm.ring,
            per_rank=run.settings.per_rank_metrics,
        )
        self._stack.callback(group.close)
        group.connect()
        run.peers = group
        run.control.record_ranks(group.size)

    def _lead(self) -> None:
        run = self._run
        warn_of_mistaken_variables()
        warn_of_disk = Once()
        publisher = Publisher(run, self.token, warn_of_disk)
        run.outputs.open(publisher, self._status)  # which gives the run a name of its own
        if run.settings.history:
            self._keep_history(warn_of_disk)
        self._report_elsewhere()
        if run.settings.serve:
            self._serve()
        public_url = self._server.public_url if self._server else None
        run.outputs.emit(Started(run.host, self.url, public_url))
        self._tickers.enter_context(Ticker("mailbox", MAILBOX_SECONDS, publisher.serve_mailbox))

    def _keep_history(self, warn_of_disk: Once) -> None:
        run = self._run
        try:
            # On this thread, so that no loader's worker is forked in the middle of the import.
            from trainmon.loop.history import History
        except ImportError as error:
            run.warn(f"training without a history, as pyarrow does not load: {error}")
            return
        run.backlog = Backlog()
        hidden = list(filter(None, (self.token, *run.settings.secret_urls)))
        run.hurry_history = run.outputs.open(History(run, hidden, warn_of_disk), self._status)

    def _report_elsewhere(self) -> None:
        run, settings = self._run, self._run.settings
        if settings.notify:
            from trainmon.notifying.output import Notifier

            run.outputs.open(Notifier(settings.notify, self._comes_back), self._status)
        if settings.push:
            from trainmon.pushing.output import Pusher

            run.outputs.open(Pusher(settings.push), self._status)

    def _serve(self) -> None:
        from trainmon.server.thread import Server

        run, host = self._run, self._run.settings.host
        server = Server(
            self._status,
            run.requests,
            host=host,
            port=run.settings.port,
            token=self.token,
            token_hint=f"{RunDirectory().folder(run.name) / TOKEN} on {run.host}",
        )
        try:
            self._server = self._stack.enter_context(server)
        except OSError as error:
            if isinstance(error, socket.gaierror) or error.errno == errno.EADDRNOTAVAIL:
                raise ValueError(f"host: {host!r} is no address of this machine") from error
            run.warn(f"training without the HTTP server, which could not start: {error}")
        else:
            self.url = server.url

    def _end(self) -> None:
        status = freeze(self._run)
        self._run.requests.close(f"the run ended first ({status.error or status.stop_reason})")
        self._run.outputs.emit(Ended())

    def _seconds_to_spare(self) -> float:
        run, deadline = self._run, self._run.schedule.deadline
        left = deadline.at - run.clock() if deadline else math.inf
        return min(left / 2, HURRIED_LINGER_SECONDS if run.signals.received else math.inf)

    def _may_requeue(self) -> bool:
        run = self._run
        is_wanted = run.settings.requeue and exit_code(run.control.stop_reason) == RUN_ME_AGAIN
        is_leader = run.job is not None and run.peers.rank == 0
        return is_wanted and is_leader and not run.signals.is_interrupted

    def _will_requeue(self) -> bool:
        return self._may_requeue() and any(self._run.control.saves.counts.values())

    def _comes_back(self) -> bool:
        """Before the stop, whether this job is meant to requeue itself."""
        run = self._run
        if run.control.stop_reason:
            return self._will_requeue()
        return run.settings.requeue and run.job is not None

    def _requeue(self) -> None:
        run = self._run
        if run.job and self._will_requeue():
            run.job.requeue()
        elif self._may_requeue():
            run.warn("not requeueing: this job saved nothing new, and the next would not")
