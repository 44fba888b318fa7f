"""Facts about this process, and when another began."""

import itertools
import os
import sys
import time
from pathlib import Path

import psutil

_IMPORTED = time.monotonic()
_runs = itertools.count()


def claim_age_seconds() -> float:
    """How much of the process's past belongs to a new run: all of it, for a script's first.

    Outside Linux, that past begins when trainmon was first used.
    """
    if next(_runs) or is_interactive():
        return 0.0
    if sys.platform == "linux" and (started := started_seconds(os.getpid())) is not None:
        return max(0.0, time.clock_gettime(time.CLOCK_BOOTTIME) - started)
    return time.monotonic() - _IMPORTED


def started_seconds(pid: int) -> float | None:
    """On Linux, since the boot. None for a process that is dead, or that /proc does not show."""
    try:
        # Linux derives a start time from the boot time, which moves when the wall clock is set.
        boot_seconds = psutil.boot_time() if psutil.LINUX else 0.0
        process = psutil.Process(pid)
        is_dead = process.status() == psutil.STATUS_ZOMBIE
        return None if is_dead else process.create_time() - boot_seconds
    except (psutil.Error, OSError):
        return None


def resident_bytes() -> int | None:
    try:
        return psutil.Process().memory_info().rss
    except (OSError, psutil.Error):  # loader workers can use up the file descriptors
        return None


def is_interactive() -> bool:
    ipython = sys.modules.get("IPython")
    return hasattr(sys, "ps1") or (ipython is not None and ipython.get_ipython() is not None)


def script_name() -> str:
    if is_interactive():
        return "notebook"
    script = Path(getattr(sys.modules["__main__"], "__file__", None) or "run")
    return script.parent.name if script.stem == "__main__" else script.stem
