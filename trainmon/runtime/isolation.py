"""Puts back what extra work has changed, so that training goes on as it would have without it."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from trainmon.runtime import randomness


def random_state_kept(loader: object = None, others: Iterable[Any] = ()) -> ExitStack:
    """Closing it restores the global generators, those of a loader, and any others."""
    restore = ExitStack()
    owned = randomness.generators_of(loader)
    for generator in (*randomness.global_generators().values(), *owned, *others):
        restore.callback(randomness.set_state, generator, randomness.get_state(generator))
    return restore


@contextmanager
def open_loaders_kept() -> Iterator[None]:
    """Accelerate takes a loader that was left halfway for the one in use, and so misses steps."""
    state = getattr(sys.modules.get("accelerate.state"), "GradientState", None)
    loaders = list(state().dataloader_references) if state else None
    yield
    if state:
        state().dataloader_references = loaders


@contextmanager
def modes_kept() -> Iterator[None]:
    """Undoes `model.eval()` and a change of grad mode. No model is known, so it hooks them all."""
    if not (torch := sys.modules.get("torch")):
        yield
        return
    restore, seen = ExitStack(), set[int]()

    def hook(name: str, plain: Any) -> Any:
        def method(module: Any, /, *args: Any, **kwargs: Any) -> Any:
            # One that is made here, such as a scoring network, keeps the mode that it gets.
            if name == "train" and id(module) not in seen:
                restore.callback(setattr, module, "training", module.training)
            seen.add(id(module))
            return plain(module, *args, **kwargs)

        return method

    with restore, torch.set_grad_enabled(torch.is_grad_enabled()):
        for name in ("train", "__init__", "__setstate__"):
            plain = getattr(torch.nn.Module, name)
            restore.callback(setattr, torch.nn.Module, name, plain)
            setattr(torch.nn.Module, name, hook(name, plain))
        yield
