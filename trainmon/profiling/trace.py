"""A profile in the Trace Event Format, which Perfetto and Chrome read.

torch's own export does not serve. It holds the GIL while it writes, so a disk that hangs would
stop training. It also reports no error, and does not escape the quotes in a name.
"""

import json
import zlib
from collections.abc import Iterable, Iterator
from functools import cache

from trainmon.profiling.marks import Marks
from trainmon.profiling.spans import Span

MAX_NAME_CHARACTERS = 1000  # those of templated kernels are longer still

# The viewers list "processes" in this order. Each device is one more.
_TRAINMON, _HOST, _DEVICES = 1, 2, 3
_STEPS, _PHASES = 1, 2
_GZIP = 16 + zlib.MAX_WBITS


def trace_events(title: str, marks: Marks, spans: Iterable[Span]) -> Iterator[str]:
    """Each as JSON. Times are microseconds since the profile's start."""
    quoted = cache(lambda name: json.dumps(name[:MAX_NAME_CHARACTERS]))

    def event(kind: str, name: str, pid: int, tid: int, time_ns: int, rest: str) -> str:
        at = max(0, time_ns - marks.start_ns) / 1000
        return f'{{"ph":"{kind}","name":{quoted(name)},"pid":{pid},"tid":{tid},"ts":{at},{rest}}}'

    def whole(name: str, category: str, pid: int, tid: int, start_ns: int, end_ns: int) -> str:
        rest = f'"dur":{(end_ns - start_ns) / 1000},"cat":"{category}"'
        return event("X", name, pid, tid, start_ns, rest)

    def label(what: str, pid: int, tid: int, name: str) -> str:
        return event("M", f"{what}_name", pid, tid, 0, f'"args":{{"name":{quoted(name)}}}')

    yield label("process", _TRAINMON, _STEPS, "trainmon")
    for tid, category, each in ((_STEPS, "step", marks.steps), (_PHASES, "phase", marks.phases)):
        yield label("thread", _TRAINMON, tid, f"{category}s")
        for mark in each:
            yield whole(mark.name, category, _TRAINMON, tid, mark.start_ns, mark.end_ns)

    # Numbered anew, so that no viewer takes a stream for the thread that has the same number.
    tids: dict[tuple[int | None, int], int] = {}
    for number, span in enumerate(spans):
        name, start_ns, end_ns, lane, id_, caller, device, is_async = span
        pid = _HOST if device is None else _DEVICES + device
        is_new, tid = (device, lane) not in tids, tids.setdefault((device, lane), 1000 + len(tids))
        if is_new:
            yield label("process", pid, tid, title if device is None else f"GPU {device}")
            yield label("thread", pid, tid, f"{'thread' if device is None else 'stream'} {lane}")
        if is_async:
            yield event("b", name, pid, tid, start_ns, f'"cat":"async","id":{number}')
            yield event("e", name, pid, tid, end_ns, f'"cat":"async","id":{number}')
            continue
        yield whole(name, "operator" if device is None else "kernel", pid, tid, start_ns, end_ns)
        if caller and id_ != caller:  # an arrow from a launch to its kernel
            kind = "s" if device is None else "f"
            yield event(kind, "launch", pid, tid, start_ns, f'"cat":"launch","id":{id_},"bp":"e"')


def compressed(events: Iterable[str]) -> bytes:
    """The whole file. Its text, which is many times as large, is never in memory at once."""
    packer = zlib.compressobj(3, wbits=_GZIP)
    data = bytearray(packer.compress(b'{"displayTimeUnit":"ms","traceEvents":['))
    for index, event in enumerate(events):
        data += packer.compress(f"{',' if index else ''}\n{event}".encode())
    return bytes(data + packer.compress(b"\n]}\n") + packer.flush())
