"""The table and the trace, from torch's real events and from a GPU's as torch describes them."""

import gzip
import json

import pytest
import torch

from trainmon.core.requests import Operator
from trainmon.profiling.marks import Marks
from trainmon.profiling.operators import top_operators
from trainmon.profiling.recording import _span
from trainmon.profiling.spans import Span
from trainmon.profiling.trace import compressed, trace_events

S = 10**9
ON_A_GPU = [
    Span("Optimizer.step", 0, 10 * S, lane=7, id=1),
    Span("aten::add", 1 * S, 6 * S, lane=7, id=2),
    Span("cudaLaunchKernel", 2 * S, 3 * S, lane=7, id=3, caller=2),
    Span("Optimizer.step", 4 * S, 12 * S, lane=7, id=1, caller=1, device=0),
    Span("add_kernel", 4 * S, 5 * S, lane=7, id=3, caller=2, device=0),
    Span("aten::mm", 7 * S, 8 * S, lane=7, id=3),
    Span("gemm", 9 * S, 12 * S, lane=7, id=4, caller=3, device=0),
]


def test_self_times_are_those_of_torchs_own_table():
    model = torch.nn.TransformerEncoderLayer(32, 4, 64)
    optimizer = torch.optim.AdamW(model.parameters())
    with torch.autograd.profiler.profile(use_kineto=True) as own:
        model(torch.ones(8, 4, 32)).sum().backward()
        optimizer.step()
    spans = sorted(map(_span, own.kineto_results.events()), key=lambda s: (s.start_ns, -s.end_ns))
    theirs = {row.key: row.self_cpu_time_total / 1e6 for row in own.key_averages()}
    ours = top_operators(spans)
    assert len(ours) == 10
    assert ours[0].name == max(theirs, key=theirs.get)
    for operator in ours:
        assert operator.self_seconds == pytest.approx(theirs[operator.name], rel=0.05)
        assert operator.share_ratio == pytest.approx(
            theirs[operator.name] / sum(theirs.values()), rel=0.05
        )


def test_a_kernels_time_goes_to_the_operator_that_launched_it():
    assert top_operators(ON_A_GPU) == (
        Operator("aten::mm", 1, 1.0, 3.0, 0.75),
        Operator("aten::add", 1, 4.0, 1.0, 0.25),
    )


def test_a_kernel_has_a_track_of_its_own_and_an_arrow_from_its_launch():
    data = compressed(trace_events("run", Marks(0, 0), ON_A_GPU))
    events = json.loads(gzip.decompress(data))["traceEvents"]
    where = {event["name"]: (event["pid"], event["tid"], event["ts"]) for event in events}
    arrow = {e["ph"]: (e["pid"], e["tid"], e["ts"]) for e in events if e.get("id") == 3}
    assert arrow == {"s": where["cudaLaunchKernel"], "f": where["add_kernel"]}
    assert where["gemm"][1] != where["aten::mm"][1]


def test_what_a_pause_has_launched_is_left_out():
    marks = Marks(0, 0)
    marks.begin("compute", 0)
    marks.begin("evaluate", 5 * S)
    launches = [Span("cudaLaunchKernel", at * S, at * S + 1, lane=7, id=at) for at in (4, 6)]
    kernels = [Span("gemm", (at + 2) * S, 9 * S, lane=7, id=at, device=0) for at in (4, 6)]
    assert list(marks.of_work(launches + kernels)) == [launches[0], kernels[0]]
