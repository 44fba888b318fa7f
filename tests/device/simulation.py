"""Stands in for torch.cuda: one queue of work on a fake clock, which the host runs ahead of."""

import threading
import weakref
from collections import deque
from types import SimpleNamespace

import pytest
import torch

UUID = "0a1b2c3d-0000-1111-2222-333344445555"


class Gpu:
    """Breaking one of CUDA's rules fails the test, with an error that trainmon can't swallow."""

    def __init__(self, clock, patch, *, index=0, queue_length=8):
        self.clock, self.index = clock, index
        self.allocated = {index: 2**30}
        self.retries = 0
        self.is_capturing = False
        self.fault = None
        self.idle_seconds = 0.0  # the truth, which the tests compare with
        self.events, self.readings = weakref.WeakSet(), 0
        self._queue, self._queue_length = deque(), queue_length
        self._thread = threading.get_ident()
        for name, value in {
            "is_initialized": lambda: True,
            "current_device": lambda: 0,
            "device_count": lambda: 2,
            "get_device_name": lambda device: "NVIDIA A100" if device == index else "Tesla T4",
            "get_device_properties": lambda device: SimpleNamespace(uuid=UUID),
            "memory_stats_as_nested_dict": self._memory,
            "is_current_stream_capturing": lambda: self.is_capturing,
            "current_stream": lambda device: SimpleNamespace(device=device),
            "synchronize": lambda *args: pytest.fail("waited for the device"),
            "Event": lambda enable_timing: Event(self),
        }.items():
            patch(torch.cuda, name, value)

    @property
    def free_at(self):
        return max(self.clock(), self._queue[-1]) if self._queue else self.clock()

    def launch(self, seconds):
        """Returns at once, unless the queue is full."""
        if len(self._queue) == self._queue_length:
            self.clock.now = max(self.clock(), self._queue.popleft())
        if self._queue:
            self.idle_seconds += max(0.0, self.clock() - self._queue[-1])
        self._queue.append(self.free_at + seconds)

    def drain(self):
        """What the user's `loss.item()` does."""
        self.clock.now = self.free_at

    def check_call(self):
        if self.is_capturing:
            pytest.fail("used an event during a capture")
        if threading.get_ident() != self._thread:
            pytest.fail("used an event off the training thread")
        if self.fault:
            raise self.fault

    def _memory(self, device):
        books = {"all": {"current": self.allocated.get(device, 0)}}
        stats = {"allocated_bytes": books, "reserved_bytes": books}
        return stats | {"num_alloc_retries": self.retries}


class Event:
    def __init__(self, gpu):
        self._gpu = gpu
        gpu.events.add(self)

    def record(self, stream):
        self._gpu.check_call()
        if stream.device != self._gpu.index:
            pytest.fail("made a context on a device that does not train")
        self.reached_at = self._gpu.free_at

    def query(self):
        self._gpu.check_call()
        return self.reached_at <= self._gpu.clock()

    def elapsed_time(self, other):
        if not (self.query() and other.query()):
            pytest.fail("read an event that the device has not reached")
        self._gpu.readings += 1
        return 1000 * (other.reached_at - self.reached_at)

    def synchronize(self):
        pytest.fail("waited for an event")


class Loader:
    """Each fetch takes the host `wait(index)` seconds."""

    def __init__(self, clock, batches, wait):
        self._clock, self._batches, self._wait = clock, batches, wait

    def __len__(self):
        return self._batches

    def __iter__(self):
        for index in range(self._batches):
            self._clock.advance(self._wait(index))
            yield index
