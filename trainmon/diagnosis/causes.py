"""Why steps are slow, in words: the evidence, and the next thing to try."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise

from trainmon.core.device import DeviceHealth
from trainmon.core.intervals import format_duration, plural, roughly
from trainmon.core.status import RankStatus
from trainmon.diagnosis.stretch import Stretch
from trainmon.runtime.loaders import Workers

EXPLAINED_SHARE = 0.4  # of the time that steps have gained, for which a cause has to account
LEAST_MEMORY_LOSS_BYTES = 64 * 2**20
MEMORY_HORIZON_SECONDS = 24 * 3600.0


@dataclass(frozen=True)
class Case:
    """`usual` and `now` are the figures of one step."""

    usual: Stretch
    now: Stretch
    parts: list[Stretch]  # the latest, oldest first
    seconds_left: float | None
    workers: Workers | None  # None for a loader that is not torch's
    cores: int
    slowest: RankStatus | None
    gpu: DeviceHealth
    restarted_on: str | None  # the host, where the onset was a restart

    @property
    def added_seconds(self) -> float:
        return self.now.seconds - self.usual.seconds

    @property
    def is_in_data(self) -> bool:
        return self.now.waited_seconds - self.usual.waited_seconds > self.added_seconds / 2

    def is_explained_by(self, usual_seconds: float, seconds: float) -> bool:
        return seconds - usual_seconds >= EXPLAINED_SHARE * self.added_seconds


def recompiles(case: Case) -> str | None:
    advice = "find what changes with TORCH_LOGS=recompiles, and pad it or mark it as dynamic"
    if case.is_explained_by(0.0, case.now.compile_seconds):
        count = round(sum(part.compiles for part in case.parts))
        took = format_duration(sum(part.compile_seconds for part in case.parts))
        return f"torch.compile has lately recompiled {plural(count, 'time')} in {took}, so {advice}"
    if case.now.uncompiled_steps and not (case.usual.uncompiled_steps or case.is_in_data):
        return f"torch.compile has recompiled too often and given up on a function, so {advice}"
    return None


def garbage_collection(case: Case) -> str | None:
    if not case.is_explained_by(case.usual.gc_seconds, case.now.gc_seconds):
        return None
    return (
        f"garbage collection takes {format_duration(case.now.gc_seconds)} a step, so call "
        "gc.freeze() after the set-up, or keep fewer Python objects"
    )


def busy_cores(case: Case) -> str | None:
    if not case.is_explained_by(case.usual.queued_seconds, case.now.queued_seconds):
        return None
    return (
        f"the loop waits {format_duration(case.now.queued_seconds)} a step for a free core, so "
        "look at what else runs on this host, or ask for more cores"
    )


def throttling(case: Case) -> str | None:
    if case.is_in_data or case.now.throttled_steps - case.usual.throttled_steps < 0.5:
        return None
    facts = list(case.gpu.throttle_reasons or ())
    if case.gpu.temperature_celsius is not None:
        facts.append(f"{case.gpu.temperature_celsius:.0f} °C")
    if case.gpu.clock_ratio is not None:
        facts.append(f"{case.gpu.clock_ratio:.0%} of its top clock rate")
    details = f" ({', '.join(facts)})" if facts else ""
    return f"the GPU is throttled{details}, so check its cooling and power, or try another one"


def allocator_retries(case: Case) -> str | None:
    is_steady = all(part.allocator_retries for part in case.parts[1:])
    is_new = case.now.allocator_retries > 2 * case.usual.allocator_retries
    if case.is_in_data or not (is_steady and is_new):
        return None
    count = round(sum(part.allocator_retries for part in case.parts))
    return (
        f"the GPU's memory is so full that the allocator has lately retried {count} times, so set "
        "PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True, or use smaller batches"
    )


def slow_rank(case: Case) -> str | None:
    rank = case.slowest
    if rank is None or case.is_in_data:
        return None
    if not case.is_explained_by(case.usual.lag_seconds, case.parts[-1].per_step().lag_seconds):
        return None
    waited = rank.device_starved_seconds
    waited = rank.data_wait_seconds if waited is None else waited
    is_starved = case.is_explained_by(case.now.waited_seconds, waited)
    culprit = "its loader and its disk" if is_starved else "that host and its GPU"
    return (
        f"rank {rank.rank} on {rank.host} is {format_duration(rank.lag_seconds)} behind in each "
        f"step, so look at {culprit}"
    )


def host_memory(case: Case) -> str | None:
    """It can't be timed, so it counts where the run keeps taking more than will last.

    Free memory alone would not tell that, as it moves with every other program on the host.
    """
    held = [part.held_bytes / part.steps for part in case.parts]
    lost, left = held[-1] - held[0], case.parts[-1].per_step().spare_bytes
    is_growing = all(0 < a < b for a, b in pairwise(held)) and lost > LEAST_MEMORY_LOSS_BYTES
    advice = "so look for a leak, such as tensors that are kept in a list"
    if is_growing:
        lasts = left / lost * sum(part.seconds for part in case.parts[1:])
        if lasts < min(case.seconds_left or math.inf, MEMORY_HORIZON_SECONDS):
            when = roughly(lasts)
            return f"free host memory is down to {_size(left)} and runs out in {when}, {advice}"
    if 0 < left < case.usual.spare_bytes / 10:
        before = _size(case.usual.spare_bytes)
        return f"free host memory is down from {before} to {_size(left)}, {advice}"
    return None


def slow_loader(case: Case) -> str | None:
    return loader(case) if case.is_in_data else None


def background_save(case: Case) -> str | None:
    return _saving(case.now) if case.now.saving_steps - case.usual.saving_steps >= 0.5 else None


def long_steps(case: Case) -> str | None:
    if not case.is_explained_by(case.usual.stalled_seconds, case.now.stalled_seconds):
        return None
    return (
        "a few very long steps hold that time, so put any evaluation or save of the loop's own "
        "inside rec.evaluating() or rec.saving(), or run `trainmon stacks` during one"
    )


def restart(case: Case) -> str | None:
    if case.restarted_on is None:
        return None
    return (
        f"that began with the restart on {case.restarted_on}, so try another machine, or see "
        "where the time goes with `trainmon profile`"
    )


# Causes that are timed come first. A compilation also collects garbage, so it comes before that.
CAUSES: tuple[Callable[[Case], str | None], ...] = (
    recompiles,
    garbage_collection,
    busy_cores,
    slow_rank,
    throttling,
    allocator_retries,
    background_save,
    host_memory,
    slow_loader,
    long_steps,
    restart,
)


def slowdown(case: Case) -> str:
    unknown = "nothing that trainmon measures explains it, so run `trainmon profile`"
    return next(filter(None, (cause(case) for cause in CAUSES)), unknown)


def loader(case: Case) -> str:
    """Why the loop waits for data."""
    workers, now = case.workers, case.now
    if workers is None:
        return (
            "its batches come from no DataLoader that trainmon can see, so give rec.batches() the "
            "loader itself, or have more processes make them ahead"
        )
    if workers.count and now.opening_seconds > now.waited_seconds / 2:
        remedy = "make epochs longer" if workers.persist else "set persistent_workers=True"
        return f"most of the wait is for the first batch of each epoch, so {remedy}"
    # One worker makes a batch in about the present wait, or else all do in the present step.
    making = workers.count * now.seconds if workers.count else now.waited_seconds
    needed = math.ceil(1.25 * making / max(now.seconds - now.waited_seconds, now.seconds / 32))
    if not workers.count:
        return f"the loader has no workers, so try num_workers={min(needed, case.cores)}"
    whose = f"the loader's {plural(workers.count, 'worker')}"
    verb = "is" if workers.count == 1 else "are"
    if now.busy_worker_looks < now.worker_looks / 2:
        if now.saving_steps >= 0.5:  # it competes for the disk, and for the GIL
            return _saving(now)
        return (
            f"{whose} {verb} mostly idle, as when waiting for storage or a network, so copy the "
            f"data to a local disk, or try num_workers={min(needed, 4 * workers.count)}"
        )
    state = f"{verb} busy" if now.worker_looks else "can't keep up"
    if workers.count < case.cores:
        return f"{whose} {state}, so try num_workers={min(needed, case.cores)}"
    return (
        f"{whose} {state} on {plural(case.cores, 'core')}, so ask for more cores, or decode and "
        "tokenise the data beforehand"
    )


def _saving(step: Stretch) -> str:
    return (
        f"a save was being written during {step.saving_steps:.0%} of these steps, so save less "
        "often, or to a quicker disk"
    )


def _size(size_bytes: float) -> str:
    return f"{size_bytes / 1e9:.1f} GB" if size_bytes >= 1e9 else f"{size_bytes / 1e6:.0f} MB"
