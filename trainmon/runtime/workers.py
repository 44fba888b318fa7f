"""Keeps DataLoader workers alive through a signal to the whole process group.

Slurm and torchrun signal every process. A worker that died of it would make the loader raise before
the save. Workers that merely ignored it would hang the exit, where the trainer terminates them. So
they block these signals, and obey only a SIGTERM that the trainer itself sent.
"""

import functools
import multiprocessing.process
import os
import signal
import sys
import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any

# What the loaders of torch and torchdata run, and async_save where it writes from a process.
_WORKER_TARGETS = ("_worker_loop", "_checkpointing_subprocess")


@contextmanager
def shielding_loader_workers(numbers: Collection[signal.Signals]) -> Iterator[None]:
    """Hooks the start of processes, as loaders are often hidden in generators and frameworks."""
    if not numbers or sys.platform != "linux":
        yield
        return
    process_type: Any = multiprocessing.process.BaseProcess
    plain_start = process_type.start

    @functools.wraps(plain_start)
    def start(process: Any) -> None:
        if _is_loader_worker(process):
            _start_shielded(process, plain_start, numbers)
        else:
            plain_start(process)

    process_type.start = start
    try:
        yield
    finally:
        if process_type.start is start:
            process_type.start = plain_start


def _is_loader_worker(process: Any) -> bool:
    return getattr(getattr(process, "_target", None), "__name__", None) in _WORKER_TARGETS


def _start_shielded(
    process: Any, plain_start: Callable[[Any], None], numbers: Collection[signal.Signals]
) -> None:
    process._target = functools.partial(_work, process._target, set(numbers), os.getpid())
    _start_helpers(process._start_method or multiprocessing.get_start_method())
    # The child inherits the mask, which covers the seconds until `_work` runs.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
    try:
        plain_start(process)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _start_helpers(method: str) -> None:
    """Starts multiprocessing's own processes before the signals are blocked.

    A fork server would pass the mask on to all its children, and starting a tracker lifts it.
    """
    from multiprocessing import forkserver, resource_tracker

    if method == "forkserver":
        forkserver.ensure_running()
    elif method == "spawn":
        resource_tracker.ensure_running()


def _work(
    loop: Callable[..., None], numbers: set[signal.Signals], trainer: int, *args: Any, **kwargs: Any
) -> None:
    def obey_only_the_trainer() -> None:
        while True:
            info = signal.sigwaitinfo(numbers)
            if info.si_pid == trainer and info.si_signo == signal.SIGTERM:
                os._exit(0)

    signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
    threading.Thread(target=obey_only_the_trainer, name="trainmon-shield", daemon=True).start()
    loop(*args, **kwargs)
