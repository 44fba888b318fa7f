"""A state as a tree of tensors and plain values, which `weights_only=True` can load.

What that would refuse, such as a NumPy array, is stored as its nearest plain value, and a note
beside the tree says what it was. So a plain `torch.load` gets something useful too.
"""

import io
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator, Mapping, Set
from typing import Any, NamedTuple

import numpy as np
import torch

Key = tuple[Any, ...]  # the way from a tree's root to one of its values
Notes = dict[Key, tuple[str, Any]]

_ATOMS = frozenset({type(None), bool, int, float, str})
_COLLECTIONS = {kind.__name__: kind for kind in (set, frozenset, bytes)}
_FACTORIES = {kind.__name__: kind for kind in (int, float, list, dict, set)}

_loadable_kinds: set[object] = set()


class Tree(NamedTuple):
    root: Any
    notes: Notes


def plant(value: Any, name: str) -> Tree:
    """Copies all but the tensors' and arrays' data. Raises TypeError for what could not load."""
    notes: Notes = {}

    def plain(value: Any, key: Key) -> Any:
        kind = type(value)
        if kind in _ATOMS:
            return value
        if kind in (list, tuple):
            if _ATOMS.issuperset(map(type, value)):
                return kind(value)
            return kind(plain(item, (*key, index)) for index, item in enumerate(value))
        if kind in (dict, OrderedDict):
            items = ((label(own, key), item) for own, item in value.items())
            return _like(value, ((own, plain(item, (*key, own))) for own, item in items))
        if simpler := _simplify(value):
            notes[key], value = simpler
            return value if isinstance(value, torch.Tensor) else plain(value, key)
        if not isinstance(value, torch.Tensor):
            return _through_torch(value, name, key)
        if torch.nn.parameter.is_lazy(value):  # it gets its shape in the first step
            return None
        if not (is_ordinary(value) or is_sharded(value)):
            _check_unusual(value, name, key)
        if (learns := value.requires_grad and value.is_leaf) or not value.is_cpu:
            notes[key] = "tensor", (value.device.type, learns, kind is torch.nn.Parameter)
        return value.detach()

    def label(label: Any, key: Key) -> Any:
        if isinstance(label, np.generic):
            return label.item()
        if isinstance(label, torch.Tensor):  # it is known by its address, which will be another
            raise _refusal(value=label, name=name, key=key, role="has a key that ")
        return label if type(label) in _ATOMS else _through_torch(label, name, key)

    return Tree(plain(value, ()), notes)


def revive(tree: Tree, *, on_devices: bool = True) -> Any:
    """Undoes `plant`. Tensors that were on a GPU go to the current one."""

    def original(key: Key, value: Any) -> Any:
        match tree.notes[key]:
            case "number", dtype:
                return np.dtype(dtype).type(value)
            case "array", dtype:
                return value.numpy().astype(dtype, copy=False)
            case "deque", limit:
                return deque(value, limit)
            case "defaultdict", factory:
                return defaultdict(_FACTORIES[factory], value)
            case "Counter", _:
                return Counter(value)
            case "collection", kind:
                return _COLLECTIONS[kind](value)
            case "tensor", (kind, learns, is_parameter) if on_devices:
                if value.is_cpu and getattr(torch, kind).is_available():
                    value = value.to(kind)
                if is_parameter:
                    return torch.nn.Parameter(value, requires_grad=learns)
                return value.requires_grad_(learns)
        return value

    return _rebuild(tree.root, tree.notes.keys(), original)


def map_leaves(root: Any, change: Callable[[Key, Any], Any], key: Key = ()) -> Any:
    """A tree of the same shape, with `change` applied to all but its plain values."""
    is_flat = type(root) in (list, tuple) and _ATOMS.issuperset(map(type, root))
    if type(root) in _ATOMS or is_flat:  # such as the 625 numbers of Python's random state
        return root
    if type(root) not in (dict, OrderedDict, list, tuple):
        return change(key, root)
    return _map_items(root, lambda index, item: map_leaves(item, change, (*key, index)))


def with_values(root: Any, values: Mapping[Key, Any]) -> Any:
    """A tree of the same shape, with other values at these keys."""
    return _rebuild(root, values.keys(), lambda key, _: values[key])


def tensors(root: Any) -> dict[Key, Any]:
    found: dict[Key, Any] = {}
    map_leaves(root, found.setdefault)
    return {key: leaf for key, leaf in found.items() if isinstance(leaf, torch.Tensor)}


