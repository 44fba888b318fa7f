"""The script's own profilers. torch has one for a process, and two that overlap crash it."""

import gc
import sys
from collections.abc import Callable
from typing import Any

import torch

_LIGHTNING = ("lightning.pytorch.profilers.pytorch", "pytorch_lightning.profilers.pytorch")

# Each of torch's profilers begins with one of these, which it looks up in its module every time.
_FIRST_CALLS = (
    ("torch.autograd.profiler", "_prepare_profiler"),
    ("torch.autograd.profiler", "_run_on_profiler_start"),
    ("torch.autograd.profiler_legacy", "_enable_profiler_legacy"),
)


def is_any_running() -> bool:
    """One that waits for its schedule does not count. Lightning's does, as it keeps ranges open."""
    autograd: Any = torch.autograd
    if autograd._profiler_enabled() or autograd.profiler._is_profiler_enabled:
        return True
    if not _is_any_about_to():
        return False
    gc.collect()  # it may be one that the script has dropped
    return _is_any_about_to()


def _is_any_about_to() -> bool:
    """No flag tells of a profiler that is warming up. Only its object does."""
    warming = _instances(torch.autograd.profiler.profile)
    if any(vars(p).get("entered") and vars(p).get("kineto_results") is None for p in warming):
        return True
    modules = filter(None, map(sys.modules.get, _LIGHTNING))
    return any(vars(p).get("profiler") for m in modules for p in _instances(m.PyTorchProfiler))


def before_any_starts(make_way: Callable[[], None]) -> Callable[[], None]:
    """Has every profiler call `make_way` first. Returns the way to undo that."""
    hooked = []
    for module_name, name in _FIRST_CALLS:
        if original := getattr(module := sys.modules.get(module_name), name, None):
            setattr(module, name, hook := _preceded(original, make_way))
            hooked.append((module, name, original, hook))

    def undo() -> None:
        for module, name, original, hook in hooked:
            if getattr(module, name) is hook:
                setattr(module, name, original)

    return undo


def _preceded(call: Callable[..., Any], first: Callable[[], None]) -> Callable[..., Any]:
    def hook(*args: Any, **kwargs: Any) -> Any:
        first()
        return call(*args, **kwargs)

    return hook


def _instances(kind: type) -> list[Any]:
    kinds = [kind]
    for known in kinds:
        kinds += known.__subclasses__()
    return [found for found in gc.get_referrers(*kinds) if type(found) in kinds]
