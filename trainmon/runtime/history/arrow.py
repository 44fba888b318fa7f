"""The history's files are Arrow IPC streams, with a row for each series and lists as columns.

Arrays are made from buffers, because `pyarrow.array` would import pandas, in mid-training.
"""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from trainmon.runtime.history.backlog import Stretches
from trainmon.runtime.history.points import Array, Buckets, Points, latest, select, slices


def _schema(columns: Sequence[str]) -> Any:
    floats = ("values", "mean", "low", "high")
    lists = [(name, pa.list_(pa.float64() if name in floats else pa.int64())) for name in columns]
    return pa.schema([("series", pa.string()), *lists])


# The lengths come last: none is 0, so they show where a power cut has left zeros for the end.
_STRETCHES = _schema(["values", "first_steps", "lengths"])
_BUCKETS = _schema(Buckets._fields[1:])

# Arrow's own allocator keeps huge pages for each thread: tens of MiB, where a read takes two.
_POOL = pa.system_memory_pool()

LOG_HEADER: bytes = _STRETCHES.serialize(_POOL).to_pybytes()


class Names:
    """Numbers the series, so that what comes from several files can be joined."""

    def __init__(self, wanted: Collection[str] | None = None) -> None:
        self._wanted = wanted
        self.numbers: dict[str, int] = {}  # also of those that are not wanted

    def number(self, name: str) -> int:
        """-1 for one that is not wanted."""
        number = self.numbers.setdefault(name, len(self.numbers))
        return number if self._wanted is None or name in self._wanted else -1


class Packed(NamedTuple):
    """The stretches of a file, not yet spread out into points."""

    series: Array
    first_step: Array
    length: Array
    values: Array

    @property
    def last_step(self) -> int | None:
        return int((self.first_step + self.length).max()) - 1 if len(self.length) else None

    def points(self, first: float = -np.inf, last: float = np.inf) -> Points:
        """Where a step has two values, the later one stands."""
        skipped = np.maximum(first - self.first_step, 0).astype(np.int64)
        lengths = np.minimum(last + 1 - self.first_step, self.length).astype(np.int64) - skipped
        kept = np.flatnonzero((self.series >= 0) & (lengths > 0))
        kept = kept[self.series[kept].argsort(kind="stable")]
        lengths, sources = lengths[kept], (self.length.cumsum() - self.length + skipped)[kept]
        starts, count = lengths.cumsum() - lengths, np.arange(lengths.sum())
        steps = ((self.first_step + skipped)[kept] - starts).repeat(lengths) + count
        is_as_stored = np.array_equal(sources, starts)
        places = slice(len(count)) if is_as_stored else (sources - starts).repeat(lengths) + count
        values = self.values[places]
        return latest(Points(self.series[kept].repeat(lengths), steps, values))


def encode_backlog(series: Mapping[str, Stretches]) -> memoryview:
    """One message, to be appended to a log that begins with LOG_HEADER."""
    columns = [[getattr(each, name) for each in series.values()] for name in _STRETCHES.names[1:]]
    return memoryview(_batch(_STRETCHES, list(series), columns).serialize(_POOL)).cast("B")


def encode_points(points: Points, names: Names) -> memoryview:
    starts = np.diff(points.step, prepend=-2) != 1
    places = slices(points.series)
    starts[[place.start for place in places.values()]] = True
    firsts = np.flatnonzero(starts)
    steps, lengths = points.step[firsts], np.diff(firsts, append=len(starts))
    stretches = slices(points.series[firsts]).values()
    columns = [[points.value[place] for place in places.values()]]
    columns += [[column[place] for place in stretches] for column in (steps, lengths)]
    return _compressed(_batch(_STRETCHES, _named(places, names), columns))


def encode_buckets(buckets: Buckets, names: Names) -> memoryview:
    places = slices(buckets.series)
    columns = [[column[place] for place in places.values()] for column in buckets[1:]]
    return _compressed(_batch(_BUCKETS, _named(places, names), columns))


def decode_stretches(streams: Sequence[bytes], names: Names) -> Packed:
    """The streams come oldest first."""
    series, (values, first_steps, lengths) = _decode(streams, _STRETCHES, names)
    is_aligned = len(series) == len(first_steps) == len(lengths)
    if not is_aligned or (lengths < 1).any() or lengths.sum() != len(values):
        return decode_stretches([], names)  # damaged, though it is sound Arrow
    return Packed(series, first_steps, lengths, values)


