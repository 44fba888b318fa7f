"""The table and the trace, from torch's real events and from a GPU's as torch describes them."""

import gzip
import json
from types import SimpleNamespace

import pytest
import torch

from trainmon.core.requests import Operator
from trainmon.profiling.marks import Marks
from trainmon.profiling.operators import top_operators
from trainmon.profiling.recording import Recording, _span
from trainmon.profiling.spans import Span
from trainmon.profiling.trace import compressed, trace_events

S = 10**9
ON_A_GPU = [
    Span("Optimizer.step", 0, 10 * S, lane=7, id=1),
    Span("aten::add", 1 * S, 6 * S, lane=7, id=2),
    Span("cudaLaunchKernel", 2 * S, 3 * S, lane=7, id=3, caller=2),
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


@pytest.mark.parametrize(
    ("launch", "caller", "name"),
    [
        ([Span("fused", 0, S, lane=7, id=9)], 9, "fused"),
        ([Span("cudaGraphLaunch", 0, S, lane=7, id=5)], 0, "fused"),
        (
            [Span("cudaEventRecord", 0, 1, 7, id=9), Span("aten::sum", 1, S, 7, id=9)],
            9,
            "aten::sum",
        ),
    ],
    ids=["compiled", "replayed", "a call to CUDA has the operator's id"],
)
def test_no_kernel_is_lost_or_misplaced(launch, caller, name):
    kernel = Span("fused", 12 * S, 24 * S, lane=7, id=5, caller=caller, device=0)
    top = top_operators([*launch, *ON_A_GPU, kernel])[0]
    assert (top.name, top.calls, top.device_seconds, top.share_ratio) == (name, 1, 12.0, 0.75)


def test_only_the_stream_of_the_device_that_trains_is_waited_for(monkeypatch):
    waited = []
    stream = lambda device: SimpleNamespace(synchronize=lambda: waited.append(device))  # noqa: E731
    recording = Recording(device=1)
    recording.on_cuda = True
    monkeypatch.setattr(torch.cuda, "current_stream", stream)
    recording.take()
    assert waited == [1]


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
