"""Moves the objects in `state` into a checkpoint folder and back, on all ranks together."""

from collections.abc import Callable, Collection, Iterator, Mapping
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import torch

from trainmon.core.events import Damaged, cause_of
from trainmon.loop.run import Run
from trainmon.resuming import entries, files, staging, trees
from trainmon.resuming.dicts import Originals
from trainmon.resuming.files import Contents, DamagedError
from trainmon.resuming.trees import Key, Tree
from trainmon.runtime.checkpoints import Entry, Folder
from trainmon.runtime.distributed.peers import world_size
from trainmon.runtime.futures import in_background

if TYPE_CHECKING:
    from trainmon.resuming.shards import Shards

T = TypeVar("T")

_KEPT = ".kept"


class Found(NamedTuple):
    entry: Entry
    contents: Contents


class Store:
    """Every rank makes the same calls, and an error on one of them is raised on all."""

    def __init__(self, run: Run, folder: Folder) -> None:
        self._run, self.folder = run, folder
        self._stack = ExitStack()
        self._shards: Shards | None = None
        self._kinds: dict[str, str] = {}
        self._originals = Originals({})

    def open(self, state: Mapping[str, Any]) -> None:
        """Finds out now whatever would keep the first save from working."""
        self._together("check the folder", self.folder.check_writable)
        self._together("claim the folder", self._claim)
        self._dump(state)
        self._kinds = {name: entries.kind_of(thing) for name, thing in state.items()}
        self._originals = Originals({n: t for n, t in state.items() if entries.is_dict(t)})

    def close(self) -> None:
        self._originals = Originals({})
        self._stack.close()

    def save(
        self, things: Mapping[str, Any], scalars: Mapping[str, float], *, is_aside: bool = False
    ) -> Path | Future[Path]:
        peers = self._run.peers
        dumped, sharded = self._dump({**things, _KEPT: {"keys": self._originals.kept()}})
        divided = files.divide(dumped, peers.rank, self._same_as_on_rank_0(dumped), sharded)
        self._kinds |= {n: entries.kind_of(t) for n, t in things.items() if not isinstance(t, Tree)}
        kinds = self._kinds.copy()
        shards = self._shards if sharded else None
        try:
            divided, is_copy = staging.copy_to_host(divided, on_every_rank=bool(sharded)), True
        except MemoryError:
            is_copy = False
            self._run.warn("memory has no room for a copy, so training waits for the save", "room")

        def write(folder: Path) -> None:
            try:
                files.write(folder, divided, peers.rank, peers.size, kinds, shards)
            finally:
                divided.clear()

        def write_in_background(folder: Path) -> Future[None]:
            return in_background("save", partial(write, folder))

        writer = write_in_background if is_copy else write
        step, alone = self._run.position.step, peers.size == 1
        return self.folder.save(step, writer, alone=alone, scalars=scalars, is_aside=is_aside)

    def find(self) -> Found | None:
        """The newest checkpoint that every rank can read, or None in a folder without any."""
        peers, damaged = self._run.peers, list[tuple[Entry, str]]()
        listed = {e.path.name: e for e in self._together("list", self.folder.newest_first)}
        for name in peers.share([name for name, entry in listed.items() if not entry.is_aside]):
            try:
                found = self._together("read a checkpoint", partial(self._read, listed, name))
            except DamagedError as error:
                damaged += [(listed[name], str(error))] if name in listed else []
                continue
            for entry, cause in damaged if peers.rank == 0 else ():
                kept = self.folder.mark_damaged(entry)
                self._run.outputs.emit(Damaged(str(entry.path), cause, str(kept)))
            return found
        if damaged:
            causes = "; ".join(f"in {entry.path.name}, {cause}" for entry, cause in damaged[:5])
            raise ValueError(
                f"no checkpoint in {self.folder.path} can be resumed from: {causes}. Nothing was "
                "deleted. To start afresh, give another folder"
            )
        if listed:
            self._run.warn(
                f"starting afresh: {', '.join(listed)} is from the middle of an iteration, and "
                "was kept only for its score"
            )
        return None

    def load(self, found: Found, things: Mapping[str, Any], names: Collection[str]) -> None:
        """Restores those of `things` that `names` has."""
        path, contents = found.entry.path, found.contents
        stored = {name: contents.entries[name] for name in things if name in names}
        kept = set(contents.entries[_KEPT].root["keys"] if _KEPT in contents.entries else ())
        self._fetch_shards(found, things, stored)

        def load_each() -> None:
            # Modules come first, as a lazy one has no shapes for its optimizer to go by.
            for name in sorted(stored, key=lambda name: not entries.is_module(things[name])):
                with _fitting(name, path):
                    entries.load(things[name], name, stored[name], kept)

        self._together("load a checkpoint", load_each)

    def _claim(self) -> None:
        if self._run.peers.rank == 0:
            self._stack.enter_context(self.folder.claimed())

    def _dump(self, things: Mapping[str, Any]) -> tuple[dict[str, Tree], frozenset[str]]:
        """Each one's state, and the names of those that are sharded on any rank."""
        dumped = self._together(
            "gather the state", lambda: {name: entries.dump(t, name) for name, t in things.items()}
        )
        own = {name for name, tree in dumped.items() if _has_shards(trees.tensors(tree.root))}
        if sharded := self._run.peers.union("find what is sharded", own):
            self._connect()
        return dumped, sharded

    def _connect(self) -> "Shards":
        from trainmon.resuming.shards import Shards

        if world_size() > self._run.peers.size:
            raise ValueError("sharded state needs every rank, so it can't have distributed=False")
        if self._shards is None:
            self._shards = Shards()
            self._stack.callback(self._shards.close)
        return self._shards

    def _same_as_on_rank_0(self, dumped: Mapping[str, Tree]) -> dict[str, list[Any] | None]:
        """So that ranks which hold the same model write it once, and yet none loses its own."""
        peers = self._run.peers
        if peers.size == 1:
            return {}
        own = {name: _fingerprint_items(tree.root) for name, tree in dumped.items()}
        first = peers.share({name: list(items.values()) for name, items in own.items()})
        same: dict[str, list[Any] | None] = {}
        for name, items in own.items() if peers.rank else ():
            known = set(theirs := first.get(name, []))
            keys = [key for key, fingerprint in items.items() if fingerprint in known]
            same[name] = None if theirs == list(items.values()) else keys
        return same

    def _read(self, listed: Mapping[str, Entry], name: str) -> Found:
        peers = self._run.peers
        if name not in listed:
            raise FileNotFoundError(
                f"{self.folder.path} is not the folder that rank 0 resumes from"
            )
        return Found(listed[name], files.read(listed[name].path, peers.rank, peers.size))

    def _fetch_shards(
        self, found: Found, things: Mapping[str, Any], stored: dict[str, Tree]
    ) -> None:
        """Fills in what torch.distributed.checkpoint holds, and shards what is now sharded."""
        in_shards = {name: found.contents.in_shards.get(name, {}) for name in stored}
        likes = {name: entries.counterparts(things[name], name) for name in stored}
        needs = [any(in_shards.values()), any(map(_has_shards, likes.values()))]
        was_sharded, is_sharded = self._run.peers.maximum("load shards", needs)
        if not (was_sharded or is_sharded):
            return
        from trainmon.resuming.shards import spread

        def like(name: str, key: Key) -> Any:
            return likes[name].get(key, likes[name].get(key[:-1]))

        def fit(name: str, key: Key, tensor: Any) -> Any:
            if not (trees.is_ordinary(tensor) and trees.is_sharded(like(name, key))):
                return tensor
            return spread(tensor, like(name, key), was_sharded=in_shards[name].get(key, False))

        wanted = {
            files.flat_name(name, key): like(name, key)
            for name in stored
            for key in in_shards[name]
        }
        read = self._connect().read(found.entry.path, wanted) if was_sharded else {}
        for name, (root, notes) in stored.items():
            values = {key: read[files.flat_name(name, key)] for key in in_shards[name]}
            root = trees.map_leaves(trees.with_values(root, values), partial(fit, name))
            stored[name] = Tree(root, notes)

    def _together(self, purpose: str, action: Callable[[], T]) -> T:
        """Any other failure outranks damage, since no rank may fall back alone."""
        peers = self._run.peers
        try:
            result = action()
        except DamagedError as error:
            self._raise_any(peers.union(purpose, {f"damage: {error}"}))
            raise
        except Exception as error:
            peers.union(purpose, {f"rank {peers.rank}: {cause_of(error)}"})
            raise
        self._raise_any(peers.union(purpose, set()))
        return result

    def _raise_any(self, verdicts: frozenset[str]) -> None:
        if failures := [verdict for verdict in verdicts if verdict.startswith("rank")]:
            raise RuntimeError(min(failures))
        if verdicts:
            raise DamagedError(min(verdicts).removeprefix("damage: "))


