"""Undoes what a validation leaves behind when it is cut short or raises."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import product
from typing import Any

import torch

# The epoch's end is last, since that is where most code works out its scores.
_HOOK_PAIRS = (
    ("on_validation_start", "on_validation_end"),
    ("on_validation_model_eval", "on_validation_model_train"),
    ("on_validation_epoch_start", "on_validation_epoch_end"),
)


@contextmanager
def undone_if_unfinished(trainer: Any, warn: Callable[[str], object]) -> Iterator[None]:
    module, logs = trainer.lightning_module, trainer._logger_connector
    modes = {part: part.training for part in module.modules()}
    metrics, sums = dict(logs._callback_metrics), _sums(module)
    try:
        yield
    except BaseException:
        _swap_weights_back(trainer, sums)
        if _has_changed(module, sums):
            warn("a validation that did not finish has changed the weights, and they stay changed")
        logs.reset_results()  # no callback may take a part of the pass for the whole
        logs._callback_metrics = metrics
        for part, mode in modes.items():
            part.training = mode
        raise


def _swap_weights_back(trainer: Any, sums: list[torch.Tensor]) -> None:
    """A moving average swaps its weights in at a validation's start, and out only at its end."""
    module = trainer.lightning_module
    for owner, (start, end) in product([*trainer.callbacks, module], _HOOK_PAIRS):
        hook = getattr(getattr(owner, start, None), "__qualname__", None)
        is_overridden = hook not in (None, f"Callback.{start}", f"ModelHooks.{start}")
        if is_overridden and _has_changed(module, sums):
            with suppress(Exception), torch.no_grad():  # it may go on to look for a score
                getattr(owner, end)(*(() if owner is module else (trainer, module)))


def _has_changed(module: torch.nn.Module, sums: list[torch.Tensor]) -> bool:
    pairs = zip(sums, _sums(module), strict=False)
    return not all(old.isclose(new, rtol=0, atol=0, equal_nan=True) for old, new in pairs)


def _sums(module: torch.nn.Module) -> list[torch.Tensor]:
    """Of plain weights only: reading a lazy one raises, and a sharded one starts a collective."""
    weights = (p for p in module.parameters() if type(p) is torch.nn.Parameter and p.requires_grad)
    return [p.detach().sum() for p in weights]
