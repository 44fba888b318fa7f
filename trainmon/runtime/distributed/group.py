"""A job of several ranks: the two gloo channels that carry `core.agreement` and the reports."""

import itertools
import json
import logging
import math
import os
import random
import socket
import threading
import time
import zlib
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
import torch.distributed as dist
from numpy.typing import NDArray
from torch._C._distributed_c10d import PrefixStore

from trainmon.core.agreement import Agreement
from trainmon.core.stragglers import Report, Stragglers, collectives_compare, total
from trainmon.core.wishes import Wishes
from trainmon.runtime.distributed.channel import TIMEOUT, Channel
from trainmon.runtime.distributed.cutter import StoreCutter
from trainmon.runtime.distributed.ranks import Cutter, Ranks, RanksLostError, Share

logger = logging.getLogger("trainmon")
T = TypeVar("T")

ROUND_SECONDS = 0.25
STRANDED_SECONDS = 15.0
_CLOSE_SECONDS = 2.0
_CHECK_IN_SECONDS = 30.0
_MEETING_VALUES = 6
_HOST_BYTES = 64
_SHARE_COLUMNS = [Report._fields.index(name) for name in Share._fields]

_SAME_CALLS = "Every rank must make the same calls to step(), batches(), saving() and evaluating()"

_recorders = itertools.count()


