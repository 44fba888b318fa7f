"""A one-line progress bar on stderr.

Rich's own live display hides the cursor, which a killed process can't give back, and has to
replace sys.stdout to keep out of the way of print(). So Rich only colours and crops the line.
"""

import io
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from rich.console import Console
from rich.text import Text

from trainmon.runtime.terminal import stderr
from trainmon.runtime.ticker import Ticker

REDRAW_SECONDS = 0.25
_GAP = "  "

_bars: list[object] = []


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
    title = Text.assemble((frame.title, "bold"))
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


@contextmanager
def showing(frame: Callable[[], Frame]) -> Iterator[None]:
    """Redraws `frame()` from a thread. Of several bars, the newest shows."""
    rich = Console(file=io.StringIO(), force_terminal=stderr.is_terminal(), force_jupyter=False)

    def draw() -> None:
        if _bars[-1:] == [frame]:
            width = stderr.columns() - rich.legacy_windows  # that console wraps at once
            line = lay_out(frame(), width, getattr(sys.stderr, "encoding", None) or "ascii")
            with rich.capture() as captured:
                rich.print(line, end="", soft_wrap=True)
            stderr.shared.draw_bar(captured.get(), width)

    _bars.append(frame)
    try:
        with Ticker("progress bar", REDRAW_SECONDS, draw):
            yield
    finally:
        _bars.remove(frame)
        stderr.shared.erase_bar()
