"""A step with operators that can be counted, and ways to ask for a profile and to read one."""

import gzip
import json
from pathlib import Path

import torch

MATRIX = torch.ones(64, 64)
PREPARE = torch.autograd.profiler._prepare_profiler
ENTER = torch.profiler.record_function.__enter__


def work():
    return torch.mm(MATRIX, MATRIX)


def ask(rec, **parameters):
    """Returns a way to look at the request."""
    requests = rec._run.requests
    id_ = requests.submit("profile", parameters).id
    return lambda: requests.get(id_)


def steps(rec, count, clock=None, seconds=1):
    for _ in range(count):
        work()
        if clock:
            clock.advance(seconds)
        rec.step()


def events(path):
    return json.loads(gzip.decompress(Path(path).read_bytes()))["traceEvents"]


def slices(path, category):
    return [event for event in events(path) if event.get("cat") == category]


def names(path, category):
    return [event["name"] for event in slices(path, category)]


def assert_torch_is_as_it_was():
    assert not torch.autograd._profiler_enabled()
    assert not torch.autograd.profiler._is_profiler_enabled
    assert torch.autograd.profiler._prepare_profiler is PREPARE
    assert torch.profiler.record_function.__enter__ is ENTER
    with torch.autograd.profiler.profile(use_kineto=True) as own:
        work()
    assert "aten::mm" in [event.name for event in own.function_events]
