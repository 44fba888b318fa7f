"""One event of a profile, as plain data."""

from typing import NamedTuple


class Span(NamedTuple):
    name: str
    start_ns: int
    end_ns: int
    lane: int  # a thread, or a device's stream
    id: int = 0  # an operator's own. A kernel shares its id with the call that launched it
    caller: int = 0  # for a kernel or a call to CUDA, the id of the operator behind it
    device: int | None = None  # None on the host
    is_async: bool = False  # it ended on another thread or not at all, so it need not nest
