"""How to wait on torch's store, whose own waits block signals and the store's other users."""

import time
from collections.abc import Callable


def poll(condition: Callable[[], object], seconds: float) -> bool:
    """Asks less often as the wait grows, which spares the store and delays by a tenth at most."""
    start = time.monotonic()
    while not condition():
        waited = time.monotonic() - start
        if waited > seconds:
            return False
        time.sleep(min(max(waited / 10, 0.001), 1.0))
    return True
