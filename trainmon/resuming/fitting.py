"""Fits what a checkpoint holds to the live objects, or says which entry does not fit."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from itertools import zip_longest
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from trainmon.core.events import cause_of
from trainmon.core.state import State, read_state
from trainmon.core.status import Checkpoint
from trainmon.resuming import entries, trees
from trainmon.resuming.files import RECORDER, Contents
from trainmon.resuming.optimizers import parameters_of
from trainmon.resuming.trees import Key, Tree
from trainmon.runtime.checkpoints import Entry

if TYPE_CHECKING:
    from trainmon.resuming.shards import Shards


class Found(NamedTuple):
    entry: Entry
    contents: Contents

    def checkpoint(self) -> Checkpoint:
        return Checkpoint(self.entry.step, str(self.entry.path), self.entry.timestamp_seconds)

    def recorder_state(self) -> State:
        return read_state(self.contents.entries[RECORDER].root)


def check(found: Found, state: Mapping[str, Any], ranks: int) -> None:
    """Before anything is loaded. A name that was dropped would be lost with the next pruning."""
    contents, traits = found.contents, entries.describe(state)
    for name in [*state, *(name for name in contents.entries if not name.startswith("."))]:
        with blaming(name, found):
            if name not in contents.entries:
                raise ValueError("the checkpoint has no such entry")
            if name not in state:
                raise ValueError("the checkpoint has this entry, and `state` does not")
            if name in contents.split and ranks != contents.ranks:
                raise ValueError(f"its parts are for {contents.ranks} ranks")
            stored = contents.traits.get(name, traits[name])
            for old, new in zip_longest(stored, traits[name], fillvalue="no more"):
                if old != new:
                    raise ValueError(f"the checkpoint has {old} where `state` has {new}")


@contextmanager
def blaming(name: str, found: Found) -> Iterator[None]:
    try:
        yield
    except (MemoryError, torch.cuda.OutOfMemoryError):
        raise
    except Exception as error:
        cause = str(error) if type(error) in (ValueError, RuntimeError) else cause_of(error)
        raise ValueError(
            f"state[{name!r}] does not fit the checkpoint {found.entry.path}: "
            f"{cause.strip().rstrip('.')}. Nothing was deleted. A new run needs another folder"
        ) from None


class Layout:
    """Shards each stored tensor as the live objects have it, however it was sharded before."""

    def __init__(self, found: Found, things: Mapping[str, Any], state: Mapping[str, Any]) -> None:
        self._found = found
        self._in_shards = {name: found.contents.in_shards.get(name, {}) for name in things}
        self._live = {name: entries.counterparts(thing, name) for name, thing in things.items()}
        parameters = trees.shards(parameters_of(*state.values()))
        self._by_layout = {(trees.layout_of(p), p.shape): p for p in parameters}
        self.was_sharded = any(self._in_shards.values())
        self.is_sharded = bool(trees.shards(self._live))

    def lay_out(self, shards: "Shards | None") -> dict[str, Tree]:
        """Every rank calls it at the same point."""
        wanted = {
            shard.name: partial(self._counterpart, name, key)
            for name, in_shards in self._in_shards.items()
            for key, shard in in_shards.items()
        }
        read = shards.read(self._found.entry.path, wanted) if shards else {}
        laid_out = {}
        for name, in_shards in self._in_shards.items():
            root, notes = self._found.contents.entries[name]
            root = trees.with_values(root, {key: read[s.name] for key, s in in_shards.items()})
            laid_out[name] = Tree(trees.map_leaves(root, partial(self._spread, name)), notes)
        return laid_out

    def _counterpart(self, name: str, key: Key, shape: torch.Size) -> Any:
        """For a tensor that a fresh object has yet to make, any parameter that is sharded alike."""
        live, shard = self._live[name], self._in_shards[name].get(key)
        alike = self._by_layout.get((shard.layout or "", shape)) if shard else None
        return live.get(key, live.get(key[:-1], alike))

    def _spread(self, name: str, key: Key, tensor: Any) -> Any:
        from trainmon.resuming.shards import spread

        if not trees.is_ordinary(tensor):
            return tensor
        like, shard = self._counterpart(name, key, tensor.shape), self._in_shards[name].get(key)
        if was_sharded := bool(shard and shard.layout):
            like = next(iter(self._by_layout.values()), None) if like is None else like
        return spread(tensor, like, was_sharded=was_sharded) if trees.is_sharded(like) else tensor
