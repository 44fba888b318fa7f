"""A one-line progress bar on stderr.

Rich's own live display hides the cursor, which a killed process can't give back, and has to
replace sys.stdout to keep out of the way of print(). So Rich only colours and crops the line.
"""

import io
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

from rich.console import Console
from rich.text import Text

from trainmon.runtime.terminal import stderr
from trainmon.runtime.ticker import Ticker

REDRAW_SECONDS = 0.25
_GAP = "  "


@dataclass(frozen=True)
class Frame:
    title: str
    ratio: float | None
    details: list[str]  # the most important first: those that don't fit are left out


def gauge(ratio: float, width: int, encoding: str) -> Text:
    full, empty = "━─" if encoding.lower().startswith("utf") else "#-"
    filled = int(min(max(ratio, 0), 1) * width)
    return Text.assemble((full * filled, "cyan"), (empty * (width - filled), "dim"))


def lay_out(frame: Frame, width: int, encoding: str) -> Text:
    title = Text(frame.title)
    title.stylize("bold")
    title.truncate(width // 4, overflow="ellipsis")
    parts = [title]
    if frame.ratio is not None:
        parts.append(gauge(frame.ratio, min(width // 8, 30), encoding))
    line = Text(_GAP).join(parts)
    for detail in frame.details:
        if line.cell_len + Text(_GAP + detail).cell_len < width:
            line.append(_GAP + detail)
    # On a full line the terminal wraps before the next character, so print() starts a fresh line.
    line.truncate(width, overflow="crop", pad=True)
    return line


class Bar:
    """Redraws `frame()` from a thread while entered. Of several bars, the newest shows."""

    _entered: ClassVar[list["Bar"]] = []

    def __init__(self, frame: Callable[[], Frame]) -> None:
        self._frame = frame
        self._ticker = Ticker("progress bar", REDRAW_SECONDS, self._draw)
        self._rich = Console(
            file=io.StringIO(), force_terminal=stderr.is_terminal(), force_jupyter=False
        )

    def __enter__(self) -> "Bar":
        self._entered.append(self)
        self._ticker.__enter__()
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._entered.remove(self)
        self._ticker.__exit__()
        stderr.shared.erase_bar()

    def _draw(self) -> None:
        if self._entered[-1:] != [self]:
            return
        width = stderr.columns() - self._rich.legacy_windows  # that console wraps at once
        line = lay_out(self._frame(), width, getattr(sys.stderr, "encoding", None) or "ascii")
        with self._rich.capture() as captured:
            self._rich.print(line, end="", soft_wrap=True)
        stderr.shared.draw_bar(captured.get(), width)