def decode_buckets(stream: bytes, names: Names) -> Buckets:
    series, columns = _decode([stream], _BUCKETS, names)
    buckets = select(Buckets(series, *columns), series >= 0)
    is_ordered = (np.diff(buckets.series) >= 0).all()
    return buckets if is_ordered else select(buckets, buckets.series.argsort(kind="stable"))


def release_memory() -> None:
    """A compression can't be given a pool, and Arrow's own would keep what it took."""
    pa.default_memory_pool().release_unused()


def _named(numbers: Collection[int], names: Names) -> list[str]:
    by_number = list(names.numbers)
    return [by_number[number] for number in numbers]


def _batch(schema: Any, names: Sequence[str], columns: Sequence[Sequence[Any]]) -> Any:
    """Each column is a buffer of numbers for each name."""
    texts = [name.encode(errors="backslashreplace") for name in names]  # as for a lone surrogate
    arrays = [pa.Array.from_buffers(pa.string(), len(texts), [None, _offsets(texts), _flat(texts)])]
    for kind, lists in zip(schema.types[1:], columns, strict=True):
        items = pa.Array.from_buffers(kind.value_type, sum(map(len, lists)), [None, _flat(lists)])
        buffers = [None, _offsets(lists)]
        arrays.append(pa.Array.from_buffers(kind, len(lists), buffers, children=[items]))
    return pa.RecordBatch.from_arrays(arrays, schema=schema)


def _offsets(lists: Sequence[Any]) -> Any:
    return pa.py_buffer(np.array([0, *accumulate(map(len, lists))], np.int32))


def _flat(lists: Sequence[Any]) -> Any:
    return pa.py_buffer(b"".join(lists))


def _compressed(batch: Any) -> memoryview:
    sink = pa.BufferOutputStream(_POOL)
    options = pa.ipc.IpcWriteOptions(compression="zstd", use_threads=False)
    with pa.ipc.new_stream(sink, batch.schema, options=options) as writer:
        writer.write_batch(batch)
    return memoryview(sink.getvalue()).cast("B")


def _decode(streams: Sequence[bytes], schema: Any, names: Names) -> tuple[Array, list[Array]]:
    """The columns' lists laid end to end, and the series of each item of the last column."""
    batches = [batch for stream in streams for batch in _whole_batches(stream, schema)]
    table = pa.Table.from_batches(batches, schema).combine_chunks(_POOL)
    if not table.num_rows:
        kinds = (
            float if kind.value_type == pa.float64() else np.int64 for kind in schema.types[1:]
        )
        return np.empty(0, np.int32), [np.empty(0, kind) for kind in kinds]
    texts, *lists = (column.chunk(0) for column in table.columns)
    numbers = np.array([names.number(name) for name in texts.to_pylist()], np.int32)
    sizes = np.diff(np.from_dlpack(lists[-1].offsets))
    return numbers.repeat(sizes), [np.from_dlpack(column.values) for column in lists]


def _whole_batches(stream: bytes, schema: Any) -> list[Any]:
    """Up to the first that a kill, a full disk or a power cut has torn."""
    batches = _valid_batches(stream, schema)
    if batches and schema is _STRETCHES:
        lengths = np.from_dlpack(batches[-1]["lengths"].values)
        if lengths.min(initial=1) < 1 or lengths.sum() != len(batches[-1]["values"].values):
            batches.pop()
    return batches


def _valid_batches(stream: bytes, schema: Any) -> list[Any]:
    options = pa.ipc.IpcReadOptions(use_threads=False)
    read = partial(pa.ipc.open_stream, stream, options=options, memory_pool=_POOL)
    batches: list[Any] = []
    with suppress(OSError, pa.ArrowException):
        if read().schema != schema:
            return []
        with suppress(OSError, pa.ArrowException):  # all at once, which lets go of the GIL once
            table = read().read_all()
            table.validate(full=True)
            return list(table.to_batches())
        for batch in read():
            batch.validate(full=True)
            batches.append(batch)
    return batches
