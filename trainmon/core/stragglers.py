"""What the ranks' reports say about the job: its totals, and which rank holds it up.

Under DDP a slow rank makes the others wait, so whole steps take equally long everywhere. What
differs is when each rank reaches a collective. At random moments all ranks report how many they
have begun; the share of moments at which a rank is behind is the share of a step by which it lags.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from trainmon.core.status import Ranks, RankStatus

_REMEMBERED_ROUNDS = 120


class Report(NamedTuple):
    """One rank's figures for one round."""

    collectives: int = 0
    training: bool = False
    steps: int = 0
    step_seconds: float | None = None
    data_seconds: float = 0.0  # in all
    samples: int | None = None
    tokens: int | None = None
    samples_per_second: float | None = None
    tokens_per_second: float | None = None


class Stragglers:
    def __init__(self, hosts: Sequence[str], *, per_rank: bool) -> None:
        self._hosts, self._per_rank = hosts, per_rank
        # Sums that fade, so that they follow the last half minute or so.
        self._rounds = 0.0
        self._behind, self._waited, self._steps = np.zeros((3, len(hosts)))
        self._last_waited, self._last_steps = np.zeros((2, len(hosts)))

    def add(self, reports: Sequence[Report]) -> Ranks | None:
        """Takes a report from each rank. Returns None while some rank is not training."""
        column = dict(zip(Report._fields, np.array(reports, float).T, strict=True))  # None is NaN
        step_seconds, collectives = column["step_seconds"], column["collectives"]
        waited, steps = column["data_seconds"], column["steps"]
        new_waits, new_steps = waited - self._last_waited, steps - self._last_steps
        self._last_waited, self._last_steps = waited, steps
        if not column["training"].all() or np.isnan(step_seconds).any():
            return None

        is_behind = (collectives < np.median(collectives)) & collectives_compare(reports)
        kept = 1 - 1 / _REMEMBERED_ROUNDS
        self._rounds = kept * self._rounds + 1
        self._behind = kept * self._behind + is_behind
        self._waited = kept * self._waited + new_waits
        self._steps = kept * self._steps + new_steps

        waits = self._waited / np.maximum(self._steps, 1)
        lags = np.maximum.reduce(
            [
                self._behind / self._rounds * step_seconds,
                # These two still tell where the ranks share no collective.
                waits - _median_rank(waits),
                step_seconds - _median_rank(step_seconds),
            ]
        )

        def describe(rank: int) -> RankStatus:
            return RankStatus(rank, self._hosts[rank], float(lags[rank]), float(waits[rank]))

        return Ranks(
            slowest=describe(int(lags.argmax())),
            data_wait_min_seconds=float(waits.min()),
            data_wait_median_seconds=float(np.median(waits)),
            data_wait_max_seconds=float(waits.max()),
            each=tuple(map(describe, range(len(lags)))) if self._per_rank else (),
        )


def collectives_compare(reports: Sequence[Report]) -> bool:
    """Whether the ranks are within a step's worth of collectives of each other.

    gloo counts sends and receives too, so the stages of a pipeline drift apart for good.
    """
    counts, steps = [r.collectives for r in reports], min(r.steps for r in reports)
    return max(counts) - min(counts) <= 1 + min(counts) / max(steps, 3)


def _median_rank(values: NDArray[np.float64]) -> float:
    """The quicker of two middle ranks, so that with two ranks the slow one shows its whole lag."""
    return float(np.quantile(values, 0.5, method="lower"))