def check_fit(found: Found, state: Mapping[str, Any]) -> None:
    """Before anything is loaded. A name that was dropped would be lost with the next pruning."""
    stored, kinds = found.contents.entries, found.contents.kinds
    for name in [*state, *(name for name in stored if not name.startswith("."))]:
        with _fitting(name, found.entry.path):
            if name not in stored:
                raise ValueError("the checkpoint has no such entry")
            if name not in state:
                raise ValueError("the checkpoint has this entry, and `state` does not")
            if (kind := entries.kind_of(state[name])) != kinds.get(name, kind):
                raise ValueError(f"the checkpoint has {kinds[name]} there, and `state` has {kind}")


@contextmanager
def _fitting(name: str, path: Path) -> Iterator[None]:
    try:
        yield
    except (MemoryError, torch.cuda.OutOfMemoryError):
        raise
    except Exception as error:
        cause = str(error) if type(error) in (ValueError, RuntimeError) else cause_of(error)
        raise ValueError(
            f"state[{name!r}] does not fit the checkpoint {path}: {cause.strip().rstrip('.')}. "
            "Nothing was deleted. To start afresh, give another folder"
        ) from None


def _has_shards(tensors: Mapping[Key, Any]) -> bool:
    return any(map(trees.is_sharded, tensors.values()))


def _fingerprint_items(root: Any) -> dict[Any, int]:
    if not isinstance(root, dict):
        return {None: trees.fingerprint(root, with_shards=False)}
    return {key: trees.fingerprint((key, root[key]), with_shards=False) for key in root}
