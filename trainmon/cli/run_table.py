"""The table of runs. It is laid out here, because Rich's own takes seconds over 2,000 rows."""

from rich.cells import cell_len
from rich.segment import Segment, Segments
from rich.style import Style

from trainmon.cli import times
from trainmon.cli.views import colour
from trainmon.core.intervals import roughly
from trainmon.runs.account import short_ids
from trainmon.runs.observation import Observation
from trainmon.runtime.terminal import text

_HEADINGS = ("NAME", "STATE", "STEP", "ETA", "HOST", "SEEN", "CHECKPOINT")


def run_table(runs: list[Observation], *, with_ids: bool) -> Segments:
    rows = [[_cell(heading, "dim") for heading in _HEADINGS], *map(_row, runs)]
    if with_ids:
        for row, id_ in zip(rows, ["ID", *short_ids(runs)], strict=True):
            row.insert(0, _cell(id_, "dim"))
    widths = [max(cell_len(cell.text) for cell in column) for column in zip(*rows, strict=True)]
    segments = []
    for row in rows:
        while not row[-1].text:
            row.pop()
        for (words, style, _), width in zip(row[:-1], widths, strict=False):
            segments.append(Segment(words + " " * (width - cell_len(words) + 2), style))
        segments += [row[-1], Segment.line()]
    return Segments(segments)


def _row(seen: Observation) -> list[Segment]:
    status, checkpoint = seen.status, seen.checkpoint()
    return [
        _cell(status.name, "bold"),
        _cell(seen.health, colour(seen)),
        _cell(text.progress(status)),
        _cell(_eta(seen)),
        _cell(status.host),
        _cell(times.ago(status.timestamp_seconds)),
        _cell(checkpoint.path or f"step {checkpoint.step}" if checkpoint else None),
    ]


def _eta(seen: Observation) -> str | None:
    if (finish := seen.finish_timestamp_seconds) is None:
        return None
    return text.join(roughly(finish - seen.status.timestamp_seconds), times.at(finish))


def _cell(words: str | None, style: str | None = None) -> Segment:
    return Segment(text.printable(words or ""), Style.parse(style) if style else None)
