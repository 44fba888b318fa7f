"""A job of several ranks: the two channels that carry `core.agreement` and the reports."""

import itertools
import logging
import math
import operator
import os
import random
import socket
import threading
import time
from collections.abc import Callable, Sequence, Set
from typing import Any, TypeVar, cast

import numpy as np
import torch.distributed as dist
from numpy.typing import NDArray
from torch._C._distributed_c10d import PrefixStore

from trainmon.core.agreement import Agreement, combine
from trainmon.core.intents import Intents
from trainmon.core.stragglers import Report, Stragglers, collectives_compare, total
from trainmon.runtime.distributed.batch_limit import SharedBatchLimit
from trainmon.runtime.distributed.channel import Channel
from trainmon.runtime.distributed.peers import BatchLimit, Peers, RanksLostError, Share
from trainmon.runtime.distributed.tree import Tree

logger = logging.getLogger("trainmon")
T = TypeVar("T")

ROUND_SECONDS = 0.25
STRANDED_SECONDS = 15.0
# Rank 0 parses every report, so a larger job than this reports less often than each round.
REPORTS_PER_ROUND = 250
_SHARE_COLUMNS = [Report._fields.index(name) for name in Share._fields]

_SAME_CALLS = "Every rank must make the same calls to step(), batches(), saving() and evaluating()"

_recorders = itertools.count()


