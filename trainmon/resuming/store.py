"""Moves the objects in `state` into a checkpoint folder and back, on all ranks together."""

import math
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import Future
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from trainmon.core.events import Damaged, cause_of
from trainmon.loop.run import Run
from trainmon.resuming import entries, files, fitting, sharing
from trainmon.resuming.dicts import Originals
from trainmon.resuming.files import DamagedError, Parcel
from trainmon.resuming.fitting import Found, Layout, blaming
from trainmon.resuming.trees import Key, Tree
from trainmon.resuming.writing import Writing
from trainmon.runtime.checkpoints import Entry, Folder
from trainmon.runtime.distributed.peers import world_size

if TYPE_CHECKING:
    from trainmon.resuming.shards import Shards

T = TypeVar("T")

_KEPT = ".kept"


class Store:
    """Every rank makes the same calls, and an error on one of them is raised on all."""

    def __init__(self, run: Run, folder: Folder, state: Mapping[str, Any]) -> None:
        self._run, self._folder, self._state = run, folder, state
        self._stack = ExitStack()
        self._shards: Shards | None = None
        self._writing = Writing(run.warn)
        self._claim_name = ""
        self._originals = Originals({})
        self.are_weights_finite: Callable[[], bool] | None = None

    def open(self) -> None:
        """Finds out now whatever would keep the first save from working."""
        self._together("check the folder", self._folder.check_writable)
        self._together("claim the folder", self._claim)
        if self._run.peers.size > 1:
            name = self._run.peers.share(self._claim_name)
            self._together("find the claim", partial(self._folder.check_shared, name))
        self._pack(self._state)
        self._originals = Originals({n: t for n, t in self._state.items() if entries.is_dict(t)})

    def close(self) -> None:
        self._writing.close()
        self._state, self._originals, self.are_weights_finite = {}, Originals({}), None
        self._stack.close()

    def prepare(self) -> None:
        self._writing.prepare(self._state, self._run.peers.rank)

    def kept(self) -> set[Key]:
        return set(self._originals.kept())

    def save(
        self, things: Mapping[str, Any], scalars: Mapping[str, float], *, is_aside: bool = False
    ) -> Path | Future[Path]:
        peers = self._run.peers
        parcel, shards = self._pack({**things, _KEPT: {"keys": list(self.kept())}})
        with self._writing.writer(parcel, peers.rank, shards) as writer:
            return self._folder.save(
                self._run.position.step,
                writer,
                alone=peers.size == 1,
                scalars=scalars,
                is_aside=is_aside,
                has_lost_ranks=peers.are_lost,
            )

    def find(
        self,
        only: Collection[str] | None = None,
        *,
        before_step: float = math.inf,
        load: Callable[[Found], None] | None = None,
    ) -> Found | None:
        """The newest checkpoint that every rank can read, or None in a folder without any.

        With `only`, it is read for those entries alone. With `load`, it is loaded too, and
        counts as damaged if that leaves weights which are not finite.
        """
        peers, damaged = self._run.peers, list[tuple[Entry, str]]()
        listed = {e.path.name: e for e in self._together("list", self._folder.newest_first)}
        unmarked = [(path, "the marker is missing or damaged") for path in self._folder.unmarked()]
        fit = [name for name, e in listed.items() if not e.is_aside and e.step < before_step]
        for name in peers.share(fit):
            try:
                found = self._together("read a checkpoint", partial(self._read, listed, name, only))
                if load:
                    load(found)
                    self._together("vet the weights", self._vet)
            except DamagedError as error:
                damaged += [(listed[name], str(error))] if name in listed else []
                continue
            for entry, cause in damaged if peers.rank == 0 else ():
                kept = self._folder.mark_damaged(entry)
                self._run.outputs.emit(Damaged(str(entry.path), cause, str(kept)))
            for path, cause in unmarked if only is None else ():
                if path.name > found.entry.path.name:
                    self._run.warn(f"passing over {path}: {cause}")
            return found
        faults = [(entry.path, cause) for entry, cause in damaged] + unmarked
        if faults:
            causes = "; ".join(f"in {path.name}, {cause}" for path, cause in faults[:5])
            raise ValueError(
                f"no checkpoint in {self._folder.path} can be resumed from: {causes}. Nothing was "
                "deleted. A new run needs another folder"
            )
        if listed and before_step == math.inf:
            self._run.warn(
                f"starting afresh: {', '.join(listed)} is from the middle of an iteration, and "
                "was kept only for its score, or is from a divergence"
            )
        return None

    def check(self, found: Found) -> None:
        self._together(
            "check the fit", partial(fitting.check, found, self._state, self._run.peers.size)
        )

    def load(self, found: Found, things: Mapping[str, Any], names: Collection[str]) -> None:
        """Restores those of `things` that `names` has."""
        contents = found.contents
        things = {name: thing for name, thing in things.items() if name in names}
        kept = set(contents.entries[_KEPT].root["keys"] if _KEPT in contents.entries else ())
        layout = Layout(found, things, self._state)
        was_sharded, is_sharded = self._run.peers.maximum(
            "load", [layout.was_sharded, layout.is_sharded]
        )
        stored = {name: contents.entries[name] for name in things}
        if was_sharded or is_sharded:
            stored = layout.lay_out(self._connect() if was_sharded else None)

        def load_each() -> None:
            # Modules come first, as a lazy one has no shapes for its optimizer to go by.
            for name in sorted(stored, key=lambda name: not entries.is_module(things[name])):
                with blaming(name, found):
                    entries.load(things[name], name, stored[name], kept)

        self._together("load a checkpoint", load_each)

    def _vet(self) -> None:
        if self.are_weights_finite and not self.are_weights_finite():
            raise DamagedError("the weights are not finite")

    def _claim(self) -> None:
        if self._run.peers.rank == 0:
            self._claim_name = self._stack.enter_context(self._folder.claimed())

    def _pack(self, things: Mapping[str, Any]) -> tuple[Parcel, "Shards | None"]:
        def dump() -> dict[str, Tree]:
            entries.check(self._state)
            return {name: entries.dump(thing, name) for name, thing in things.items()}

        dumped = self._together("gather the state", dump)
        shared = sharing.compare(dumped, self._run.peers)
        parcel = files.pack(dumped, entries.describe(self._state), shared, self._run.peers)
        return parcel, self._connect() if shared.sharded else None

    def _connect(self) -> "Shards":
        from trainmon.resuming.shards import Shards

        if world_size() > self._run.peers.size:
            raise ValueError("sharded state needs every rank, so it can't have distributed=False")
        if self._shards is None:
            self._shards = Shards()
            self._stack.callback(self._shards.close)
        return self._shards

    def _read(self, listed: Mapping[str, Entry], name: str, only: Collection[str] | None) -> Found:
        peers = self._run.peers
        if name not in listed:
            raise FileNotFoundError(
                f"{self._folder.path} is not the folder that rank 0 resumes from"
            )
        return Found(listed[name], files.read(listed[name].path, peers.rank, peers.size, only))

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
