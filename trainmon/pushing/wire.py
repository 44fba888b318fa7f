"""The wire format of remote write 1.0: four small Protobuf messages, compressed with Snappy.

    WriteRequest  1: repeated TimeSeries
    TimeSeries    1: repeated Label  2: repeated Sample
    Label         1: string name     2: string value
    Sample        1: double value    2: int64 timestamp

Protobuf joins repeated fields, so encoded requests that are concatenated are one request.
"""

import math
import struct
from collections.abc import Mapping

import pyarrow as pa

from trainmon.version import __version__

HEADERS = {
    "Content-Encoding": "snappy",
    "Content-Type": "application/x-protobuf",
    "User-Agent": f"trainmon/{__version__}",
    "X-Prometheus-Remote-Write-Version": "0.1.0",
}

_VARINT, _DOUBLE, _BYTES = 0, 1, 2  # Protobuf's wire types
_STALE_MARKER = struct.pack("<Q", 0x7FF0000000000002)


def encode_labels(labels: Mapping[str, str]) -> bytes:
    """Sorted and without empty values, as the protocol demands. So it identifies a series."""
    return b"".join(
        _field(1, _field(1, name.encode()) + _field(2, value.encode()))
        for name, value in sorted(labels.items())
        if value
    )


def encode_sample(labels: bytes, value: float | None, milliseconds: int) -> bytes:
    """A WriteRequest of one sample. None stands for the stale marker."""
    sample = _tag(1, _DOUBLE) + _double(value) + _tag(2, _VARINT) + _varint(milliseconds)
    return _field(1, labels + _field(2, sample))


def compress(request: bytes) -> bytes:
    """In Snappy's block format, which is the one that Arrow writes."""
    body: bytes = pa.compress(request, "snappy", asbytes=True)
    return body


def _double(value: float | None) -> bytes:
    if value is None:
        return _STALE_MARKER
    # The marker is a NaN too, which no scalar may pass for.
    return struct.pack("<d", math.nan if math.isnan(value) else value)


def _field(number: int, content: bytes) -> bytes:
    return _tag(number, _BYTES) + _varint(len(content)) + content


def _tag(number: int, wire_type: int) -> bytes:
    return bytes([number << 3 | wire_type])


def _varint(number: int) -> bytes:
    digits = bytearray()
    while number > 0x7F:
        digits.append(number & 0x7F | 0x80)
        number >>= 7
    digits.append(number)
    return bytes(digits)
