"""The one copy of the state that a background save writes from."""

import mmap
import os
import sys
from contextlib import suppress
from typing import Any

import torch

from trainmon.resuming import trees
from trainmon.runtime import memory

_ALIGNMENT = 64
_FEW_VALUES = 1 << 22
_SHARE_TO_TAKE, _SHARE_TO_KEEP = 0.8, 0.25  # of the spare memory
_ROOM_TO_GROW = 1 << 24  # address space alone, until it is used

# From Linux's mman-common.h. Python's mmap module lacks the second.
_HUGE_PAGES, _WIPE_ON_FORK = 14, 18


class Staging:
    """Where memory is ample it keeps its block, as touching fresh pages is slower than copying."""

    def __init__(self) -> None:
        self._block: mmap.mmap | None = None
        self._kept_bytes = 0

    def copy(self, root: Any, *, on_every_rank: bool) -> Any:
        """Raises MemoryError where there is no room, counting this host's other ranks."""
        distinct = {_identity(tensor): tensor for tensor in trees.tensors(root).values()}
        size = sum(_aligned_bytes(_local(tensor)) for tensor in distinct.values())
        copies = _ranks_on_this_host() if on_every_rank else 1
        spare = memory.spare_bytes() / copies + self._kept_bytes
        self._kept_bytes = size if size <= _SHARE_TO_KEEP * spare else 0
        if size > _SHARE_TO_TAKE * spare:
            raise MemoryError
        block, offset, copied = self._block_of(size), 0, {}
        for identity, tensor in distinct.items():
            if not (trees.is_ordinary(local := _local(tensor)) and local.numel()):
                copied[identity] = tensor.to("cpu", copy=True)
                continue
            flat = torch.frombuffer(block, dtype=local.dtype, count=local.numel(), offset=offset)
            dense = local if local.is_contiguous() else torch.empty_like(local, device="meta")
            copy = flat.as_strided(local.shape, dense.stride()).copy_(local)
            if local is not tensor:  # from_local() would move it back to the mesh's device
                copy = type(tensor)(copy, tensor._spec, requires_grad=False)
            copied[identity], offset = copy, offset + _aligned_bytes(local)
        return trees.map_leaves(root, lambda _, leaf: copied.get(_identity(leaf), leaf))

    def release(self) -> None:
        """The save is written."""
        if not self._kept_bytes:
            self._block = None

    def _block_of(self, size: int) -> mmap.mmap:
        if self._block is None or len(self._block) < size:
            self._block = None
            try:
                self._block = mmap.mmap(-1, size + _ROOM_TO_GROW, access=mmap.ACCESS_COPY)
            except OSError:
                raise MemoryError from None
            # Without the wiping, a loader's forked workers would keep a second copy alive.
            for advice in (_HUGE_PAGES, _WIPE_ON_FORK) if sys.platform == "linux" else ():
                with suppress(OSError):
                    self._block.madvise(advice)
        return self._block


def copy_if_small(tree: trees.Tree) -> trees.Tree:
    if sum(tensor.numel() for tensor in trees.tensors(tree.root).values()) > _FEW_VALUES:
        return tree
    root = trees.map_leaves(tree.root, lambda _, t: t.clone() if trees.is_ordinary(t) else t)
    return trees.Tree(root, tree.notes)


def _local(tensor: Any) -> Any:
    return tensor.to_local() if trees.is_sharded(tensor) else tensor


def _identity(leaf: Any) -> object:
    """The same for tied weights."""
    if not trees.is_ordinary(leaf):
        return id(leaf)
    return leaf.device, leaf.data_ptr(), leaf.dtype, leaf.shape, leaf.stride(), leaf.is_conj()


def _aligned_bytes(tensor: Any) -> int:
    size = tensor.numel() * tensor.element_size() if tensor.layout == torch.strided else 0
    return int(size + -size % _ALIGNMENT)


def _ranks_on_this_host() -> int:
    ranks = os.environ.get("LOCAL_WORLD_SIZE", "")
    return int(ranks) if ranks.isdecimal() else max(1, torch.cuda.device_count())
