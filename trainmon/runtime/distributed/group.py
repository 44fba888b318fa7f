"""A job of several ranks.

Each rank has a listening thread with a channel of its own. In rounds that rank 0 starts, these
threads run `core.agreement` and pass on reports. The training threads meet on a second channel.
"""

import itertools
import logging
import math
import operator
import os
import random
import socket
import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch.distributed as dist

from trainmon.core.agreement import Agreement, combine
from trainmon.core.intents import Intents
from trainmon.core.stragglers import Report, Stragglers, collectives_compare
from trainmon.runtime.distributed.batch_limit import SharedBatchLimit
from trainmon.runtime.distributed.channel import Channel
from trainmon.runtime.distributed.peers import BatchLimit, Peers, RanksLostError, Share, add_known
from trainmon.runtime.distributed.store import SAVING_GROUP, store_under
from trainmon.runtime.distributed.tree import Tree

logger = logging.getLogger("trainmon")
T = TypeVar("T")

ROUND_SECONDS = 0.25
DEADLOCK_SECONDS, LOOSE_DEADLOCK_SECONDS = 15.0, 1.0
# Rank 0 parses every report, so a larger job than this reports less often than each round.
REPORTS_PER_ROUND = 250

_SAME_CALLS = "Every rank must make the same calls to step(), batches(), saving() and evaluating()"

_recorders = itertools.count()


