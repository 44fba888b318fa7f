"""A model's state under the names that it has without DDP or torch.compile around it."""

from typing import Any

from torch.nn import DataParallel, Module
from torch.nn.parallel import DistributedDataParallel

from trainmon.resuming import trees


def dump(module: Module) -> Any:
    module = _unwrapped(module)
    return _helpers().get_model_state_dict(module) if _is_composed(module) else module.state_dict()


def load(module: Module, stored: Any) -> None:
    module = _unwrapped(module)
    if _is_composed(module):
        _helpers().set_model_state_dict(module, stored)
    elif _saves_a_part(module) and stored.keys() == module.state_dict().keys():
        module.load_state_dict(stored, strict=False)
    else:
        module.load_state_dict(stored)


def objection(module: Module) -> str | None:
    module = _unwrapped(module)
    if _saves_a_part(module) and module.state_dict().keys() - Module.state_dict(module).keys():
        return "has a state_dict() of its own, whose keys its load_state_dict() does not know"
    return None


def _unwrapped(module: Module) -> Module:
    if isinstance(module, DataParallel | DistributedDataParallel):
        return _unwrapped(module.module)
    compiled = dict(module.named_children()).get("_orig_mod")
    return module if compiled is None else _unwrapped(compiled)


def _is_composed(module: Module) -> bool:
    """Whether it is sharded, or has wrapped parts. Others are spared the helpers' slow import."""
    has_wrappers = any(part is not _unwrapped(part) for part in module.modules())
    is_sharded = any(map(trees.is_sharded, module.parameters()))
    return (has_wrappers or is_sharded) and not _overrides(module, "state_dict")


def _saves_a_part(module: Module) -> bool:
    """As scripts do that keep only their adapters."""
    loads_its_way = any(_overrides(module, m) for m in ("load_state_dict", "_load_from_state_dict"))
    return _overrides(module, "state_dict") and not loads_its_way


def _overrides(module: Module, method: str) -> bool:
    function = getattr(getattr(module, method), "__func__", None)
    return getattr(function, "__module__", None) not in (Module.__module__, "torch.jit._script")


def _helpers() -> Any:
    from torch.distributed.checkpoint import state_dict

    return state_dict
