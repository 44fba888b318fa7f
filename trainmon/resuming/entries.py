"""What may have a name in `state`, and how each kind of thing is read and restored."""

from collections.abc import Iterable, Mapping, MutableMapping, Set
from typing import Any

import torch
from torch.nn import Module
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from trainmon.resuming import dicts, modules, optimizers, trees
from trainmon.resuming.trees import Key, Tree
from trainmon.runtime import loaders, randomness

_MAX_NAME_BYTES = 200


def check(state: object) -> None:
    if not isinstance(state, Mapping) or not state:
        raise TypeError(
            "state must give names to what is saved, like {'model': model, 'optimizer': optimizer}"
        )
    files: set[str] = set()
    for name, thing in state.items():
        if not _is_file_name(name) or name.casefold() in files:
            raise ValueError(
                f"state: {name!r:.80} can't be the name of a file. Use distinct text of up to "
                f"{_MAX_NAME_BYTES} bytes, with no slash and no dot at its start"
            )
        files.add(name.casefold())
        if problem := _objection(thing):
            raise TypeError(f"state[{name!r}] {problem}")


def dump(thing: Any, name: str) -> Tree:
    if isinstance(thing, Tree):
        return thing
    if isinstance(thing, Optimizer):
        return optimizers.dump(thing, name)
    if isinstance(thing, Module):
        value = modules.dump(thing)
    elif randomness.is_generator(thing):
        value = randomness.get_state(thing)
    elif is_loader(thing):
        value = loaders.state_of(thing)
    else:
        value = thing.state_dict() if is_stateful(thing) else dict(thing)
    return trees.plant(value, name)


def load(thing: Any, name: str, tree: Tree, kept: Set[Key]) -> None:
    """`kept` comes from `dicts.Originals`."""
    if isinstance(thing, Optimizer):
        optimizers.load(thing, tree)
    elif isinstance(thing, Module):
        modules.load(thing, trees.revive(tree, on_devices=False))
    elif randomness.is_generator(thing):
        randomness.set_state(thing, trees.revive(tree))
    elif not is_stateful(thing):
        dicts.refill(thing, trees.revive(tree), (name,), kept)
    elif tree.root is not None or not is_loader(thing):  # a loader may not have been used yet
        thing.load_state_dict(trees.revive(tree))


def describe(state: Mapping[str, Any]) -> dict[str, list[str]]:
    """What must stay the same, since another would take each entry's state and misread it."""

    def traits(thing: object) -> list[str]:
        if isinstance(thing, Optimizer):
            return [type(thing).__name__, *optimizers.describe_parameters(thing, state)]
        if isinstance(thing, LRScheduler) or randomness.is_generator(thing):
            return [type(thing).__name__]
        return ["a module" if is_module(thing) else "a dict" if is_dict(thing) else "an object"]

    return {name: traits(thing) for name, thing in state.items()}


def is_module(thing: object) -> bool:
    return isinstance(thing, Module)


def is_dict(thing: object) -> bool:
    return isinstance(thing, MutableMapping) and not is_stateful(thing)


def is_loader(thing: object) -> bool:
    data = torch.utils.data
    is_part = isinstance(thing, Module | Mapping | data.Dataset | data.Sampler)
    return isinstance(thing, Iterable) and loaders.keeps_own_place(thing) and not is_part


def counterparts(thing: Any, name: str) -> dict[Key, Any]:
    """A stored tensor is sharded like the live one at its key, or at its parent's."""
    if isinstance(thing, Optimizer):
        return {
            ("state", index): p for index, p in enumerate(optimizers.numbered_parameters(thing))
        }
    if isinstance(thing, optimizers.Gradients):
        return {(index,): parameter for index, parameter in enumerate(thing.parameters)}
    return {} if is_loader(thing) else trees.tensors(dump(thing, name).root)


def _objection(thing: Any) -> str | None:
    if isinstance(thing, type):
        return "is a class: pass the object"
    if isinstance(thing, Module):
        return modules.objection(thing)
    if is_stateful(thing) or randomness.is_generator(thing):
        return None
    if isinstance(thing, MutableMapping):
        is_snapshot = thing.keys() == {"state", "param_groups"} or hasattr(thing, "_metadata")
        return "is the result of state_dict(): pass the object itself" if is_snapshot else None
    if isinstance(thing, torch.utils.data.DataLoader):
        return "is a DataLoader, which needs no name here: draw from it with rec.batches(loader)"
    return (
        f"is of the type {type(thing).__name__}, which can't be restored in place. Put it into a "
        "dict, or pass a random generator or an object with state_dict() and load_state_dict()"
    )


def _is_file_name(name: object) -> bool:
    if not (isinstance(name, str) and name.isprintable()) or set(name) & set("/\\"):
        return False
    return 0 < len(name.encode()) <= _MAX_NAME_BYTES and not name.startswith(".")


def is_stateful(thing: object) -> bool:
    return all(callable(getattr(thing, name, None)) for name in ("state_dict", "load_state_dict"))