class Group(Peers):
    def __init__(
        self,
        intents: Callable[[], Intents],
        *,
        finished_steps: Callable[[], int],
        report: Callable[[], Report],
        wake_loop: Callable[[], object],
        per_rank: bool,
    ) -> None:
        super().__init__(intents)
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self._finished_steps, self._report, self._wake_loop = finished_steps, report, wake_loop
        self._agreement = Agreement()
        self._turn = threading.Condition()
        self._start_round = threading.Event()
        self._lost = self._closing = self._is_patient = False
        self._others_may_leave, self._deadlock_seconds = False, DEADLOCK_SECONDS
        self._behind_since: float | None = None
        self._most_collectives = 0
        self._per_rank = per_rank
        self._relayed: tuple[Callable[[], Any], Callable[[Any], object]] | None = None

        # torchrun keeps its store across restarts.
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        self._store = store_under(f"trainmon/{attempt}/{next(_recorders)}")
        self._rounds = Channel(self.rank, lambda: "the run has ended" if self._closing else None)
        self._meetings = Channel(self.rank, self._deadlock)
        self._listener = threading.Thread(target=self._listen, name="trainmon-ranks", daemon=True)

    def connect(self) -> None:
        """Waits for all ranks. If that fails or is interrupted, `close` leaves nothing behind."""
        Tree(self._store, self.rank, self.size).connect(self._rounds, self._meetings)
        hosts = self._meetings.gather(socket.gethostname())
        self._stragglers = Stragglers(hosts, per_rank=self._per_rank)
        self._meetings.broadcast(None)  # no rank goes on until the whole tree stands
        self._listener.start()

    def close(self) -> None:
        self._closing = True
        self._start_round.set()
        self._meetings.close()
        if self._listener.is_alive():
            self._listener.join()
        self._rounds.close()
        # These lead to the recorder, which would keep the user's model alive in a reference cycle.
        self._intents, self._report = frozenset, Report
        self._finished_steps = self._wake_loop = int
        self._relayed = None

    def agreed(self, now: float) -> Intents:
        step = self._finished_steps()
        with self._turn:
            while not self._lost and self._agreement.must_wait(step, self._intents(), now):
                self._turn.wait()
            # A rank that has lost the others obeys only stops: a save could hang in a collective.
            alone = {i for i in self._intents() if i.startswith("stop:")} if self._lost else set()
            return self._agreement.due(step) | alone

    def carried_out(self, now: float) -> bool:
        with self._turn:
            intents = self._intents()
            if self._agreement.unheard(intents):
                self._start_round.set()
            return self._agreement.done(self._finished_steps(), intents, now) and not self._lost

    def upcoming(self) -> Intents:
        with self._turn:
            return self._agreement.upcoming()

    def are_lost(self) -> bool:
        return self._lost

    def loosen(self) -> None:
        self._others_may_leave, self._deadlock_seconds = True, LOOSE_DEADLOCK_SECONDS

    def wait_for_reports(self) -> None:
        self._listener.join(3 * ROUND_SECONDS)

    def relay(self, tell: Callable[[], T], hear: Callable[[T], object]) -> None:
        self._relayed = tell, hear

    def add_up(self, step: int, *, last: bool = False) -> None:
        self._others_may_leave |= last
        report = self._report()
        own, purpose = [report.samples, report.tokens], f"save or stop at step {step}"
        sums = self._all_reduce(purpose, own, lambda a, b: list(map(add_known, a, b)))
        samples, tokens = (job and job - (mine or 0) for job, mine in zip(sums, own, strict=True))
        self.others = self.others._replace(samples=samples, tokens=tokens)

    def batch_limit(self, key: str, quorum: int) -> BatchLimit:
        return SharedBatchLimit(self._store, f"cut/{key}", quorum)

    def _all_reduce(
        self, purpose: str, value: T, combine: Callable[[T, T], T], *, patient: bool = False
    ) -> T:
        def combine_if_alike(first: Any, second: Any) -> Any:
            is_alike = first and second and first[0] == second[0]
            return [first[0], combine(first[1], second[1])] if is_alike else None

        self._behind_since, self._is_patient = None, patient
        if result := self._meetings.all_reduce([purpose, value], combine_if_alike):
            return cast(T, result[1])
        reason = f"rank {self.rank} came to {purpose}, but another rank did not. {_SAME_CALLS}"
        self._meetings.close(reason)
        raise RanksLostError(reason)

    def _listen(self) -> None:
        # Uneven pauses keep the reports from always catching the same part of a step.
        jitter = random.Random(0)
        turns = itertools.cycle(range(math.ceil(self.size / REPORTS_PER_ROUND)))
        is_wanted = False
        try:
            while not self._closing:
                if self.rank == 0 and not is_wanted:
                    self._start_round.wait(ROUND_SECONDS * jitter.uniform(0.5, 1.5))
                    self._start_round.clear()
                is_wanted = self._round(is_wanted, with_reports=next(turns) == 0)
        except Exception as error:
            if not (self._others_may_leave or self._closing):
                logger.error("rank %d: timers and requests are off: %s", self.rank, error)
        finally:
            self._rounds.close()
            with self._turn:
                self._lost = True
                self._turn.notify_all()

    def _round(self, is_wanted: bool, *, with_reports: bool) -> bool:
        """On rank 0, returns whether some rank has an intent for the next round to decide."""
        tell, hear = self._relayed or (None, None)
        decides, self._most_collectives, news = self._rounds.broadcast(
            (is_wanted or self._has_intents(), self._most_collectives, tell and tell())
        )
        collectives = _count_collectives()  # at once: the ranks must look at the same moment
        if hear and news and self.rank > 0:
            hear(news)
        if decides:
            self._decide()
        if with_reports:
            rows = self._rounds.gather(self._report()._replace(collectives=collectives))
            if self.rank == 0:
                self._digest([Report(*row) for row in rows])
        return self._rounds.reduce(self._has_intents(), operator.or_)

    def _decide(self) -> None:
        with self._turn:
            # The loop is woken before its step is read, or a step that ended in between would
            # stay on the fast path and run past the step that is proposed here.
            self._wake_loop()
            proposal = self._agreement.propose(self._finished_steps(), self._intents())
        decision = self._rounds.all_reduce(proposal, combine)
        with self._turn:
            self._agreement.decide(decision)
            self._turn.notify_all()

    def _has_intents(self) -> bool:
        with self._turn:
            return bool(self._agreement.unheard(self._intents()))

    def _digest(self, reports: list[Report]) -> None:
        most = max(report.collectives for report in reports)
        self._most_collectives = most if collectives_compare(reports) else 0
        self.summary = self._stragglers.add(reports) or self.summary
        samples, tokens, *rates = (
            add_known(*map(operator.attrgetter(name), reports[1:])) for name in Share._fields
        )
        # A report may be older than the last `add_up`, and counters must not fall.
        self.others = Share(
            self.others.samples if samples is None else max(samples, self.others.samples or 0),
            self.others.tokens if tokens is None else max(tokens, self.others.tokens or 0),
            *rates,
        )

    def _deadlock(self) -> str | None:
        """Why to give up, once the others have long waited for this rank in a user's collective."""
        if self._is_patient or self._most_collectives <= _count_collectives():
            self._behind_since = None
            return None
        self._behind_since = self._behind_since or time.monotonic()
        if time.monotonic() - self._behind_since < self._deadlock_seconds:
            return None
        return f"they wait in a collective that rank {self.rank} has not joined. {_SAME_CALLS}"


def _count_collectives() -> int:
    """How many this rank has begun on the user's groups that span the whole job."""
    every: list[Any] = list(dist.distributed_c10d._world.pg_map)
    groups = [group for group in every if group.group_desc != SAVING_GROUP]
    size = max((group.size() for group in groups), default=0)
    try:
        return sum(g._get_sequence_number_for_group() for g in groups if g.size() == size)
    except RuntimeError:  # a backend that does not count them, or a group being destroyed
        return 0
