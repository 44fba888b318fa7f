"""What the ranks' reports say about the job: its totals, and which rank holds it up.

Under DDP a slow rank makes the others wait, so whole steps take equally long everywhere. What
differs is when each rank reaches a collective. At random moments all ranks report how many they
have begun; the share of moments at which a rank is behind is the share of a step by which it lags.

A host runs ahead of its GPU, so that count shows neither a slow GPU nor whether a wait for data
cost anything. For those, the ranks report what their GPUs say.
"""

import math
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
    timed_steps: int = 0  # on the GPU, as are all that follow
    starved_seconds: float | None = None  # in those steps
    optimizer_seconds: float | None = None  # of one step
    optimizer_parameters: int | None = None
    utilization_ratio: float | None = None
    clock_ratio: float | None = None
    throttle_reasons: Sequence[str] = ()  # last, as the only one that is no number


_Column = NDArray[np.float64]  # a figure of each rank, with NaN for None
_SUMS = ("data_seconds", "steps", "starved_seconds", "timed_steps")


class Stragglers:
    def __init__(self, hosts: Sequence[str], *, per_rank: bool) -> None:
        self._hosts, self._per_rank = hosts, per_rank
        # Sums that fade, so that they follow the last half minute or so.
        self._rounds = 0.0
        self._behind, self._slowness = np.zeros((2, len(hosts)))
        self._sums, self._last_sums = np.zeros((2, len(_SUMS), len(hosts)))

    def add(self, reports: Sequence[Report]) -> Ranks | None:
        """Takes a report from each rank. Returns None while some rank is not training."""
        numbers = np.array([report[:-1] for report in reports], float)
        column = dict(zip(Report._fields[:-1], numbers.T, strict=True))
        step_seconds, collectives = column["step_seconds"], column["collectives"]
        sums = np.nan_to_num([column[name] for name in _SUMS])
        growth, self._last_sums = sums - self._last_sums, sums
        if not column["training"].all() or np.isnan(step_seconds).any():
            return None

        is_behind = (collectives < np.median(collectives)) & collectives_compare(reports)
        kept = 1 - 1 / _REMEMBERED_ROUNDS
        self._rounds = kept * self._rounds + 1
        self._behind = kept * self._behind + is_behind
        self._sums = kept * self._sums + growth
        slowness = _slowness(column, np.array([bool(r.throttle_reasons) for r in reports]))
        self._slowness = kept * self._slowness + np.nan_to_num(slowness)

        waited, steps, starved, timed_steps = self._sums
        waits = waited / np.maximum(steps, 1)
        is_timed = ~np.isnan(column["starved_seconds"])
        starved = np.where(is_timed, starved / np.maximum(timed_steps, 1), np.nan)
        costly = np.where(is_timed, starved, waits)
        hidden = np.maximum(waits - costly, 0)  # behind the GPU's work
        busy = np.fmin(step_seconds - costly, step_seconds * column["utilization_ratio"])
        device_lags = self._slowness / self._rounds * np.maximum(busy, 0)
        device_lags[np.isnan(slowness)] = np.nan
        excused = np.maximum(hidden - _median_rank(hidden), 0)
        lags = np.fmax.reduce(
            [
                self._behind / self._rounds * step_seconds - excused,
                device_lags,
                np.zeros(len(reports)),
                # These two still tell where the ranks share no collective.
                costly - _median_rank(costly),
                step_seconds - _median_rank(step_seconds),
            ]
        )

        def describe(rank: int) -> RankStatus:
            return RankStatus(
                rank,
                self._hosts[rank],
                float(lags[rank]),
                float(waits[rank]),
                _if_known(starved[rank]),
                _if_known(device_lags[rank]),
                tuple(reports[rank].throttle_reasons),
            )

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


def _slowness(column: dict[str, _Column], is_throttled: NDArray[np.bool_]) -> _Column:
    """The share of its time that each GPU would save, were it as quick as the median one.

    The optimizer is bound by memory and feels a lower clock only in part, so both are compared.
    """
    optimizer, sizes = column["optimizer_seconds"], column["optimizer_parameters"]
    is_same_work = len(set(sizes[~np.isnan(optimizer)])) == 1
    by_optimizer = _share_above_median(optimizer) if is_same_work else np.nan
    clock = column["clock_ratio"]
    cycle = 1 / np.where(clock > 0, clock, np.nan)
    # A GPU with little to do lowers its clock too, and loses nothing by that.
    return np.fmax(by_optimizer, _share_above_median(cycle) * is_throttled)


def _share_above_median(times: _Column) -> _Column:
    known = times[~np.isnan(times)]
    return np.maximum(1 - (_median_rank(known) if len(known) > 1 else np.nan) / times, 0)


def _if_known(value: float) -> float | None:
    return None if math.isnan(value) else float(value)


def _median_rank(values: _Column) -> float:
    """The quicker of two middle ranks, so that with two ranks the slow one shows its whole lag."""
    return float(np.quantile(values, 0.5, method="lower"))
