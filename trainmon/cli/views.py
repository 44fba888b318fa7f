"""What the command shows. Every cell is a `Text`, so nothing in it is read as markup."""

import re
import shlex
import sys
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from rich.console import Console, Group, RenderableType
from rich.filesize import decimal
from rich.table import Table
from rich.text import Text

from trainmon.cli import times
from trainmon.core.intervals import format_duration, plural
from trainmon.core.status import Finding, Status
from trainmon.runs.observation import Observation
from trainmon.runtime.terminal import text
from trainmon.runtime.terminal.bar import gauge

if TYPE_CHECKING:  # `trainmon status` starts sooner without it
    from trainmon.cli.listing import Row

_GAUGE_COLUMNS = 30
_SCORES_IN_A_ROW = 4
_EVENTS_SHOWN = 5
_PIPE_COLUMNS = 100_000
_COLOURS = {"done": "blue", "stopped": "blue", "run me again": "yellow"}


def show(view: RenderableType) -> None:
    console = Console()
    if console.is_terminal:
        console.print(view, crop=False)
        return
    # A pipe gets each line whole, and without a table's padding.
    segments = console.render(view, console.options.update_width(_PIPE_COLUMNS))
    lines = "".join(segment.text for segment in segments).splitlines()
    print("\n".join(line.rstrip() for line in lines))


def show_each(observations: Iterable[Observation]) -> None:
    """One card that changes at a terminal, and a line for each elsewhere."""
    console = Console()
    if not console.is_interactive:
        for seen in observations:
            is_promised = seen.finish_timestamp_seconds is not None
            status = seen.status if is_promised else replace(seen.status, eta_seconds=None)
            line = f"{status.name} {seen.health}: {text.log_line(status)}"
            print(text.printable(line))
        return
    from rich.live import Live

    with Live(console=console, auto_refresh=False, redirect_stdout=False) as live:
        for seen in observations:
            live.update(status_card(seen), refresh=True)


def checkpoint_table(rows: "list[Row]") -> Table:
    table = Table(box=None, pad_edge=False, header_style="dim")
    for heading in ("STEP", "SAVED", "SIZE", "", "SCORES"):
        is_number = heading in ("STEP", "SIZE")
        table.add_column(heading, justify="right" if is_number else "left", overflow="fold")
    first = next((row.best_by.name for row in rows if row.best_by), None)
    for row in rows:
        marks = {
            "latest": row.is_latest,
            "last good": row.is_last_good,
            "best": row.best_by,
            "set aside": row.entry.is_aside and not row.best_by,
        }
        table.add_row(
            _plain(str(row.entry.step)),
            _plain(times.local_time(row.entry.timestamp_seconds)),
            _plain(decimal(row.size_bytes)),
            _plain(text.join(*filter(marks.get, marks)), "green"),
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
    for finding in status.findings:
        table.add_row(_plain(text.label(finding)), _plain(finding.message, _colour_of([finding])))
    table.add_row(_plain("progress"), progress)
    for label, value in _facts(seen).items():
        if value:
            table.add_row(_plain(label), _plain(value))
    for index, line in enumerate(_latest_events(seen)):
        table.add_row(_plain("" if index else "events"), _plain(line))
    heading = [_plain(status.name, "bold"), _plain(seen.condition, colour(seen))]
    return Group(Text("  ").join(heading), table)


def colour(seen: Observation) -> str:
    is_running = seen.state == "live" and not seen.is_frozen
    plain = "green" if is_running else _COLOURS.get(seen.condition, "red")
    return _colour_of(seen.status.findings) if seen.status.findings and plain != "red" else plain


def _colour_of(findings: Iterable[Finding]) -> str:
    return "red" if any(finding.kind in text.GRAVE_KINDS for finding in findings) else "yellow"


def _facts(seen: Observation) -> dict[str, str | None]:
    status, finish, checkpoint = seen.status, seen.finish_timestamp_seconds, seen.checkpoint()
    attempt = seen.history and seen.history.latest
    saved = times.ago(checkpoint.timestamp_seconds) if checkpoint else None
    schedule = {key.removesuffix("_every"): when or "off" for key, when in status.schedule.items()}
    mfu = None if status.mfu_ratio is None else f"MFU {status.mfu_ratio:.0%}"
    elapsed = format_duration(status.elapsed_seconds)
    warnings = [event for event in status.events if event.kind in ("warning", "stall")]
    ago, at = times.ago(status.timestamp_seconds), times.at(status.timestamp_seconds)
    has_ended = seen.state == "ended"
    return {
        "ended": text.join(seen.ending, at, separator=" ") if has_ended else None,
        "error": status.error,
        "ETA": None if finish is None else text.join(text.eta(status), times.at(finish)),
        "deadline": _deadline(status) if seen.state == "live" and not seen.is_frozen else None,
        "scalars": text.join(*text.scalars(status.scalars)),
        "speed": text.join(text.pace(status), *text.rates(status), mfu),
        "checkpoint": text.join(
            text.last_checkpoint(status, checkpoint), saved and f"saved {saved}"
        ),
        "schedule": "; ".join(f"{action} {when}" for action, when in schedule.items()),
        "time": text.join(elapsed, text.time_spent(status), separator=": "),
        "restarts": _restarts(status),
        "ranks": _ranks(status),
        "warning": f"step {warnings[-1].step}: {warnings[-1].text}" if warnings else None,
        "where": text.join(status.host, status.job_id and f"job {status.job_id}", seen.url),
        "seen": None if ago == "just now" else text.join(ago, None if has_ended else at),
        "command": shlex.join(map(str, attempt.command)) if attempt else None,
        "directory": attempt.working_directory if attempt else None,
        "commit": attempt.git_commit if attempt else None,
        "id": seen.key if attempt else status.run_id,
    }


def _latest_events(seen: Observation) -> list[str]:
    events = seen.events()
    lines = [_event_line(event) for event in events[-_EVENTS_SHOWN:]]
    if seen.history and (earlier := len(events) - len(lines)):
        lines.insert(0, f"{earlier} earlier: see `trainmon export {seen.key} --events`")
    return lines


def _event_line(event: Mapping[str, Any]) -> str:
    step, words = f"step {event['step']}", event["text"]
    if not re.search(rf"{step}\b", words):
        words = f"{step}: {words}"
    return text.join(times.local_time(event["timestamp_seconds"]), words, separator="  ")


def _deadline(status: Status) -> str | None:
    if status.deadline_seconds is None:
        return None
    left = f"in {format_duration(max(status.deadline_seconds, 0))}"
    return f"{left}, the run will finish by then" if status.finishes_before_deadline else left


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


def _plain(words: str | None, style: str = "") -> Text:
    return Text.assemble((text.printable(words or ""), style))
