"""An optimizer's state, and what goes by its parameters."""

from collections.abc import Mapping
from typing import Any

import torch
from torch.nn import Module
from torch.optim import Optimizer

from trainmon.resuming import trees
from trainmon.resuming.trees import Tree

_OWN_DTYPE = "own dtype", None


def dump(optimizer: Any, name: str) -> Tree:
    if _is_zero_redundancy(optimizer):  # its own state_dict() needs all parts on one rank
        groups = [{k: v for k, v in g.items() if k != "params"} for g in optimizer.param_groups]
        local = optimizer.optim.state_dict()
        return trees.plant({"ranks": optimizer.world_size, "groups": groups, "local": local}, name)
    tree, parameters = trees.plant(optimizer.state_dict(), name), numbered_parameters(optimizer)
    for key, tensor in trees.tensors(tree.root).items():
        match key:
            case "state", int(index), field if field != "step":
                if tensor.dtype != parameters[index].dtype:
                    tree.notes[key] = _OWN_DTYPE
    return tree


def load(optimizer: Any, tree: Tree) -> None:
    stored = trees.revive(tree, on_devices=False)
    if _is_zero_redundancy(optimizer):
        if stored["ranks"] != optimizer.world_size:
            raise ValueError(f"its parts are for {stored['ranks']} ranks")
        optimizer.optim.load_state_dict(stored["local"])
        for group, settings in zip(optimizer.param_groups, stored["groups"], strict=True):
            group.update(settings)
        return
    optimizer.load_state_dict(stored)
    # That has cast each tensor to its parameter's dtype, which rounds master weights.
    parameters = numbered_parameters(optimizer)
    for _, index, field in (key for key, note in tree.notes.items() if note == _OWN_DTYPE):
        if field in (state := optimizer.state.get(parameters[index], {})):
            state[field] = stored["state"][index][field].to(state[field].device)


def describe_parameters(optimizer: Optimizer, state: Mapping[str, Any]) -> list[str]:
    """Its state goes by their order, so another order would load without a complaint."""
    places = {
        id(parameter): f"parameter {index} of {name!r}"
        for name in sorted(name for name, thing in state.items() if isinstance(thing, Module))
        for index, parameter in enumerate(state[name].parameters())
    }
    return [places.get(id(p)) or _describe_shape(p) for p in numbered_parameters(optimizer)]


def numbered_parameters(optimizer: Optimizer) -> list[Any]:
    """As its state numbers them, which counts one that it lists twice both times."""
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def parameters_of(*things: object) -> list[Any]:
    """Of models and optimizers, each once."""
    found: list[Any] = []
    for thing in things:
        if isinstance(thing, Optimizer):
            found += numbered_parameters(thing)
        elif isinstance(thing, Module):
            found += thing.parameters()
    return list({id(parameter): parameter for parameter in found}.values())


def all_parameters(state: Mapping[str, Any]) -> list[Any]:
    """In an order that holds however the script has arranged the names."""
    return parameters_of(*(state[name] for name in sorted(state)))


class Gradients:
    """What an epoch's leftover micro-batches have added up, for a step in the next epoch."""

    def __init__(self, state: Mapping[str, Any]) -> None:
        self.parameters = all_parameters(state)

    def state_dict(self) -> dict[int, Any]:
        return {index: p.grad for index, p in enumerate(self.parameters) if p.grad is not None}

    def load_state_dict(self, gradients: Mapping[int, Any]) -> None:
        for index, gradient in gradients.items():
            if (parameter := self.parameters[index]).grad is None:
                parameter.grad = gradient.to(parameter.device)
            else:  # it may be a view of DDP's bucket
                parameter.grad.copy_(gradient)


class Frozen:
    """The parameters that the script has frozen or thawed since the start, as at some epoch."""

    def __init__(self, state: Mapping[str, Any]) -> None:
        self._parameters = all_parameters(state)
        self._at_start = [parameter.requires_grad for parameter in self._parameters]

    def state_dict(self) -> dict[int, bool]:
        now = enumerate(parameter.requires_grad for parameter in self._parameters)
        return {index: learns for index, learns in now if learns != self._at_start[index]}

    def load_state_dict(self, changes: Mapping[int, bool]) -> None:
        for index, learns in changes.items():
            self._parameters[index].requires_grad_(learns)


def _describe_shape(parameter: Any) -> str:
    shape = None if torch.nn.parameter.is_lazy(parameter) else tuple(parameter.shape)
    return f"a parameter of shape {shape}"


def _is_zero_redundancy(optimizer: object) -> bool:
    return hasattr(optimizer, "consolidate_state_dict")
