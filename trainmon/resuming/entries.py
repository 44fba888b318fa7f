"""What may have a name in `state`, and how each kind of thing is read and restored."""

from collections.abc import Iterable, Mapping, MutableMapping, Set
from typing import Any

import torch
from torch.nn import DataParallel, Module
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from trainmon.resuming import dicts, trees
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
    value: Any
    if isinstance(thing, Tree):
        return thing
    if isinstance(thing, Module):
        module = _unwrapped(thing)
        is_composed = _is_composed(module)
        value = _helpers().get_model_state_dict(module) if is_composed else module.state_dict()
    elif randomness.is_generator(thing):
        value = randomness.get_state(thing)
    elif is_loader(thing):
        value = loaders.state_of(thing)
    elif hasattr(thing, "consolidate_state_dict"):  # ZeroRedundancyOptimizer: this rank's part
        groups = [{k: v for k, v in g.items() if k != "params"} for g in thing.param_groups]
        value = {"ranks": thing.world_size, "groups": groups, "local": thing.optim.state_dict()}
    else:
        value = thing.state_dict() if is_stateful(thing) else dict(thing)
    return trees.plant(value, name)


def load(thing: Any, name: str, tree: Tree, kept: Set[Key]) -> None:
    """`kept` comes from `dicts.Originals`."""
    # These two put each tensor where it belongs by themselves.
    value = trees.revive(tree, on_devices=not isinstance(thing, Module | Optimizer))
    if isinstance(thing, Module):
        module = _unwrapped(thing)
        if _is_composed(module):
            _helpers().set_model_state_dict(module, value)
        else:
            module.load_state_dict(value)
    elif randomness.is_generator(thing):
        randomness.set_state(thing, value)
    elif is_loader(thing) and value is None:
        pass  # it had not been used yet
    elif hasattr(thing, "consolidate_state_dict"):
        if value["ranks"] != thing.world_size:
            raise ValueError(f"its parts are for {value['ranks']} ranks")
        thing.optim.load_state_dict(value["local"])
        for group, settings in zip(thing.param_groups, value["groups"], strict=True):
            group.update(settings)
    elif is_stateful(thing):
        thing.load_state_dict(value)
    else:
        dicts.refill(thing, value, (name,), kept)


def kind_of(thing: object) -> str:
    """Names the class where another one would take the state without complaint, and misread it."""
    if isinstance(thing, Optimizer | LRScheduler) or randomness.is_generator(thing):
        return type(thing).__name__
    return "module" if isinstance(thing, Module) else "object" if is_stateful(thing) else "dict"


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
        return {("state", index): p for index, p in enumerate(_parameters_of(thing))}
    if isinstance(thing, Gradients):
        return {(index,): parameter for index, parameter in enumerate(thing.parameters)}
    return {} if is_loader(thing) else trees.tensors(dump(thing, name).root)


class Gradients:
    """What an epoch's leftover micro-batches have added up, for a step in the next epoch."""

    def __init__(self, things: Iterable[object]) -> None:
        every = (parameter for thing in things for parameter in _parameters_of(thing))
        self.parameters = list({id(parameter): parameter for parameter in every}.values())

    def state_dict(self) -> dict[int, Any]:
        return {index: p.grad for index, p in enumerate(self.parameters) if p.grad is not None}

    def load_state_dict(self, gradients: Mapping[int, Any]) -> None:
        for index, gradient in gradients.items():
            self.parameters[index].grad = gradient.to(self.parameters[index].device)


def _objection(thing: Any) -> str | None:
    if isinstance(thing, type):
        return "is a class: pass the object"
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


def _unwrapped(module: Module) -> Module:
    if isinstance(module, DataParallel | DistributedDataParallel):
        return _unwrapped(module.module)
    compiled = module._modules.get("_orig_mod")
    return module if compiled is None else _unwrapped(compiled)


def _is_composed(module: Module) -> bool:
    """Whether it is sharded, or has wrapped parts. Others are spared the helpers' slow import."""
    has_wrappers = any(part is not _unwrapped(part) for part in module.modules())
    return has_wrappers or any(map(trees.is_sharded, module.parameters()))


def _helpers() -> Any:
    from torch.distributed.checkpoint import state_dict

    return state_dict


def _parameters_of(thing: object) -> list[Any]:
    if isinstance(thing, Optimizer):
        return [parameter for group in thing.param_groups for parameter in group["params"]]
    return list(thing.parameters()) if isinstance(thing, Module) else []
