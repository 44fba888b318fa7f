"""Puts back what extra work has changed, so that training goes on as it would have without it."""

import random
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any


def random_state_kept(loader: object = None) -> ExitStack:
    """Closing it restores the global generators, and those of a DataLoader."""
    restore = ExitStack()
    restore.callback(random.setstate, random.getstate())
    if numpy := sys.modules.get("numpy"):
        restore.callback(numpy.random.set_state, numpy.random.get_state(legacy=False))
    if torch := sys.modules.get("torch"):
        batch_sampler = getattr(loader, "batch_sampler", None)
        samplers = [getattr(holder, "sampler", None) for holder in (loader, batch_sampler)]
        owned = [getattr(h, "generator", None) for h in (loader, batch_sampler, *samplers)]
        for generator in (torch.default_generator, *owned):
            if isinstance(generator, torch.Generator):
                restore.callback(generator.set_state, generator.get_state())
        if torch.cuda.is_initialized():
            restore.callback(torch.cuda.set_rng_state, torch.cuda.get_rng_state())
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
