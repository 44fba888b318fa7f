"""What a run says to the person who started it: its address, its progress and how it ended."""

import logging
import shlex
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

from trainmon.core.status import Status
from trainmon.runtime.directory import layout
from trainmon.runtime.terminal import stderr, text

logger = logging.getLogger("trainmon")


class Console:
    """While entered, it brings the log to stderr. Ranks that don't lead show only errors."""

    def __init__(
        self, status: Callable[[], Status], *, progress: bool | None = None, leader: bool = True
    ) -> None:
        self._status, self._leader = status, leader
        self.has_bar = leader and (stderr.is_terminal() if progress is None else progress)
        self._logging, self._bar = ExitStack(), ExitStack()

    def __enter__(self) -> "Console":
        self._logging.enter_context(stderr.shared.attached(self._leader))
        return self

    def __exit__(self, *exc_info: object) -> None:
        with self._logging:
            self._bar.close()

    def announce(self, name: str, url: str | None, token_path: Path | None) -> None:
        commands = [_trainmon_command(name)] + ([_curl_command(url, token_path)] if url else [])
        logger.info(
            "%s is running%s\nTo save a checkpoint now:\n  %s",
            text.printable(name),
            f" at {url}" if url else "",
            "\n  ".join(map(text.printable, commands)),
        )

    def start_bar(self) -> None:
        if self.has_bar:
            from trainmon.runtime.terminal.bar import (  # a batch job has no need to import Rich
                Bar,
                Frame,
            )

            def frame() -> Frame:
                status = self._status()
                return Frame(text.printable(status.name), status.progress_ratio, _details(status))

            self._bar.enter_context(Bar(frame))

    def log_line(self, status: Status) -> None:
        logger.info("%s", text.log_line(status))

    def summarise(self, status: Status) -> None:
        self._bar.close()
        logger.info("%s", text.summary(status))


def _details(status: Status) -> list[str]:
    eta, scalars = text.eta(status), text.scalars(status)
    details = [
        text.steps(status),
        "STALLED" if status.stalled else text.ACTIVITIES.get(status.phase),
        eta and f"ETA {eta}",
        *scalars[:1],
        text.pace(status),
        *text.rates(status)[:1],
        *scalars[1:8],
    ]
    return [detail for detail in details if detail]


def _trainmon_command(name: str) -> str:
    # The command also knows a run by its folder, whose name anyone can type.
    is_typeable = name.isprintable() and name[:1] not in ("", "-")
    command = (
        f"trainmon checkpoint {shlex.quote(name if is_typeable else layout.folder_name(name))}"
    )
    directory = layout.custom_directory()
    return f"TRAINMON_DIR={shlex.quote(str(directory))} {command}" if directory else command


def _curl_command(url: str, token_path: Path | None) -> str:
    curl, address = "curl -sS --noproxy '*' -X POST", shlex.quote(f"{url}/checkpoint?wait=60")
    if token_path is None:
        return f"{curl} {address}"
    # Through a pipe, because every user of the host can read a process's arguments.
    header = f"sed 's/^/Authorization: Bearer /' {shlex.quote(str(token_path))}"
    return f"{header} | {curl} -H @- {address}"
