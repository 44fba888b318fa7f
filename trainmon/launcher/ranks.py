"""Whether an unedited script's ranks can make one run. One may be waiting for another's step."""

import os

from trainmon.core.intents import of_kind
from trainmon.loop.run import Run
from trainmon.runtime.distributed.peers import Peers, RanksLostError, Share, world_size
from trainmon.runtime.distributed.store import poll, store_under

MEETING_SECONDS = 15.0


def all_come_to_a_step() -> bool:
    """Every rank calls it at its first step, if ever, and gets the same answer."""
    store = store_under(f"trainmon-run/{os.environ.get('TORCHELASTIC_RESTART_COUNT', '0')}")
    if store.add("ranks", 1) == world_size():
        store.compare_set("verdict", "", "all")
    poll(lambda: store.check(["verdict"]), MEETING_SECONDS)
    return bool(store.compare_set("verdict", "", "some") == b"all")


def are_in_step(run: Run, now: float) -> bool:
    """Calls the roll before an action for which the ranks meet. Their steps may have drifted."""
    agreed = run.peers.agreed(now)
    try:
        if agreed - of_kind(agreed, "log"):
            for _ in range(2):  # the first answer may be that of a rank that has given up since
                run.peers.on_any_rank(f"be counted at step {run.position.step}", True)
    except RanksLostError:
        return False
    # A rank that is merely done before this one is no reason to part.
    return not (run.peers.are_lost() and run.control.wanted())


def part(run: Run) -> None:
    """Rank 0 goes on as a job of one, and so still answers what it has been asked."""
    group = run.peers
    group.close()
    if group.rank == 0:
        alone = Peers(run.control.wanted)
        alone.others = Share(group.others.samples, group.others.tokens)  # counters must not fall
        run.peers = alone
        run.warn("watching rank 0 alone, as the ranks no longer take their steps together")