class Group(Ranks):
    """The `bell` channel belongs to a listening thread, and `meeting` to the training thread."""

    def __init__(
        self,
        wishes: Callable[[], Wishes],
        *,
        finished_steps: Callable[[], int],
        report: Callable[[], Report],
        wake_loop: Callable[[], None],
        per_rank: bool,
    ) -> None:
        super().__init__(wishes)
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self._finished_steps, self._report, self._wake_loop = finished_steps, report, wake_loop
        self._agreement = Agreement()
        self._turn = threading.Condition()
        self._nudged = threading.Event()
        self._lost = self._parting = self._is_patient = False
        self._closing_since: float | None = None
        self._stranded_since: float | None = None
        self._most_collectives = 0

        # torchrun keeps its store across restarts.
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        self._store = PrefixStore(
            f"trainmon/{attempt}/{next(_recorders)}", dist.distributed_c10d._get_default_store()
        )
        self._check_in()
        self._bell = self._open("bell", self._closing_too_long)
        self._meeting = self._open("meeting", self._stranded)
        self._stragglers = Stragglers(self._gather_hosts(), per_rank=per_rank)
        self._listener = threading.Thread(target=self._listen, name="trainmon-ranks", daemon=True)

    def __enter__(self) -> "Group":
        self._listener.start()
        return self

    def __exit__(self, *exc_info: object) -> None:
        """Starts no collective, as this also follows an exception."""
        self._closing_since = time.monotonic()
        self._nudged.set()
        self._meeting.close()
        self._listener.join()

    def agreed(self, now: float) -> Wishes:
        step = self._finished_steps()
        with self._turn:
            while not self._lost and self._agreement.must_wait(step, self._wishes(), now):
                self._turn.wait()
            # Acting alone could hang the others, but a process must still be able to end.
            alone = {w for w in self._wishes() if w.startswith("stop:")} if self._lost else set()
            return self._agreement.due(step) | alone

    def carried_out(self, now: float) -> bool:
        with self._turn:
            wishes = self._wishes()
            if self._agreement.unheard(wishes):
                self._nudged.set()
            return self._agreement.done(self._finished_steps(), wishes, now) and not self._lost

    def upcoming(self) -> Wishes:
        with self._turn:
            return self._agreement.upcoming()

    def maximum(self, purpose: str, values: Sequence[int], *, patient: bool = False) -> list[int]:
        # All meetings have one shape, so ranks that came for different ones can tell.
        tag = zlib.crc32(purpose.encode())
        padded = [*values, *[0] * (_MEETING_VALUES - len(values))]
        self._stranded_since, self._is_patient = None, patient
        highest, lowest, *maxima = self._meeting.maximum([tag, -tag, *padded])
        if highest != -lowest:
            reason = f"rank {self.rank} came to {purpose}, but another rank did not. {_SAME_CALLS}"
            self._meeting.close(reason)
            raise RanksLostError(reason)
        return maxima[: len(values)]

    def share(self, data: T) -> T:
        payload = json.dumps(data).encode() if self.rank == 0 else b""
        [length] = self.maximum("share a setting", [len(payload)])
        shared: T = json.loads(bytes(self._meeting.broadcast(list(payload.ljust(length)))))
        return shared

    def add_up(self, step: int, *, last: bool = False) -> None:
        self._parting |= last
        report = self._report()
        counts = (report.samples, report.tokens)
        known = self.maximum(
            f"save or stop at step {step}", [not math.isnan(count) for count in counts]
        )
        own = [0 if math.isnan(count) else int(count) for count in counts]
        samples, tokens = (
            everyone - mine if is_known else None
            for everyone, mine, is_known in zip(self._meeting.total(own), own, known, strict=True)
        )
        self.others = self.others._replace(samples=samples, tokens=tokens)

    def cutter(self, key: str) -> Cutter:
        return StoreCutter(self._store, f"cut/{key}")

    def _listen(self) -> None:
        # Uneven pauses keep the reports from always catching the same part of a step.
        jitter = random.Random(0)
        heard = False
        try:
            while self._closing_since is None:
                if self.rank == 0 and not heard:
                    self._nudged.wait(ROUND_SECONDS * jitter.uniform(0.5, 1.5))
                    self._nudged.clear()
                heard = self._round(heard)
        except Exception as error:
            if not self._parting and self._closing_since is None:
                logger.error("rank %d: timers and requests are off: %s", self.rank, error)
        finally:
            self._bell.close()
            with self._turn:
                self._lost = True
                self._turn.notify_all()

    def _round(self, heard: bool) -> bool:
        """On rank 0, returns whether some rank has a wish that the next bell should ring for."""
        ring, self._most_collectives = self._bell.broadcast(
            [heard or self._wishing(), self._most_collectives]
        )
        collectives = _count_collectives()  # at once: the ranks must look at the same moment
        if ring:
            self._decide()
        report = self._report()._replace(wishing=self._wishing(), collectives=collectives)
        reports = self._bell.gather(report)
        if self.rank != 0:
            return False
        most = Report(*reports.max(axis=0))
        self._most_collectives = int(most.collectives) if collectives_compare(reports) else 0
        self.summary = self._stragglers.add(reports) or self.summary
        self._count_others(reports[1:])
        return bool(most.wishing)

    def _decide(self) -> None:
        with self._turn:
            # Wake first, then read the step: a step that ends in between still meets the fence.
            self._wake_loop()
            proposal = self._agreement.propose(self._finished_steps(), self._wishes())
        decision = self._bell.maximum(proposal)
        with self._turn:
            self._agreement.decide(decision)
            self._turn.notify_all()

    def _wishing(self) -> bool:
        with self._turn:
            return bool(self._agreement.unheard(self._wishes()))

    def _count_others(self, reports: NDArray[np.float64]) -> None:
        sums = [total(reports[:, column]) for column in _SHARE_COLUMNS]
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

    def _closing_too_long(self) -> str | None:
        since = self._closing_since
        return "no answer" if since and time.monotonic() - since > _CLOSE_SECONDS else None

    def _check_in(self) -> None:
        """Connecting would wait in silence for a rank that never comes."""
        began = time.monotonic()
        advice = (
            f"rank {self.rank} is waiting for all {self.size} ranks to enter the Recorder. To "
            "record one rank alone, pass distributed=False"
        )
        if self._store.add("entered", 1) == self.size:
            self._store.set("everyone", "")
        advised = False
        while not self._store.check(["everyone"]):
            waited = time.monotonic() - began
            if waited > TIMEOUT.total_seconds():
                raise RanksLostError(advice)
            if waited > _CHECK_IN_SECONDS and not advised:
                logger.error(advice)
                advised = True
            time.sleep(min(1.0, 0.01 + waited / 10))

    def _open(self, name: str, give_up: Callable[[], str | None]) -> Channel:
        return Channel(PrefixStore(name, self._store), self.rank, self.size, give_up)

    def _gather_hosts(self) -> list[str]:
        name = socket.gethostname().encode()[:_HOST_BYTES].ljust(_HOST_BYTES)
        rows = self._meeting.gather(list(name)).astype(np.uint8)
        return [row.tobytes().decode(errors="replace").rstrip() for row in rows]


def _count_collectives() -> int:
    """How many this rank has begun on the user's groups that span the whole job."""
    groups: list[Any] = list(dist.distributed_c10d._world.pg_map)
    size = max((group.size() for group in groups), default=0)
    try:
        return sum(g._get_sequence_number_for_group() for g in groups if g.size() == size)
    except RuntimeError:  # a backend that does not count them, or a group being destroyed
        return 0
