"""What can be told about a user's loader, without importing torch or reading from it."""

import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

T = TypeVar("T")

_HOLDERS = "base_dataloader", "batch_sampler", "sampler", "dataset", "transform"


@dataclass(frozen=True)
class Workers:
    count: int
    persist: bool


def workers_of(loader: Any) -> Workers | None:
    """None unless it is a DataLoader, or wraps one. Of Lightning's several, the first counts."""
    if type(loader) in (dict, list, tuple):
        loader = next(iter(loader.values() if type(loader) is dict else loader), None)
    loader = _base(unwrapped(loader))
    count = getattr(loader, "num_workers", None)
    return Workers(count, has_persistent_workers(loader)) if type(count) is int else None


def declared_length(loader: Any) -> int | None:
    try:
        return len(loader)
    except (TypeError, NotImplementedError, OverflowError):  # a DataLoader on an unsized dataset
        return None


def declared_batch_size(loader: object) -> int | None:
    holders = (loader, getattr(loader, "batch_sampler", None))
    sizes = (getattr(holder, "batch_size", None) for holder in holders)
    return next((size for size in sizes if type(size) is int and size > 0), None)


def batch_size(batch: Any) -> int | None:
    """The length of the first tensor or array in it."""
    if isinstance(batch, Mapping | list | tuple):
        parts = batch.values() if isinstance(batch, Mapping) else batch
        return next((size for size in map(batch_size, parts) if size is not None), None)
    return len(batch) if getattr(batch, "ndim", 0) else None


def is_map_style(loader: object) -> bool:
    """Whether it draws by index, rather than from a stream."""
    data = sys.modules.get("torch.utils.data")
    if data and isinstance(loader, data.DataLoader):
        return not isinstance(loader.dataset, data.IterableDataset)
    return isinstance(loader, Sequence)


def may_guess_length(loader: object) -> bool:
    """Whether its `len()` comes from code other than torch's, such as a sampler with buckets."""
    batch_sampler = getattr(loader, "batch_sampler", None)
    sampler = getattr(loader if batch_sampler is None else batch_sampler, "sampler", None)
    return hasattr(loader, "sampler") and not all(
        part is None or type(part).__module__.startswith(("torch.", "torchdata.", "builtins"))
        for part in (loader, batch_sampler, sampler)
    )


def keeps_own_place(loader: object) -> bool:
    # Accelerate's loaders borrow the method from the one they wrap, only if that has a state.
    return hasattr(_base(loader), "load_state_dict")


def is_unrestored(loader: object) -> bool:
    """Whether it is torchdata's StatefulDataLoader, and has neither been loaded nor begun."""
    loader = _base(loader)
    return all(getattr(loader, name, True) is None for name in ("next_iter_state", "_iterator"))


def is_loaded(loader: object) -> bool:
    """Whether it is torchdata's StatefulDataLoader, with a state that it has yet to take up."""
    return _waiting_state(loader) is not None


def is_amid_workers_pass(loader: Any) -> bool:
    """Of one that `is_loaded`."""
    state = _waiting_state(loader)
    return "_snapshot" in state and not state.get("_iterator_finished")


def state_of(loader: Any) -> Any:
    """Asked before its first pass, a StatefulDataLoader would begin one, and draw a seed."""
    if is_loaded(loader) or is_unrestored(loader):
        return _waiting_state(loader)
    return loader.state_dict()


def has_persistent_workers(loader: Any) -> bool:
    return bool(getattr(loader, "persistent_workers", False) and getattr(loader, "num_workers", 0))


def has_warm_workers(loader: object) -> bool:
    """Whether they are left from an earlier pass."""
    iterator = getattr(_base(loader), "_iterator", None)
    return has_persistent_workers(loader) and iterator is not None


def unwrapped(loader: Any) -> Any:
    """Without tqdm's bar around it."""
    is_bar = type(loader).__module__.startswith("tqdm")
    return loader.iterable if is_bar else loader


def parts(loader: object) -> list[Any]:
    """The loader, its samplers and its dataset, and whatever those wrap."""
    found = [] if loader is None else [loader]
    for part in found:
        held = (getattr(part, "__dict__", {}).get(name) for name in _HOLDERS)
        found += [new for new in held if new is not None and not any(new is old for old in found)]
    return found


def has_epochs(loader: object) -> bool:
    return any(hasattr(part, "set_epoch") for part in parts(loader))


def _base(loader: object) -> Any:
    """The one that a loader of Accelerate's wraps."""
    return getattr(loader, "base_dataloader", loader)


def _waiting_state(loader: object) -> Any:
    return getattr(_base(loader), "next_iter_state", None)


def shuffles_afresh(loader: object) -> bool:
    """Whether its order comes from the global random state, as with `shuffle=True`."""
    data, sampler = sys.modules.get("torch.utils.data"), getattr(loader, "sampler", None)
    return data is not None and isinstance(sampler, data.RandomSampler) and not sampler.generator


def set_epoch(loader: object, epoch: int) -> None:
    """Without this, a DistributedSampler deals the same order in every epoch."""
    batch_sampler = getattr(loader, "batch_sampler", None)
    parts = (
        loader,
        getattr(loader, "sampler", None),
        batch_sampler,
        getattr(batch_sampler, "sampler", None),
    )
    for part in {id(part): part for part in parts}.values():
        if part is not None and hasattr(part, "set_epoch"):
            part.set_epoch(epoch)


def once_more_if_empty(loader: Iterable[T]) -> Iterator[T]:
    """A loader saved at the end of a pass may first finish that pass, with nothing."""
    is_empty = True
    for batch in loader:
        is_empty = False
        yield batch
    if is_empty:
        yield from loader
