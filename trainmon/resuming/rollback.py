"""Takes what `state` has learned back to an earlier checkpoint, while the data goes on."""

from collections.abc import Mapping
from typing import Any

from torch.utils.data import Dataset, Sampler

from trainmon.core.state import State
from trainmon.core.status import Checkpoint
from trainmon.resuming import entries
from trainmon.resuming.fitting import Found
from trainmon.resuming.optimizers import all_parameters
from trainmon.resuming.store import Store
from trainmon.runtime import randomness


def restore(
    state: Mapping[str, Any], store: Store, before_step: int
) -> tuple[Checkpoint, State] | None:
    """From the newest sound checkpoint before that step, if there is one."""
    learned = {name for name, thing in state.items() if not _leads_through_data(thing)}

    def load(found: Found) -> None:
        store.load(found, state, learned & found.contents.entries.keys())

    if (found := store.find(before_step=before_step, load=load)) is None:
        return None
    for parameter in all_parameters(state):
        if parameter.grad is not None:
            parameter.grad.detach().zero_()
    return found.checkpoint(), found.recorder_state()


def _leads_through_data(thing: object) -> bool:
    is_part = isinstance(thing, Dataset | Sampler)
    return is_part or entries.is_loader(thing) or randomness.is_generator(thing)
