"""Facts about this process."""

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
    if sys.platform != "linux":
        return time.monotonic() - _IMPORTED
    # psutil rounds this to the second, and goes by the wall clock, which may have jumped.
    fields = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()
    started = int(fields[19]) / os.sysconf("SC_CLK_TCK")
    return max(0.0, time.clock_gettime(time.CLOCK_BOOTTIME) - started)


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
