"""What the operating system knows of the training thread, the loader's workers and the memory."""

import itertools
import multiprocessing.process
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import psutil

from trainmon.runtime import memory

T = TypeVar("T")

LOOK_SECONDS = 1.0
_LOOKS_PER_MEMORY_READING = 2
_MOST_PROCESSES = 64


class Host:
    """Made on the training thread. `look` reads files, so another thread calls it."""

    def __init__(self) -> None:
        self.queued_seconds = 0.0
        self.spare_bytes = self.held_bytes = 0  # 0 where it is not known
        self.worker_looks = self.busy_worker_looks = 0
        self.workers_to_watch = 0
        self._statistics = Path(f"/proc/self/task/{threading.get_native_id()}/schedstat")
        self._turns = itertools.cycle(range(_LOOKS_PER_MEMORY_READING))

    def look(self) -> None:
        with suppress(OSError):  # only Linux has it
            self.queued_seconds = int(self._statistics.read_bytes().split()[1]) / 1e9
        if not next(self._turns):
            with suppress(OSError, psutil.Error):
                self.spare_bytes = max(1, memory.spare_bytes())
                own = memory.private_bytes(psutil.Process())
                self.held_bytes = own + sum(_children(memory.private_bytes))
        if (workers := self.workers_to_watch) and (
            states := list(_children(psutil.Process.status))
        ):
            self.busy_worker_looks += min(workers, states.count(psutil.STATUS_RUNNING))
            self.worker_looks += min(workers, len(states))


def usable_cores(root: Path = Path("/")) -> int:
    """This rank's share. torchrun's ranks share their cores, and a container may have a quota."""
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    with suppress(OSError, ValueError):  # "max" is no quota
        quota, period = map(int, (root / "sys/fs/cgroup/cpu.max").read_text().split())
        cores = min(cores, quota // period)
    with suppress(KeyError, ValueError, ZeroDivisionError):
        cores //= int(os.environ["LOCAL_WORLD_SIZE"])
    return max(1, cores)


def _children(read: Callable[[psutil.Process], T]) -> Iterator[T]:
    """`active_children()` would reap a dead worker before torch has seen why it died."""
    for child in list(getattr(multiprocessing.process, "_children", ()))[:_MOST_PROCESSES]:
        with suppress(psutil.Error, OSError, ValueError):  # it has ended meanwhile
            yield read(psutil.Process(child.pid))
