"""Numbers that tell two trees apart, without bringing their tensors from the device."""

import zlib
from typing import Any

import torch

from trainmon.resuming import trees

_SAMPLED_VALUES = 1024
_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


def fingerprint(root: Any) -> int:
    """A quick look for changes: of a large tensor, it reads only evenly spaced values."""

    def sample(key: trees.Key, leaf: Any) -> object:
        local = leaf.to_local() if trees.is_sharded(leaf) else leaf
        return _sample(local) if trees.is_ordinary(local) else _outline(local)

    return _crc(trees.map_leaves(root, sample))


def checksum(root: Any) -> int:
    """It takes in every value, but leaves out shards, which differ between ranks by design."""

    def add_up(key: trees.Key, leaf: Any) -> object:
        if not trees.is_ordinary(leaf):
            return _outline(leaf)
        integer = _INTEGERS.get(leaf.element_size(), torch.uint8)
        bits = leaf.resolve_conj().contiguous().reshape(-1).view(integer)
        return _sample(leaf), bits.sum(dtype=integer).item()  # the sample tells their order

    return _crc(trees.map_leaves(root, add_up))


def _sample(tensor: Any) -> object:
    size = tensor.numel()
    values = tensor.reshape(-1)[:: 1 if size < 8 * _SAMPLED_VALUES else size // _SAMPLED_VALUES | 1]
    packed = torch.empty(values.shape, dtype=values.dtype, device="cpu").copy_(values)
    return tensor.shape, zlib.crc32(packed.view(torch.uint8).numpy().data)


def _outline(leaf: Any) -> object:
    """Without an address, which each copy of an object has anew."""
    if isinstance(leaf, torch.Tensor):
        return leaf.shape
    return vars(leaf) if hasattr(leaf, "__dict__") else leaf


def _crc(value: object) -> int:
    return zlib.crc32(repr(value).encode())