def shards(root: Any) -> list[Any]:
    return list(filter(is_sharded, tensors(root).values()))


def is_ordinary(value: object) -> bool:
    """Whether it is a tensor that is no more than strided memory."""
    if type(value) not in (torch.Tensor, torch.nn.Parameter):
        return False
    assert isinstance(value, torch.Tensor)
    return value.layout == torch.strided and not (
        value.is_quantized or value.is_meta or value.is_nested
    )


def is_sharded(value: object) -> bool:
    return isinstance(value, torch.Tensor) and hasattr(value, "to_local")


def local(value: Any) -> Any:
    """This rank's part of a sharded tensor. All else comes back as it is."""
    return value.to_local() if is_sharded(value) else value


def layout_of(shard: Any) -> str:
    """As much of it as holds on any number of ranks."""
    placements = [getattr(placement, "dim", None) for placement in shard.placements]
    return f"{shard.device_mesh.mesh_dim_names}: {placements}"


def _rebuild(root: Any, keys: Set[Key], change: Callable[[Key, Any], Any]) -> Any:
    """Changes the values at `keys`, the innermost first."""
    ways = {key[:depth] for key in keys for depth in range(len(key))}

    def visit(key: Key, value: Any) -> Any:
        if key in ways:
            value = _map_items(value, lambda index, item: visit((*key, index), item))
        return change(key, value) if key in keys else value

    return visit((), root)


def _simplify(value: Any) -> tuple[tuple[str, Any], Any] | None:
    kind = type(value)
    if (
        isinstance(value, np.generic)
        and type(value.item()) in _ATOMS
        and value.dtype.kind in "biufU"
    ):
        return ("number", value.dtype.str), value.item()
    if kind is np.ndarray and value.dtype.kind in "biufc":
        dtype = np.int64 if value.dtype.kind == "u" and value.itemsize > 1 else value.dtype.type
        return ("array", value.dtype.str), torch.from_numpy(np.require(value, dtype, ["C", "W"]))
    if kind is deque:
        return ("deque", value.maxlen), list(value)
    if kind is defaultdict and value.default_factory in _FACTORIES.values():
        return ("defaultdict", value.default_factory.__name__), dict(value)
    if kind is Counter:
        return ("Counter", None), dict(value)
    if kind in _COLLECTIONS.values():
        return ("collection", kind.__name__), list(value)
    return None


def _check_unusual(tensor: Any, name: str, key: Key) -> None:
    """Once for each kind, since a model may be full of them."""
    if tensor.is_meta or tensor.is_nested:
        raise _refusal(tensor, name, key)
    if (kind := (type(tensor), tensor.layout, tensor.dtype)) not in _loadable_kinds:
        _through_torch(tensor, name, key)
        _loadable_kinds.add(kind)


def _through_torch(value: Any, name: str, key: Key) -> Any:
    """A copy, and the proof that it loads. That depends on torch's version and its safe globals."""
    buffer = io.BytesIO()
    try:
        torch.save(value, buffer)
        buffer.seek(0)
        return torch.load(buffer, weights_only=True)
    except Exception:
        raise _refusal(value, name, key) from None


def _refusal(value: Any, name: str, key: Key, role: str = "") -> TypeError:
    where = "".join(f"[{part!r:.80}]" for part in (name, *key))
    advice = (
        "Give it a name of its own in `state`"
        if hasattr(value, "state_dict") or hasattr(value, "bit_generator")
        else "Store tensors, arrays, numbers, text and containers of them, or allow the class "
        "with torch.serialization.add_safe_globals"
    )
    return TypeError(
        f"state{where} {role}is of the type {type(value).__name__}, which a checkpoint can't hold: "
        f"loading it with weights_only=True would fail. {advice}"
    )


def _map_items(container: Any, change: Callable[[Any, Any], Any]) -> Any:
    if isinstance(container, dict):
        return _like(container, ((key, change(key, item)) for key, item in container.items()))
    return type(container)(change(index, item) for index, item in enumerate(container))


def _like(mapping: dict[Any, Any], items: Iterator[tuple[Any, Any]]) -> dict[Any, Any]:
    copy = type(mapping)(items)
    if hasattr(mapping, "_metadata"):  # the versions of a module's layers
        copy._metadata = mapping._metadata  # type: ignore[attr-defined]
    return copy
