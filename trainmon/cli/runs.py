"""One process of a run, as the command reaches it: by its folder, or by an address alone."""

import ipaddress
from contextlib import suppress
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

from trainmon.cli.client import Client
from trainmon.cli.decode import decode
from trainmon.cli.errors import CommandError, UnreachableError
from trainmon.core.intervals import format_duration
from trainmon.core.status import Status
from trainmon.runtime.directory import files, layout
from trainmon.runtime.directory.layout import PublishedRun, RunState
from trainmon.runtime.terminal import text

_PROBE_SECONDS = 2.0  # a port that takes longer counts as out of reach


@dataclass(frozen=True)
class Observation:
    """A run's latest status, and whether the run is still there."""

    state: RunState
    status: Status
    url: str | None

    @classmethod
    def of(cls, status: Status, state: RunState, url: str | None) -> "Observation":
        if status.phase == "ended":  # its process may linger, for Prometheus to see the end
            state = "ended"
        return cls(state, status, url if state == "live" else None)

    def to_json(self) -> dict[str, Any]:
        return {"state": self.state, "url": self.url, **self.status.to_json()}


class RunAtAddress(Client):
    """A run that is not in the run directory."""

    def observe(self) -> Observation:
        return Observation.of(self.status(), "live", self.url)

    def connect(self) -> Client:
        self.status()  # raises if something else has the port, which must not get the token
        return self


class RunInFolder:
    def __init__(self, published: PublishedRun) -> None:
        self.published = published
        self.name = published.owner.name
        self.url: str | None = (published.read(layout.ADDRESS) or {}).get("url")
        self._client = Client(self.url, self._read_token()) if self.url else None

    def state(self) -> RunState:
        return "killed" if self.published.is_replaced() else self.published.state()

    def observe(self) -> Observation:
        if self.state() == "live":
            with suppress(UnreachableError):
                _, status = self._verify()
                return Observation.of(status, "live", self.url)
        if seen := self.observe_folder():
            return seen
        self._require_live()
        raise CommandError(f"{self.name} has published no status yet")

    def observe_folder(self) -> Observation | None:
        state, status = self.state(), self._published_status()
        return Observation.of(status, state, self.url) if status else None

    def connect(self) -> Client:
        self._require_live()
        return self._verify()[0]

    @property
    def is_bound_elsewhere(self) -> bool:
        """Whether its address is another host's loopback, which from here is some other server."""
        return _is_loopback(self.url or "") and not self.published.owner.is_on_this_host

    def _verify(self) -> tuple[Client, Status]:
        """Asks who has the port, before anyone there is sent a token or a command."""
        if self._client is None:
            raise UnreachableError(f"{self.name} serves no HTTP")
        if self.is_bound_elsewhere:
            where = f"the loopback of {self.published.owner.host}"
            raise UnreachableError(f"{self.name} listens only on {where}: run this command there")
        status, expected = self._client.status(_PROBE_SECONDS), self._published_status()
        if expected is None or _identity(status) != _identity(expected):
            raise UnreachableError(f"another run than {self.name} answers at {self.url}")
        return self._client, status

    def _require_live(self) -> None:
        if (state := self.state()) != "live":
            raise CommandError(f"{self.name} {self.describe(state)}")

    def describe(self, state: RunState) -> str:
        """Why it is not live, in words that follow its name."""
        if self.published.is_replaced():
            return "was restarted as another process"
        if state == "silent":
            quiet = format_duration(min(self.published.quiet_seconds(), layout.KEEP_SECONDS))
            return f"has given no sign of life from {self.published.owner.host} for {quiet}"
        status = self._published_status()
        if state == "ended" and status:
            return f"has ended: it {text.ending(status)} at step {status.step}"
        return "has ended" if state == "ended" else "was killed"

    def _published_status(self) -> Status | None:
        return decode(Status, (self.published.read(layout.STATUS) or {}).get("status"))

    def _read_token(self) -> str | None:
        with suppress(OSError, ValueError):
            return files.read(self.published.path / layout.TOKEN).strip()
        return None


FoundRun = RunAtAddress | RunInFolder


def _is_loopback(url: str) -> bool:
    host = urlsplit(url).hostname or ""
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host == "localhost"
    return address.is_loopback or address.is_unspecified


def _identity(status: Status) -> tuple[str, ...]:
    return status.name, status.run_id, status.host
