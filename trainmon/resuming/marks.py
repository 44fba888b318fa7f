"""The state at the points of an epoch's body to which a resume may have to come back.

A stop may cut an evaluation before or after the pass. The resume then runs that part of the body
again, so its checkpoint has the state from where the part began.
"""

import copy
import math
from collections.abc import Mapping, Set
from contextlib import suppress
from typing import Any

from torch.optim import Optimizer

from trainmon.resuming import digests, entries, staging
from trainmon.resuming.optimizers import parameters_of
from trainmon.resuming.trees import Key, Tree

_QUICK_EPOCH_SECONDS = 1.0


class Marks:
    def __init__(self, state: Mapping[str, Any]) -> None:
        self._state = state
        self.marked: dict[str, Tree] = {}
        # The dicts that this epoch's head changed, as they were before.
        self.before_head: dict[str, tuple[Any, ...]] = {}
        self._weights: dict[str, int] = {}
        self.are_wanted = True
        self._epoch_began = -math.inf

    def begin_epoch(self, now: float, *, may_be_cut: bool) -> None:
        """A quick epoch is spared their cost, unless the script has shown that it needs them."""
        is_quick = now - self._epoch_began < _QUICK_EPOCH_SECONDS
        self.are_wanted = may_be_cut or bool(self.before_head) or not is_quick
        self._epoch_began = now

    def mark(self, things: Mapping[str, Any]) -> None:
        """Large tensors are not copied, so this can undo only the likes of a scheduler's step."""
        things = {name: thing for name, thing in things.items() if not entries.is_module(thing)}
        self.marked = {
            name: staging.copy_if_small(tree) if entries.is_dict(things[name]) else tree
            for name, tree in dump_what_can_be(things).items()
        }
        self._weights = self._glance_at_weights()

    def forget(self) -> None:
        self.marked = {}

    def begin_evaluation(self) -> None:
        if not self.marked:
            self._weights = self._glance_at_weights()

    def leave_cut_evaluation(self) -> None:
        """If a swap lies around the evaluation, then what the unwinding changes later undoes it."""
        if not (self.marked or self.changed_weights()):
            self._weights = {}

    def changed_weights(self) -> list[str]:
        """The models and optimizers whose parameters have changed since then."""
        now = self._glance_at_weights()
        return [name for name in now if now[name] != self._weights.get(name, now[name])]

    def are_trained_weights_changed(self) -> bool:
        return any(isinstance(self._state[name], Optimizer) for name in self.changed_weights())

    def note_head(self) -> None:
        dicts = {n: t for n, t in self._state.items() if entries.is_dict(t) and n in self.marked}
        self.before_head.clear()
        for name, now in dump_what_can_be(dicts).items():
            if digests.fingerprint(now.root) != digests.fingerprint(self.marked[name].root):
                self.before_head[name] = tuple(self.marked[name])

    def undo_head(self, kept: Set[Key]) -> None:
        """So that the head of a resumed epoch builds its data from the same values."""
        for name, tree in copy.deepcopy(self.before_head).items():
            entries.load(self._state[name], name, Tree(*tree), kept)

    def _glance_at_weights(self) -> dict[str, int]:
        """What swaps or averages weights changes them all, so the first and the last will do."""
        every = {name: parameters_of(thing) for name, thing in self._state.items()}
        learning = {name: [p for p in ps if p.requires_grad] or ps for name, ps in every.items()}
        ends = dump_what_can_be({n: {0: ps[0], 1: ps[-1]} for n, ps in learning.items() if ps})
        return {name: digests.fingerprint(tree.root) for name, tree in ends.items()}


def dump_what_can_be(things: Mapping[str, Any]) -> dict[str, Tree]:
    """An entry that can't be dumped is the next save's to report, and must not end the run."""
    dumped = {}
    for name, thing in things.items():
        with suppress(Exception):
            dumped[name] = entries.dump(thing, name)
    return dumped
