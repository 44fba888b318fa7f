"""Tensors that are not simply there to read: on a mock of CUDA, and spread over ranks."""

from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch.distributed._tensor import DeviceMesh, DTensor, Partial, Replicate, Shard
from torch.testing._internal.distributed.fake_pg import FakeStore

from trainmon.runtime.once import Once
from trainmon.runtime.scalars import MAX_UNREAD, Scalars
from trainmon.runtime.values import Counts


class Stream:
    """Runs its work in order, and only when the device catches up or the host waits."""

    def __init__(self):
        self.work, self.waits, self.copies = [], 0, 0

    def catch_up(self):
        while self.work:
            self.work.pop(0)()

    def wait(self):
        self.waits += bool(self.work)
        self.catch_up()

    def record_event(self):
        reached = []
        self.work.append(lambda: reached.append(True))
        return SimpleNamespace(query=lambda: reached, synchronize=lambda: reached or self.wait())


class OnDevice:
    is_cpu, is_cuda, device = False, True, "cuda:0"

    def __init__(self, stream, storage):
        self._stream, self._storage = stream, storage

    def numel(self):
        return 1

    def detach(self):
        return OnDevice(self._stream, self._storage)

    def reshape(self, *shape):
        return self

    def clone(self):
        return torch.cat([self])

    @classmethod
    def __torch_function__(cls, function, types, arguments, options=None):
        assert function is torch.cat
        stream, sources, copy = arguments[0][0]._stream, [t._memory() for t in arguments[0]], []
        stream.work.append(lambda: copy.extend(value for source in sources for value in source))
        return OnDevice(stream, SimpleNamespace(memory=copy))

    def to(self, device, non_blocking):
        self._stream.copies += 1
        copy = self.clone()._memory()
        return SimpleNamespace(reshape=lambda size: SimpleNamespace(tolist=lambda: copy))

    def item(self):
        self._stream.wait()
        return self._memory()[0]

    def tolist(self):
        self._stream.wait()
        return self._memory()

    def _memory(self):
        if self._storage.memory is None:
            raise RuntimeError("accessing tensor output of CUDAGraphs that has been overwritten")
        return self._storage.memory


class Graph:
    """As in torch's cudagraph_trees: each run writes to the same memory. While the graph is
    warmed up and recorded, it also makes the last output raise, and every alias of it."""

    def __init__(self, stream, raises):
        self._stream, self._raises, self._memory = stream, raises, [None]
        self._storage = SimpleNamespace()

    def run(self, value):
        if self._raises:
            self._storage.memory = None
        self._storage = SimpleNamespace(memory=self._memory)
        self._stream.work.append(lambda: self._memory.__setitem__(0, value))
        return OnDevice(self._stream, self._storage)


@pytest.fixture
def stream(monkeypatch):
    stream = Stream()
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: stream)
    return stream


@pytest.fixture
def said():
    return []


@pytest.fixture
def scalars(said):
    return Scalars(Once(said.append), lambda: None)


@pytest.fixture
def counts(said):
    return Counts("tokens", Once(said.append))


@pytest.mark.parametrize("raises", [False, True])
def test_a_cuda_graphs_output_keeps_its_value_with_no_wait(stream, scalars, counts, said, raises):
    graph, tokens = Graph(stream, raises), 0
    for step in range(1, 4):
        output = graph.run(step)
        scalars.put(f"loss {step}", output, step)
        tokens += counts.convert(output)
    graph.run(99)
    scalars.read_tensors(wait=False)
    assert (scalars.numbers(), tokens) == ({}, 0)
    stream.catch_up()
    scalars.read_tensors(wait=False)
    assert scalars.numbers() == {"loss 1": 1, "loss 2": 2, "loss 3": 3}
    assert (counts.collect(wait=False), stream.waits, said) == (6, 0, [])


def test_a_late_download_does_not_replace_a_newer_value(stream, scalars):
    scalars.put("loss", Graph(stream, False).run(1), 1)
    scalars.read_tensors(wait=False)
    scalars.put("loss", 2.0, 2)
    scalars.read_tensors(wait=True)
    assert scalars.numbers() == {"loss": 2}
    assert list(scalars.fold()) == [("loss", [1, 2], [1, 2])]


def test_every_steps_tensor_arrives_in_one_copy_with_no_wait(stream, scalars):
    graph, steps = Graph(stream, True), list(range(1, 301))
    for step in steps:
        scalars.put("loss", graph.run(step / 4), step)
    scalars.read_tensors(wait=False)
    scalars.put("loss", graph.run(0), 301)
    stream.catch_up()
    scalars.read_tensors(wait=False)
    assert list(scalars.fold()) == [("loss", steps, [step / 4 for step in steps])]
    assert (stream.copies, stream.waits) == (2, 0)


def test_a_device_that_needs_a_wait_is_read_once_many_tensors_are_kept(
    stream, scalars, monkeypatch
):
    monkeypatch.setattr(OnDevice, "is_cuda", False)
    graph = Graph(stream, False)
    for step in range(1, MAX_UNREAD + 11):
        scalars.put("loss", graph.run(step), step)
        scalars.read_tensors(wait=False)
    assert (scalars.numbers(), stream.waits) == ({"loss": MAX_UNREAD}, 1)


def test_what_turns_out_to_be_no_number_on_arrival_is_dropped(stream, scalars, counts, said):
    graph = Graph(stream, False)
    scalars.put("loss", 0.5, 0)
    for step, value in enumerate((3, -1, 4, 1j), 1):
        scalars.put("loss", output := graph.run(value), step)
        counts.convert(output)
    for wait in (False, True):
        scalars.read_tensors(wait=wait)
    assert (scalars.numbers(), counts.collect(wait=True), len(said)) == ({"loss": 0.5}, 7, 2)


@pytest.fixture
def mesh():
    """Rank 0 of two, in torch's own mock of a process group."""
    dist.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
    yield DeviceMesh("cpu", [[0, 1]])
    dist.destroy_process_group()


def test_a_part_of_a_dtensor_is_absent_and_starts_no_collective(mesh, scalars, counts, said):
    def spread(*placements):
        return DTensor.from_local(torch.full((1,), 2.0), mesh, placements, run_check=False)

    shard = spread(Replicate(), Shard(0))
    parts = {"sum": spread(Replicate(), Partial()), "shard": shard, "norm": shard.norm()}
    wholes = {"copy": spread(Replicate(), Replicate()), "alone": spread(Partial(), Replicate())}
    with torch.autograd.profiler.profile() as profile:
        for name, value in 2 * [*parts.items(), *wholes.items()]:
            scalars.record(name, value, 1)
        scalars.read_tensors(wait=True)
        assert [counts.convert(value) for value in (parts["sum"], wholes["copy"])] == [None, 2]
    assert scalars.numbers() == {"copy": 2, "alone": 2}
    assert [event.name for event in profile.function_events if "c10d" in event.name] == []
    assert [".full_tensor()" in warning for warning in said] == [True] * 4
