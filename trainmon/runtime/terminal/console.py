"""What a run says to the person who started it: its address, its progress and how it ended."""

import logging
import shlex
import shutil
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path

from trainmon.core import events
from trainmon.core.status import Status
from trainmon.runtime.directory import layout
from trainmon.runtime.terminal import stderr, text
from trainmon.runtime.terminal.prose import describe

logger = logging.getLogger("trainmon")

_IN_ORDER_SECONDS = 2.0  # the loop waits for a line, to keep it in order with its own prints


class Console:
    """The output that brings the log to stderr. Ranks that don't lead show only errors."""

    name = "the log"
    heartbeat_seconds: float | None = None

    def __init__(
        self,
        status: Callable[[], Status],
        *,
        progress: bool | None = None,
        lines_beside_bar: bool = False,
        leader: bool = True,
    ) -> None:
        self._status, self._leader = status, leader
        self._has_bar = leader and (stderr.is_terminal() if progress is None else progress)
        self._has_lines = lines_beside_bar or not self._has_bar
        self._logging, self._bar = ExitStack(), ExitStack()
        self._logging.enter_context(stderr.shared.attached(leader))

    def patience_seconds(self, event: events.RunEvent) -> float:
        return _IN_ORDER_SECONDS

    def write(self, happened: Sequence[events.Stamped], status: Status, /) -> None:
        for event, _, _ in happened:
            stderr.wait_for_room()  # on this thread a line can wait, where another would drop it
            match event:
                case events.Started(url=url):
                    _announce(status.name, url)
                    self._start_bar()
                case events.Progress() if self._has_lines:
                    logger.info("%s", text.log_line(status))
                case events.Ended():
                    self._bar.close()
                    logger.info("%s", text.summary(status))
                case events.SaveFailed(traceback=None) if not self._leader:
                    pass  # rank 0 and the ranks that failed tell of it
                case _ if (prose := describe(event)).text:
                    logger.log(prose.level, "%s%s", prose.text, prose.details)

    def close(self) -> None:
        with self._logging:
            self._bar.close()

    def _start_bar(self) -> None:
        if self._has_bar:
            from trainmon.runtime.terminal import bar  # a batch job has no need to import Rich

            def frame() -> bar.Frame:
                status = self._status()
                title = text.printable(status.name)
                return bar.Frame(title, status.progress_ratio, _details(status))

            self._bar.enter_context(bar.showing(frame))


def _announce(name: str, url: str | None) -> None:
    logger.info(
        "%s is running%s\n  to follow it: %s",
        text.printable(name),
        f" at {url}" if url else "",
        text.printable(_watch_command(name)),
    )


def _details(status: Status) -> list[str]:
    eta, scalars = text.eta(status), text.scalars(status.scalars)
    alarm = text.alarm(status)
    details = [
        text.steps(status),
        alarm.upper() if alarm else text.ACTIVITIES.get(status.phase),
        eta and f"ETA {eta}",
        *scalars[:1],
        *text.further_findings(status, alarm),
        text.pace(status),
        *text.rates(status)[:1],
        *scalars[1:8],
    ]
    return [detail for detail in details if detail]


def _watch_command(name: str) -> str:
    # The command also knows a run by its folder, whose name anyone can type.
    is_typeable = name.isprintable() and name[:1] not in ("", "-")
    command = shlex.join([_program(), "watch", name if is_typeable else layout.folder_name(name)])
    directory = layout.custom_directory()
    return f"TRAINMON_DIR={shlex.quote(str(directory))} {command}" if directory else command


def _program() -> str:
    """An environment that was not activated, as under `make demo`, is not on the PATH."""
    if shutil.which("trainmon") or not sys.executable:
        return "trainmon"
    return shutil.which("trainmon", path=Path(sys.executable).parent) or "trainmon"
