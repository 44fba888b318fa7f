"""A history as CSV, from which every float reads back exactly."""

import re
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.compute
import pyarrow.csv

from trainmon.runtime.history.attempts import RunHistory
from trainmon.runtime.history.points import Array
from trainmon.runtime.history.reading import recorded_columns
from trainmon.runtime.terminal.text import printable

_CELLS_AT_ONCE = 2**18

# What a spreadsheet would take for a formula, a number or a date. A name that starts with the
# apostrophe gets another, so that no two names become one.
_NOT_TEXT = re.compile(
    r"\s*[=+\-@#\uff1d\uff0b\uff0d\uff20]|['\t\r\n]|\s*[$€£(]*[\d.][\d\s.,:/%e+)-]*$"
    r"|\s*(true|false)\s*$|\s*(jan|feb|mar|apr|may|jun|jul|aug|sept?|oct|nov|dec)[\s/-]*\d+$",
    re.IGNORECASE,
)
_NEEDS_NO_QUOTES = re.compile(r"[\w./@'=+-]+")


def write_csv(history: RunHistory, output: BinaryIO) -> None:
    rows, recorded = recorded_columns(history)
    rows, names = rows[rows > 0], ["step", *recorded]
    shown = map(printable, names) if output.isatty() else names
    _write(output, (",".join(map(_as_text, shown)) + "\n").encode())
    options = pyarrow.csv.WriteOptions(include_header=False, quoting_style="none")
    rows_at_once = max(_CELLS_AT_ONCE // len(names), 1)
    for start in range(0, len(rows), rows_at_once):
        some = rows[start : start + rows_at_once]
        cells = [pa.array(some), *(_cells(some, *series) for series in recorded.values())]
        lines = pa.BufferOutputStream()
        pyarrow.csv.write_csv(pa.table(cells, names=names), lines, options)
        _write(output, lines.getvalue())
    output.flush()


def _write(output: BinaryIO, data: bytes) -> None:
    """With PYTHONUNBUFFERED, stdout may take only a part, as when the command is suspended."""
    rest = memoryview(data)
    while rest:
        rest = rest[output.write(rest) :]


def _as_text(name: str) -> str:
    if _NOT_TEXT.match(name):
        name = f"'{name}"
    return name if _NEEDS_NO_QUOTES.fullmatch(name) else '"{}"'.format(name.replace('"', '""'))


def _cells(rows: Array, steps: Array, values: Array) -> Any:
    """Null, which is an empty cell, for a row without a value."""
    within = slice(*steps.searchsorted([rows[0], rows[-1] + 1]))
    places = rows.searchsorted(steps[within])
    numbers, is_absent = np.zeros(len(rows)), np.ones(len(rows), bool)
    numbers[places], is_absent[places] = values[within], False
    cells = pa.array(numbers, mask=is_absent)
    if np.isfinite(numbers).all():
        return cells
    cells = pyarrow.compute.replace_substring(cells.cast(pa.string()), "nan", "NaN")
    return pyarrow.compute.replace_substring(cells, "inf", "Infinity")