class Group(Peers):
    """The `bell` channel belongs to a listening thread, and `meeting` to the training thread."""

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
        self._nudged = threading.Event()
        self._lost = self._parting = self._closing = self._is_patient = False
        self._stranded_since: float | None = None
        self._most_collectives = 0
        self._per_rank = per_rank
        self._relayed: tuple[Callable[[], Any], Callable[[Any], object]] | None = None

        # torchrun keeps its store across restarts.
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        self._store = PrefixStore(
            f"trainmon/{attempt}/{next(_recorders)}", dist.distributed_c10d._get_default_store()
        )
        self._bell = Channel(self.rank, lambda: "the run has ended" if self._closing else None)
        self._meeting = Channel(self.rank, self._stranded)
        self._listener = threading.Thread(target=self._listen, name="trainmon-ranks", daemon=True)

    def connect(self) -> None:
        """Waits for all ranks. If that fails or is interrupted, `close` leaves nothing behind."""
        Tree(self._store, self.rank, self.size).connect(self._bell, self._meeting)
        hosts = self._meeting.gather(socket.gethostname())
        self._stragglers = Stragglers(hosts, per_rank=self._per_rank)
        self._meeting.broadcast(None)  # no rank goes on until the whole tree stands
        self._listener.start()

    def close(self) -> None:
        """Starts no collective, as this also follows an exception."""
        self._closing = True
        self._nudged.set()
        self._meeting.close()
        if self._listener.is_alive():
            self._listener.join()
        self._bell.close()
        # These lead to the recorder, which would keep the user's model alive in a reference cycle.
        self._intents, self._report = frozenset, Report
        self._finished_steps = self._wake_loop = int
        self._relayed = None

    def agreed(self, now: float) -> Intents:
        step = self._finished_steps()
        with self._turn:
            while not self._lost and self._agreement.must_wait(step, self._intents(), now):
                self._turn.wait()
            # Acting alone could hang the others, but a process must still be able to end.
            alone = {i for i in self._intents() if i.startswith("stop:")} if self._lost else set()
            return self._agreement.due(step) | alone

    def carried_out(self, now: float) -> bool:
        with self._turn:
            intents = self._intents()
            if self._agreement.unheard(intents):
                self._nudged.set()
            return self._agreement.done(self._finished_steps(), intents, now) and not self._lost

    def upcoming(self) -> Intents:
        with self._turn:
            return self._agreement.upcoming()

    def relay(self, tell: Callable[[], T], hear: Callable[[T], object]) -> None:
        self._relayed = tell, hear

    def maximum(self, purpose: str, values: Sequence[int], *, patient: bool = False) -> list[int]:
        own = [int(value) for value in values]
        return self._meet(purpose, own, lambda a, b: list(map(max, a, b)), patient=patient)

    def union(self, purpose: str, names: Set[str]) -> frozenset[str]:
        return frozenset(self._meet(purpose, list(names), lambda a, b: list({*a, *b})))

    def share(self, data: T) -> T:
        own: Any = data if self.rank == 0 else None
        shared: T = self._meet("share a setting", own, lambda parents, _: parents)
        return shared

    def add_up(self, step: int, *, last: bool = False) -> None:
        self._parting |= last
        report = self._report()
        counts = (report.samples, report.tokens)
        own = [None if math.isnan(count) else int(count) for count in counts]
        sums = self._meet(f"save or stop at step {step}", own, lambda a, b: list(map(_add, a, b)))
        samples, tokens = (job and job - (mine or 0) for job, mine in zip(sums, own, strict=True))
        self.others = self.others._replace(samples=samples, tokens=tokens)

    def batch_limit(self, key: str, quorum: int) -> BatchLimit:
        return SharedBatchLimit(self._store, f"cut/{key}", quorum)

    def _meet(
        self, purpose: str, value: T, combine: Callable[[T, T], T], *, patient: bool = False
    ) -> T:
        def combine_if_alike(first: Any, second: Any) -> Any:
            is_alike = first and second and first[0] == second[0]
            return [first[0], combine(first[1], second[1])] if is_alike else None

        self._stranded_since, self._is_patient = None, patient
        if result := self._meeting.all_reduce([purpose, value], combine_if_alike):
            return cast(T, result[1])
        reason = f"rank {self.rank} came to {purpose}, but another rank did not. {_SAME_CALLS}"
        self._meeting.close(reason)
        raise RanksLostError(reason)

    def _listen(self) -> None:
        # Uneven pauses keep the reports from always catching the same part of a step.
        jitter = random.Random(0)
        rounds = itertools.cycle(range(math.ceil(self.size / REPORTS_PER_ROUND)))
        heard = False
        try:
            while not self._closing:
                if self.rank == 0 and not heard:
                    self._nudged.wait(ROUND_SECONDS * jitter.uniform(0.5, 1.5))
                    self._nudged.clear()
                heard = self._round(heard, with_reports=next(rounds) == 0)
        except Exception as error:
            if not (self._parting or self._closing):
                logger.error("rank %d: timers and requests are off: %s", self.rank, error)
        finally:
            self._bell.close()
            with self._turn:
                self._lost = True
                self._turn.notify_all()

    def _round(self, heard: bool, *, with_reports: bool) -> bool:
        """On rank 0, returns whether some rank has an intent that the next bell should ring for."""
        tell, hear = self._relayed or (None, None)
        ring, self._most_collectives, news = self._bell.broadcast(
            (heard or self._has_intents(), self._most_collectives, tell and tell())
        )
        collectives = _count_collectives()  # at once: the ranks must look at the same moment
        if hear and news and self.rank > 0:
            hear(news)
        if ring:
            self._decide()
        if with_reports:
            report = self._report()._replace(collectives=collectives)
            reports = self._bell.gather(list(map(float, report)))
            if self.rank == 0:
                self._digest(np.array(reports))
        return self._bell.reduce(self._has_intents(), operator.or_)

    def _decide(self) -> None:
        with self._turn:
            # Wake first, then read the step: a step that ends in between still meets the fence.
            self._wake_loop()
            proposal = self._agreement.propose(self._finished_steps(), self._intents())
        decision = self._bell.all_reduce(proposal, combine)
        with self._turn:
            self._agreement.decide(decision)
            self._turn.notify_all()

    def _has_intents(self) -> bool:
        with self._turn:
            return bool(self._agreement.unheard(self._intents()))

    def _digest(self, reports: NDArray[np.float64]) -> None:
        most = Report(*reports.max(axis=0))
        self._most_collectives = int(most.collectives) if collectives_compare(reports) else 0
        self.summary = self._stragglers.add(reports) or self.summary
        sums = [total(reports[1:, column]) for column in _SHARE_COLUMNS]
        samples, tokens, *rates = (None if math.isnan(value) else value for value in sums)
        # A report may be older than the last `add_up`, and counters must not fall.
        self.others = Share(
            self.others.samples if samples is None else max(int(samples), self.others.samples or 0),
            self.others.tokens if tokens is None else max(int(tokens), self.others.tokens or 0),
            *rates,
        )

    def _stranded(self) -> str | None:
        """Others wait for this rank in the user's collective, while it waits for them in ours."""
        if self._is_patient or self._most_collectives <= _count_collectives():
            self._stranded_since = None
            return None
        self._stranded_since = self._stranded_since or time.monotonic()
        if time.monotonic() - self._stranded_since < STRANDED_SECONDS:
            return None
        return f"they wait in a collective that rank {self.rank} has not joined. {_SAME_CALLS}"


def _add(first: int | None, second: int | None) -> int | None:
    return second if first is None else first + (second or 0)


def _count_collectives() -> int:
    """How many this rank has begun on the user's groups that span the whole job."""
    groups: list[Any] = list(dist.distributed_c10d._world.pg_map)
    size = max((group.size() for group in groups), default=0)
    try:
        return sum(g._get_sequence_number_for_group() for g in groups if g.size() == size)
    except RuntimeError:  # a backend that does not count them, or a group being destroyed
        return 0
