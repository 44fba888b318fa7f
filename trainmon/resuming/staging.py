"""The one copy of the state that a background save writes from."""

import mmap
import os
import sys
import threading
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import torch

from trainmon.resuming import trees
from trainmon.runtime import memory
from trainmon.runtime.futures import in_background

_ALIGNMENT = 64
_PAGES_AT_A_TIME = 1 << 13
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
        self._touching: Future[None] | None = None
        self._is_needed = threading.Event()

    def prepare(self, root: Any, *, on_every_rank: bool) -> None:
        """Touches the block on a thread, so that the first copy is as quick as the later ones."""
        if self._is_needed.is_set() or (size := _bytes_of(root)) < _ROOM_TO_GROW:
            return
        with suppress(MemoryError):
            self._check_room(size, on_every_rank)
            if self._kept_bytes:
                pages = np.frombuffer(self._block_of(size), np.uint8, size)[:: mmap.PAGESIZE]
                self._touching = in_background("memory", partial(self._touch, pages))

    def stop_preparing(self) -> None:
        self._is_needed.set()
        if self._touching:
            self._touching.result()

    def copy(self, root: Any, *, on_every_rank: bool) -> Any:
        """Raises MemoryError where there is no room, counting this host's other ranks."""
        self.stop_preparing()
        self._check_room(size := _bytes_of(root), on_every_rank)
        block, offset, copied = self._block_of(size), 0, {}
        for identity, tensor in _distinct_tensors(root).items():
            if not (trees.is_ordinary(local := trees.local(tensor)) and local.numel()):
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

    def _check_room(self, size: int, on_every_rank: bool) -> None:
        copies = _ranks_on_this_host() if on_every_rank else 1
        spare = memory.spare_bytes() / copies + self._kept_bytes
        self._kept_bytes = size if size <= _SHARE_TO_KEEP * spare else 0
        if size > _SHARE_TO_TAKE * spare:
            raise MemoryError

    def _touch(self, pages: Any) -> None:
        for first in range(0, len(pages), _PAGES_AT_A_TIME):
            if not self._is_needed.is_set():
                pages[first : first + _PAGES_AT_A_TIME] = 0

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


def _distinct_tensors(root: Any) -> dict[object, Any]:
    return {_identity(tensor): tensor for tensor in trees.tensors(root).values()}


def _bytes_of(root: Any) -> int:
    return sum(_aligned_bytes(trees.local(tensor)) for tensor in _distinct_tensors(root).values())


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
