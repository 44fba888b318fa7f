"""The three ways to reach a run: by its folder, by its history alone, or by an address alone."""

import ipaddress
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import NoReturn
from urllib.parse import urlsplit

from trainmon.core.intervals import format_duration
from trainmon.core.status import Status
from trainmon.runs.client import Client
from trainmon.runs.decode import decode_status
from trainmon.runs.errors import CommandError, UnreachableError
from trainmon.runs.observation import Observation
from trainmon.runtime.directory import files, layout
from trainmon.runtime.directory.layout import PublishedRun, RunDirectory, RunState
from trainmon.runtime.history.attempts import RunHistory
from trainmon.runtime.terminal import text

_PROBE_SECONDS = 2.0  # a port that takes longer counts as out of reach


class RunAtAddress(Client):
    """A run that is not in the run directory."""

    def observe(self) -> Observation:
        return _answered(self.status(), None, self.url)

    def connect(self) -> Client:
        self.status()  # raises if something else has the port, which must not get the token
        return self


class RunInFolder:
    """One process of a run, live or not, that has its folder in runs/."""

    def __init__(self, published: PublishedRun) -> None:
        self.published = published
        self.name = published.owner.name

    @cached_property
    def url(self) -> str | None:
        return (self.published.read(layout.ADDRESS) or {}).get("url")

    def state(self) -> RunState:
        return "killed" if self.published.is_replaced() else self.published.state()

    def observe(self) -> Observation:
        """From its port where that answers, and else from its files."""
        if self.state() == "live":
            with suppress(UnreachableError):
                _, status = self._verify()
                process_id = self.published.owner.process_id
                return self._with_history(_answered(status, process_id, self.url))
        if seen := self.read():
            return seen
        self._require_live()
        raise CommandError(f"{self.name} has published no status yet")

    def read(self) -> Observation | None:
        seen = self.read_folder()
        return seen and self._with_history(seen)

    def read_folder(self) -> Observation | None:
        """Without looking for its history."""
        status, state = self._published_status(), None
        if status and status.phase != "ended" and (state := self.published.state()) != "live":
            status = self._published_status()  # it may have ended between the two looks
        if status is None:
            return None
        process_id = self.published.owner.process_id
        if state is None or status.phase == "ended":  # even if it lingers for Prometheus
            return Observation("ended", status, process_id)
        if state != "live":
            return Observation(state, status, process_id)
        is_frozen = self.published.quiet_seconds() >= layout.SILENT_SECONDS
        return Observation(state, status, process_id, self.url, is_frozen=is_frozen)

    def connect(self) -> Client:
        self._require_live()
        return self._verify()[0]

    @property
    def is_bound_elsewhere(self) -> bool:
        """Whether its address is another host's loopback, which from here is some other server."""
        return _is_loopback(self.url or "") and not self.published.owner.is_on_this_host

    def describe(self, state: RunState) -> str:
        """Why it is not live, in words that follow its name."""
        if self.published.is_replaced():
            return "was restarted as another process"
        if state == "silent":
            quiet = format_duration(min(self.published.quiet_seconds(), layout.KEEP_SECONDS))
            return f"has given no sign of life from {self.published.owner.host} for {quiet}"
        return _describe_end(state, self._published_status())

    def _verify(self) -> tuple[Client, Status]:
        """Asks who has the port, before anyone there is sent a token or a command."""
        if self.url is None:
            raise UnreachableError(f"{self.name} serves no HTTP")
        if self.is_bound_elsewhere:
            where = f"the loopback of {self.published.owner.host}"
            raise UnreachableError(f"{self.name} listens only on {where}: run this command there")
        client = Client(self.url, self._read_token())
        status, expected = client.status(_PROBE_SECONDS), self._published_status()
        if expected is None or _identity(status) != _identity(expected):
            raise UnreachableError(f"another run than {self.name} answers at {self.url}")
        return client, status

    def _require_live(self) -> None:
        if (state := self.state()) != "live":
            raise CommandError(f"{self.name} {self.describe(state)}")

    def _with_history(self, seen: Observation) -> Observation:
        return replace(seen, history=RunHistory.of(seen.status.run_id, self.name))

    def _published_status(self) -> Status | None:
        return decode_status((self.published.read(layout.STATUS) or {}).get("status"))

    def _read_token(self) -> str | None:
        with suppress(OSError, ValueError):
            return files.read(self.published.path / layout.TOKEN).strip()
        return None


class RunInHistory:
    """A run whose folder in runs/ has been pruned, or has gone to a later run of its name."""

    def __init__(self, history: RunHistory) -> None:
        self.history = history
        self.name = history.name

    def state(self) -> RunState:
        return self.observe().state

    def observe(self) -> Observation:
        status = self._last_status()
        state = "ended" if status.phase == "ended" else self._state_without_an_end()
        return Observation(state, status, self.history.latest.process_id, history=self.history)

    read = observe

    def connect(self) -> NoReturn:
        seen = self.observe()
        if seen.state == "live":
            raise CommandError(f"{self.name} has published no status yet")
        raise CommandError(f"{self.name} {_describe_end(seen.state, seen.status)}")

    def _last_status(self) -> Status:
        """Of one that was killed before it wrote any, its start says what can be said."""
        latest = self.history.latest
        return decode_status(latest.status()) or Status(
            name=self.name,
            run_id=latest.run_id,
            host=str(latest.host),
            timestamp_seconds=latest.started_timestamp_seconds,
            phase="startup",
            step=latest.first_step,
        )

    def _state_without_an_end(self) -> RunState:
        """A process that is starting may write its history before its folder has a status."""
        holder = PublishedRun.at(RunDirectory().folder(self.name))
        is_its_own = holder and holder.owner.process_id == self.history.latest.process_id
        return holder.state() if holder and is_its_own else "killed"


LocalRun = RunInFolder | RunInHistory
FoundRun = LocalRun | RunAtAddress


def _answered(status: Status, process_id: str | None, url: str | None) -> Observation:
    if status.phase == "ended":
        return Observation("ended", status, process_id)
    return Observation("live", status, process_id, url)


def _describe_end(state: RunState, status: Status | None) -> str:
    if state == "ended" and status:
        return f"has ended: it {text.ending(status)} at step {status.step}"
    return "has ended" if state == "ended" else "was killed"


def _is_loopback(url: str) -> bool:
    host = urlsplit(url).hostname or ""
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host == "localhost"
    return address.is_loopback or address.is_unspecified


def _identity(status: Status) -> tuple[str, ...]:
    return status.name, status.run_id, status.host
