"""How a running ui is found: by ui/HOST-PID/ in the run directory, with its address and token."""

import http.client
import shutil
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from urllib.parse import urlsplit

from trainmon.runtime.directory import files
from trainmon.runtime.directory.layout import ADDRESS, TOKEN, RunDirectory, folder_name, names_in
from trainmon.runtime.directory.owner import Owner

_PROBE_SECONDS = 2.0


@dataclass(frozen=True)
class Presence:
    owner: Owner
    url: str
    public_url: str  # another only where it listens on every interface
    token: str | None

    @property
    def folder(self) -> Path:
        return folder_of(self.owner)

    def publish(self) -> None:
        """Writes whatever is missing, so that it comes back with a run directory that was lost."""
        if (self.folder / ADDRESS).exists():
            return
        files.make_public_folder(RunDirectory().path)
        files.make_private_folder(self.folder.parent)
        files.make_private_folder(self.folder)
        if self.token:
            files.replace(self.folder / TOKEN, self.token + "\n")
        address = {"url": self.url, "public_url": self.public_url, "owner": asdict(self.owner)}
        files.write_record(self.folder / ADDRESS, address)

    def withdraw(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)

    def answers(self) -> bool:
        """One that Ctrl-Z has suspended still has its port, and would keep a browser waiting."""
        connection = http.client.HTTPConnection(urlsplit(self.url).netloc, timeout=_PROBE_SECONDS)
        with suppress(OSError, http.client.HTTPException), closing(connection):
            connection.request("GET", "/healthz")
            return connection.getresponse().status == 200
        return False


def folder_of(owner: Owner) -> Path:
    return _root() / f"{folder_name(owner.host.lower())}-{owner.pid}"


def running_here() -> list[Presence]:
    """Goes by the process, since after a kill the port may be someone's who wants the token."""
    running = []
    for presence in _published():
        if (is_alive := presence.owner.is_alive()) is False:
            presence.withdraw()
        elif is_alive and presence.answers():
            running.append(presence)
    return running


def _root() -> Path:
    return RunDirectory().path / "ui"


def _published() -> Iterator[Presence]:
    for name in names_in(_root()):
        record, token = files.read_record(_root() / name / ADDRESS) or {}, None
        with suppress(OSError, ValueError):
            token = files.read(_root() / name / TOKEN).strip()
        with suppress(KeyError, TypeError):
            yield Presence(Owner(**record["owner"]), record["url"], record["public_url"], token)
