"""The operators that took the most time, counted as torch's own table counts them."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable

from trainmon.core.requests import Operator
from trainmon.profiling.spans import Span

SHOWN = 10
MAX_NAME_CHARACTERS = 200
_CALL_TO_CUDA = re.compile(r"cu(da)?[A-Z]")  # its id is of another series than the operators'


def top_operators(spans: Iterable[Span]) -> tuple[Operator, ...]:
    """Takes them in the order of their starts, and the longer of two first."""
    calls, on_host, on_device = Counter[str](), Counter[str](), Counter[str]()
    open_by_lane = defaultdict[int, list[Span]](list)
    names: dict[int, str] = {}
    kernels = []
    for span in spans:
        if span.device is not None:
            kernels.append(span)
            continue
        calls[span.name] += 1
        if not (span.caller or _CALL_TO_CUDA.match(span.name)):
            names.setdefault(span.id, span.name)
        if span.is_async:
            continue
        around = open_by_lane[span.lane]
        while around and around[-1].end_ns < max(span.end_ns, span.start_ns + 1):
            around.pop()
        on_host[span.name] += span.end_ns - span.start_ns
        if around:
            on_host[around[-1].name] -= span.end_ns - span.start_ns
        around.append(span)
    for kernel in kernels:
        name = names.get(kernel.caller) if kernel.caller else None
        if name is None:  # launched by no operator, as those of a replayed graph are
            calls[name := kernel.name] += 1
        on_device[name] += kernel.end_ns - kernel.start_ns

    times = on_device or on_host
    total = times.total()
    return tuple(
        Operator(
            name[:MAX_NAME_CHARACTERS],
            calls[name],
            max(0, on_host[name]) / 1e9,
            on_device[name] / 1e9 if on_device else None,
            time / total,
        )
        for name, time in times.most_common(SHOWN)
        if time > 0
    )
