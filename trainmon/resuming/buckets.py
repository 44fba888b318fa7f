"""Gives DistributedDataParallel the gradient buckets that it had before a resume.

DDP lays them out anew after its first backward pass, in the order in which the gradients came. On
three ranks or more, the layout decides the order of a sum, and so its rounding. A resumed run would
take its first step with the first layout, so DDP is shown the stored order with gradients of zero.
"""

import gc
from collections.abc import Mapping
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from trainmon.resuming.optimizers import all_parameters
from trainmon.runtime.distributed.peers import world_size


class Buckets:
    """Every rank makes the same calls."""

    def __init__(self, state: Mapping[str, Any]) -> None:
        places = {id(p): i for i, p in enumerate(all_parameters(state))}
        # `state` often names the model inside the wrapper, from which nothing leads to the wrapper.
        everything = gc.get_objects() if world_size() > 2 and places else []
        wrappers: list[Any] = [
            o for o in everything if issubclass(type(o), DistributedDataParallel)
        ]
        found = {
            min(known): wrapper
            for wrapper in wrappers
            if (known := [places[id(p)] for p in wrapper.parameters() if id(p) in places])
            if wrapper.process_group.size() > 2
            if wrapper.static_graph or not wrapper.find_unused_parameters  # or the layout stays
        }
        self._wrappers = {place: found[place] for place in sorted(found) if _is_usual(found[place])}
        self.are_restorable = len(self._wrappers) == len(found)
        self._orders: dict[int, list[int]] = {}

    def learn_orders(self) -> None:
        """After a step. It does early what the next forward pass would do."""
        for place, wrapper in self._wrappers.items():
            if place not in self._orders:
                is_rebuilt = wrapper.reducer._rebuild_buckets() or wrapper._has_rebuilt_buckets
                if is_rebuilt:
                    self._orders[place] = _order_in_buckets(wrapper)

    def state_dict(self) -> dict[str, Any]:
        """DDP scales a gradient that lies in its bucket already with another rounding."""
        wrappers = self._wrappers.items()
        filled = [place for place, w in wrappers if any(p.grad is not None for p in w.parameters())]
        return {"orders": self._orders, "have_gradients": filled}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        orders = state["orders"]
        for place, wrapper in self._wrappers.items():
            parameters = list(wrapper.parameters())
            if sorted(order := orders.get(place, [])) != sorted(_order_in_buckets(wrapper)):
                continue  # it had taken no step, or the script has frozen other parameters now
            wrapper.reducer.prepare_for_forward()
            wrapper.reducer.prepare_for_backward([])
            for index in order:
                parameters[index].backward(torch.zeros_like(parameters[index]))
            wrapper.zero_grad(set_to_none=place not in state["have_gradients"])
            self._orders[place] = order


def _order_in_buckets(wrapper: Any) -> list[int]:
    indices = {id(parameter): index for index, parameter in enumerate(wrapper.parameters())}
    buckets = wrapper.reducer._get_zeros_like_grad_buckets()
    return [indices[id(parameter)] for bucket in buckets for parameter in bucket.parameters()]


def _is_usual(wrapper: Any) -> bool:
    """Whether its backward pass does nothing but sum dense gradients."""
    extras = "static_graph", "mixed_precision", "_delay_all_reduce_params", "_use_python_reducer"
    is_sparse = any(getattr(part, "sparse", False) is True for part in wrapper.modules())
    return not (is_sparse or any(getattr(wrapper, name, None) for name in extras))
