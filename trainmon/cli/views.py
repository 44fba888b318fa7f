"""What the command shows. Every cell is a `Text`, so nothing in it is read as markup."""

import sys
import time
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING

from rich.console import Console, Group, RenderableType
from rich.filesize import decimal
from rich.table import Table
from rich.text import Text

from trainmon.core.intervals import format_duration, plural
from trainmon.core.status import Status
from trainmon.runs.observation import Observation
from trainmon.runtime.terminal import text
from trainmon.runtime.terminal.bar import gauge

if TYPE_CHECKING:  # `trainmon status` starts sooner without it
    from trainmon.cli.listing import Row

_GAUGE_COLUMNS = 30
_SCORES_IN_A_ROW = 4
_PIPE_COLUMNS = 2000
_COLOURS = {"done": "blue", "stopped": "blue", "run me again": "yellow"}


def show(view: RenderableType) -> None:
    console = Console()
    if console.is_terminal:
        console.print(view)
        return
    # A pipe gets each line whole, and without a table's padding.
    for line in console.render_lines(view, console.options.update_width(_PIPE_COLUMNS), pad=False):
        print("".join(segment.text for segment in line).rstrip())


def show_each(observations: Iterable[Observation]) -> None:
    """One card that changes at a terminal, and a line for each elsewhere."""
    console = Console()
    if not console.is_interactive:
        for seen in observations:
            line = f"{seen.status.name} {_state(seen)}: {text.log_line(seen.status)}"
            print(text.printable(line))
        return
    from rich.live import Live

    with Live(console=console, auto_refresh=False, redirect_stdout=False) as live:
        for seen in observations:
            live.update(status_card(seen), refresh=True)


def run_table(observations: list[Observation]) -> Table:
    table = Table(box=None, pad_edge=False, header_style="dim")
    for heading in ("NAME", "STATE", "STEP", "ETA", "HOST", "SEEN"):
        table.add_column(heading, overflow="fold")
    for seen in observations:
        status = seen.status
        table.add_row(
            _plain(status.name, "bold"),
            _state(seen),
            _plain(text.progress(status)),
            _plain(text.eta(status) if seen.state == "live" else None),
            _plain(status.host),
            _plain(_ago(status.timestamp_seconds)),
        )
    return table


def checkpoint_table(rows: "list[Row]") -> Table:
    table = Table(box=None, pad_edge=False, header_style="dim")
    for heading in ("STEP", "SAVED", "SIZE", "", "SCORES"):
        is_number = heading in ("STEP", "SIZE")
        table.add_column(heading, justify="right" if is_number else "left", overflow="fold")
    first = next((row.best_by.name for row in rows if row.best_by), None)
    for row in rows:
        marks = "latest" if row.is_latest else None, "best" if row.best_by else None
        table.add_row(
            _plain(str(row.entry.step)),
            _plain(_local_time(row.entry.timestamp_seconds)),
            _plain(decimal(row.size_bytes)),
            _plain(text.join(*marks), "green"),
            _plain(_scores(row.entry.scalars, first)),
        )
    return table


def status_card(seen: Observation) -> Group:
    status = seen.status
    progress = _plain(f"step {text.progress(status)}")
    if (ratio := status.progress_ratio) is not None:
        progress = gauge(ratio, _GAUGE_COLUMNS, sys.stdout.encoding) + "  " + progress
    table = Table.grid(padding=(0, 2))
    table.add_column(style="dim", no_wrap=True)
    table.add_column(overflow="fold")
    table.add_row("progress", progress)
    for label, value in _facts(seen).items():
        if value:
            table.add_row(label, _plain(value))
    return Group(Text("  ").join([_plain(status.name, "bold"), _state(seen)]), table)


def _facts(seen: Observation) -> dict[str, str | None]:
    status, is_live = seen.status, seen.state == "live"
    checkpoint = status.last_checkpoint
    saved = _ago(checkpoint.timestamp_seconds) if checkpoint else None
    schedule = {key.removesuffix("_every"): when or "off" for key, when in status.schedule.items()}
    mfu = None if status.mfu_ratio is None else f"MFU {status.mfu_ratio:.0%}"
    elapsed = format_duration(status.elapsed_seconds)
    warnings = [event for event in status.events if event.kind in ("warning", "stall")]
    return {
        "ended": text.ending(status) if seen.state == "ended" else None,
        "error": status.error,
        "ETA": text.eta(status) if is_live else None,
        "deadline": _deadline(status) if is_live else None,
        "scalars": text.join(*text.scalars(status.scalars)),
        "speed": text.join(text.pace(status), *text.rates(status), mfu),
        "checkpoint": text.join(text.last_checkpoint(status), saved and f"saved {saved}"),
        "schedule": "; ".join(f"{action} {when}" for action, when in schedule.items()),
        "time": text.join(elapsed, text.time_spent(status), separator=": "),
        "restarts": _restarts(status),
        "ranks": _ranks(status),
        "warning": f"step {warnings[-1].step}: {warnings[-1].text}" if warnings else None,
        "where": text.join(status.host, status.job_id and f"job {status.job_id}", seen.url),
        "seen": None if (ago := _ago(status.timestamp_seconds)) == "just now" else ago,
    }


def _state(seen: Observation) -> Text:
    is_well = seen.state == "live" and not (seen.is_frozen or seen.status.stalled)
    return _plain(seen.condition, "green" if is_well else _COLOURS.get(seen.condition, "red"))


def _deadline(status: Status) -> str | None:
    if status.deadline_seconds is None:
        return None
    verdict = {True: "the run will finish by then", False: "the run may not finish by then"}
    fits = status.finishes_before_deadline
    left = format_duration(max(status.deadline_seconds, 0))
    return text.join(f"in {left}", None if fits is None else verdict[fits])


def _restarts(status: Status) -> str | None:
    if not status.restarts:
        return None
    return text.join(
        str(status.restarts),
        f"{plural(status.redone_steps, 'step')} redone",
        f"down for {format_duration(status.downtime_seconds)}",
        None if status.goodput_ratio is None else f"goodput {status.goodput_ratio:.0%}",
    )


def _ranks(status: Status) -> str | None:
    if status.ranks is None:
        return str(status.world_size) if status.world_size > 1 else None
    slowest = status.ranks.slowest
    lag = format_duration(slowest.lag_seconds)
    return f"{status.world_size}, slowest is {slowest.rank} on {slowest.host}, {lag} a step behind"


def _scores(scalars: Mapping[str, float], first: str | None) -> str:
    names = sorted(scalars, key=lambda name: name != first)
    shown = [f"{name} {scalars[name]:.5g}" for name in names[:_SCORES_IN_A_ROW]]
    more = len(names) - len(shown)
    return text.join(*shown, f"{more} more" if more else None)


def _local_time(timestamp_seconds: float) -> str | None:
    try:
        return time.strftime("%Y-%m-%d %H:%M", time.localtime(timestamp_seconds))
    except (OverflowError, OSError, ValueError):
        return None


def _ago(timestamp_seconds: float | None) -> str | None:
    if timestamp_seconds is None:
        return None
    seconds = round(time.time() - timestamp_seconds)
    return "just now" if seconds < 5 else f"{format_duration(seconds)} ago"


def _plain(words: str | None, style: str = "") -> Text:
    return Text.assemble((text.printable(words or ""), style))
