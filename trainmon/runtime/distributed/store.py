"""torch.distributed's key-value store, which any thread may use while training goes on."""

import sys
import time
from collections.abc import Callable
from typing import Any

SAVING_GROUP = "trainmon"  # describes the process group of sharded saves


def store_under(prefix: str) -> Any:
    """The store of the user's process group, with our keys kept apart."""
    dist = sys.modules["torch.distributed"]
    return dist.PrefixStore(prefix, dist.distributed_c10d._get_default_store())


def poll(condition: Callable[[], object], seconds: float) -> bool:
    """Stands in for the store's own waits, which block signals and the store's other users."""
    start = time.monotonic()
    while not condition():
        waited = time.monotonic() - start
        if waited > seconds:
            return False
        time.sleep(min(max(waited / 10, 0.001), 1.0))  # spares the store, and adds a tenth at most
    return True
