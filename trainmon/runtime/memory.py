"""How much memory a process holds, and how much it may still take before the kernel kills it."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

# For each version of cgroups: the folder, the limit, the use, and the cache that counts as use.
_VERSION_1 = "memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"
_VERSION_2 = "", "memory.max", "memory.current", ""


def private_bytes(process: psutil.Process) -> int:
    """Leaves out mapped files, and the batches that a loader's workers share."""
    memory = process.memory_info()
    return int(memory.rss - getattr(memory, "shared", 0))


def spare_bytes(root: Path = Path("/")) -> int:
    """The host's free memory, or less under the limit of a container or a Slurm job."""
    return min([psutil.virtual_memory().available, *_spare_in_cgroups(root)])


def _spare_in_cgroups(root: Path) -> Iterator[int]:
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controllers and "memory" not in controllers.split(","):
                continue
            mount, limit, used, prefix = _VERSION_1 if controllers else _VERSION_2
            own = Path(path.lstrip("/"))
            for group in (own, *own.parents):  # Slurm sets its limit a few levels up
                folder = root / "sys/fs/cgroup" / mount / group
                with suppress(OSError, ValueError, KeyError):  # "max" is no limit
                    stat = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                    cache = int(stat[f"{prefix}inactive_file"]) + int(stat[f"{prefix}active_file"])
                    free = int((folder / limit).read_text()) - int((folder / used).read_text())
                    yield free + cache
