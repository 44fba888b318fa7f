"""Numbers that tell two trees apart, without bringing their whole tensors from the device."""

import zlib
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch

from trainmon.resuming import trees

_SMALL_TENSOR = 8192  # is read whole, as a generator's state must be
_SAMPLED_VALUES = 128
_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


def fingerprint(root: Any) -> int:
    """A quick look for changes: of a large tensor, it reads only evenly spaced values."""
    local = trees.map_leaves(root, lambda _, t: trees.local(t))
    return _digest(local, lambda tensor: [_sample(tensor)])


def checksum(root: Any) -> int:
    """It takes in every value, but leaves out shards, which differ between ranks by design."""
    return _digest(root, lambda tensor: [_sample(tensor), _sum_of_bits(tensor)])


def _digest(root: Any, summarize: Callable[[Any], list[Any]]) -> int:
    alike: defaultdict[object, list[Any]] = defaultdict(list)  # each group is fetched at once

    def outline(key: trees.Key, leaf: Any) -> object:
        for summary in summarize(leaf) if trees.is_ordinary(leaf) and leaf.numel() else ():
            alike[summary.device, summary.dtype].append(summary)
        if isinstance(leaf, torch.Tensor):
            return leaf.shape
        return getattr(leaf, "__dict__", leaf)  # without the address, which each copy has anew

    digest = zlib.crc32(repr(trees.map_leaves(root, outline)).encode())
    for summaries in alike.values():
        digest = zlib.crc32(torch.cat(summaries).cpu().view(torch.uint8).numpy().data, digest)
    return digest


def _sample(tensor: Any) -> Any:
    size, flat = tensor.numel(), tensor.resolve_conj().reshape(-1)
    return flat if size <= _SMALL_TENSOR else flat[:: size // _SAMPLED_VALUES | 1].clone()


def _sum_of_bits(tensor: Any) -> Any:
    integer = _INTEGERS.get(tensor.element_size(), torch.uint8)
    bits = tensor.resolve_conj().resolve_neg().contiguous().reshape(-1).view(integer)
    return bits.sum(0, keepdim=True, dtype=integer)
