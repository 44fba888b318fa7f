"""Whether an unedited script's ranks can make one run. One may be waiting for another's step."""

import os

from trainmon.runtime.distributed.peers import world_size
from trainmon.runtime.distributed.store import poll, store_under

MEETING_SECONDS = 15.0


def all_come_to_a_step() -> bool:
    """Every rank calls it at its first step, if ever, and gets the same answer."""
    store = store_under(f"trainmon-run/{os.environ.get('TORCHELASTIC_RESTART_COUNT', '0')}")
    if store.add("ranks", 1) == world_size():
        store.compare_set("verdict", "", "all")
    poll(lambda: store.check(["verdict"]), MEETING_SECONDS)
    return bool(store.compare_set("verdict", "", "some") == b"all")
