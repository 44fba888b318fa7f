"""The one copy of the state that a background save writes from."""

import os
from typing import Any

import numpy as np
import torch

from trainmon.resuming import trees
from trainmon.runtime import memory

_ALIGNMENT = 64
_FEW_VALUES = 1 << 22
_SHARE_OF_SPARE_MEMORY = 0.8


def copy_to_host(root: Any, *, on_every_rank: bool) -> Any:
    """Raises MemoryError where there is no room, counting the copies of this host's other ranks."""
    distinct = {_identity(tensor): tensor for tensor in trees.tensors(root).values()}
    sizes = {identity: _aligned_bytes(tensor) for identity, tensor in distinct.items()}
    copies = _ranks_on_this_host() if on_every_rank else 1
    if copies * sum(sizes.values()) > _SHARE_OF_SPARE_MEMORY * memory.spare_bytes():
        raise MemoryError

    # One block from NumPy, which asks for huge pages. Touching small ones for the first time takes
    # several times as long as the copying itself.
    in_block = [identity for identity, tensor in distinct.items() if trees.is_ordinary(tensor)]
    block, copied = np.empty(sum(map(sizes.__getitem__, in_block)), np.uint8), {}
    for identity, tensor in distinct.items():
        if trees.is_ordinary(tensor) and tensor.numel():
            flat = torch.from_numpy(block[: tensor.nbytes]).view(tensor.dtype)
            strides = torch.empty_like(tensor, device="meta").stride()
            copied[identity] = flat.as_strided(tensor.shape, strides).copy_(tensor)
            block = block[sizes[identity] :]
        else:
            copied[identity] = tensor.to("cpu", copy=True)
    return trees.map_leaves(root, lambda _, leaf: copied.get(_identity(leaf), leaf))


def copy_if_small(tree: trees.Tree) -> trees.Tree:
    if sum(tensor.numel() for tensor in trees.tensors(tree.root).values()) > _FEW_VALUES:
        return tree
    root = trees.map_leaves(tree.root, lambda _, t: t.clone() if trees.is_ordinary(t) else t)
    return trees.Tree(root, tree.notes)


def _identity(leaf: Any) -> object:
    """The same for tied weights."""
    if not trees.is_ordinary(leaf):
        return id(leaf)
    return leaf.device, leaf.data_ptr(), leaf.dtype, leaf.shape, leaf.stride()


def _aligned_bytes(tensor: Any) -> int:
    local = tensor.to_local() if trees.is_sharded(tensor) else tensor
    size = local.numel() * local.element_size() if local.layout == torch.strided else 0
    return int(size + -size % _ALIGNMENT)


def _ranks_on_this_host() -> int:
    ranks = os.environ.get("LOCAL_WORLD_SIZE", "")
    return int(ranks) if ranks.isdecimal() else max(1, torch.cuda.device_count())
