"""The part of `state` that has learned: whether it is finite, and how a rollback restores it."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import torch

from trainmon.core.state import State, read_state
from trainmon.core.status import Checkpoint
from trainmon.resuming import entries
from trainmon.resuming.files import RECORDER
from trainmon.resuming.fitting import Found
from trainmon.resuming.marks import Marks
from trainmon.resuming.optimizers import all_parameters
from trainmon.resuming.store import Store
from trainmon.runtime import randomness
from trainmon.runtime.checkpoints import Folder

NOT_FINITE = "the weights are not finite"


class Weights:
    def __init__(
        self, state: Mapping[str, Any], store: Store, folder: Folder, marks: Marks
    ) -> None:
        self._state, self._store, self._marks, self.folder = state, store, marks, folder.path
        # One that is not finite from the start, such as a mask, is so by design.
        self._exempt = set(map(id, _not_finite(all_parameters(state))))

    def are_finite(self) -> bool:
        return not _not_finite(
            [p for p in all_parameters(self._state) if id(p) not in self._exempt]
        )

    def restore(self, before_step: int) -> tuple[Checkpoint, State] | None:
        """From the newest checkpoint before that step. What leads through the data goes on."""
        found = self._store.find(before_step=before_step, take=self._load)
        if found is None:
            return None
        self._marks.forget()
        for parameter in all_parameters(self._state):
            if parameter.grad is not None:
                parameter.grad.detach().zero_()
        entry, state = found.entry, read_state(found.contents.entries[RECORDER].root)
        return Checkpoint(entry.step, str(entry.path), entry.timestamp_seconds), state

    def _load(self, found: Found) -> None:
        learned = {name for name, thing in self._state.items() if not _leads_through_data(thing)}
        self._store.load(found, self._state, learned & found.contents.entries.keys())
        self._store.require(self.are_finite(), NOT_FINITE)


def _leads_through_data(thing: object) -> bool:
    is_part = isinstance(thing, torch.utils.data.Dataset | torch.utils.data.Sampler)
    return is_part or entries.is_loader(thing) or randomness.is_generator(thing)


@torch.no_grad()
def _not_finite(parameters: list[Any]) -> list[Any]:
    """A sum is quick and takes no memory, but may overflow, so it can only clear a parameter."""
    sums, found = [], []
    for parameter in parameters:
        with suppress(Exception):  # lazy and quantized ones have no numbers to add
            local = parameter.to_local() if hasattr(parameter, "to_local") else parameter
            sums.append((parameter, local, local.sum()))
    for parameter, local, total in sums:  # only now, so that a GPU is waited for once
        with suppress(Exception):
            if not (total.isfinite() or local.isfinite().all()):
                found.append(parameter)
    return found
