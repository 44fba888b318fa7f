"""Tells whether a model's parameters are finite. A step may ruin them before any loss shows it."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

import torch


class Finiteness:
    """A parameter that is not finite from the start, such as a mask, is so by design."""

    def __init__(self, parameters: Callable[[], Iterable[Any]]) -> None:
        self._parameters = parameters
        self._exempt = set(map(id, _not_finite(parameters())))

    def holds(self) -> bool:
        return not _not_finite(p for p in self._parameters() if id(p) not in self._exempt)


def statistics_of(*things: object) -> list[Any]:
    """Of normalisation layers. An overflow spoils them for good, and no loss shows it."""
    models = (thing for thing in things if isinstance(thing, torch.nn.Module))
    buffers = (each for model in models for each in model.named_buffers())
    return [buffer for name, buffer in buffers if name.endswith(("running_mean", "running_var"))]


@torch.no_grad()
def _not_finite(parameters: Iterable[Any]) -> list[Any]:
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
