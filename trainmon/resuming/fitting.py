"""Fits what a checkpoint holds to the live objects, or says which entry does not fit."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from trainmon.core.events import cause_of
from trainmon.resuming import entries, trees
from trainmon.resuming.files import Contents, flat_name
from trainmon.resuming.trees import Key, Tree
from trainmon.runtime.checkpoints import Entry

if TYPE_CHECKING:
    from trainmon.resuming.shards import Shards


class Found(NamedTuple):
    entry: Entry
    contents: Contents


def check_names(found: Found, state: Mapping[str, Any]) -> None:
    """Before anything is loaded. A name that was dropped would be lost with the next pruning."""
    stored, kinds = found.contents.entries, found.contents.kinds
    for name in [*state, *(name for name in stored if not name.startswith("."))]:
        with blaming(name, found):
            if name not in stored:
                raise ValueError("the checkpoint has no such entry")
            if name not in state:
                raise ValueError("the checkpoint has this entry, and `state` does not")
            if (kind := entries.kind_of(state[name])) != kinds.get(name, kind):
                raise ValueError(f"the checkpoint has {kinds[name]} there, and `state` has {kind}")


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
            f"{cause.strip().rstrip('.')}. Nothing was deleted. To start afresh, give another folder"
        ) from None


class Layout:
    """Shards each stored tensor as the live objects have it, however it was sharded before."""

    def __init__(self, found: Found, things: Mapping[str, Any]) -> None:
        self._found = found
        self._in_shards = {name: found.contents.in_shards.get(name, {}) for name in things}
        self._live = {name: entries.counterparts(thing, name) for name, thing in things.items()}
        self.was_sharded = any(self._in_shards.values())
        self.is_sharded = trees.has_shards(self._live)

    def lay_out(self, shards: "Shards | None") -> dict[str, Tree]:
        """Every rank calls it at the same point."""
        wanted = {
            flat_name(name, key): self._counterpart(name, key)
            for name, keys in self._in_shards.items()
            for key in keys
        }
        read = shards.read(self._found.entry.path, wanted) if shards else {}
        laid_out = {}
        for name, keys in self._in_shards.items():
            root, notes = self._found.contents.entries[name]
            root = trees.with_values(root, {key: read[flat_name(name, key)] for key in keys})
            laid_out[name] = Tree(trees.map_leaves(root, partial(self._spread, name)), notes)
        return laid_out

    def _counterpart(self, name: str, key: Key) -> Any:
        return self._live[name].get(key, self._live[name].get(key[:-1]))

    def _spread(self, name: str, key: Key, tensor: Any) -> Any:
        from trainmon.resuming.shards import spread

        like = self._counterpart(name, key)
        if not (trees.is_ordinary(tensor) and trees.is_sharded(like)):
            return tensor
        return spread(tensor, like, was_sharded=self._in_shards[name].get(key, False))
