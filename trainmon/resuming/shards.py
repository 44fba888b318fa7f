"""Tensors that are spread over the ranks, written and read by torch.distributed.checkpoint."""

import pickle
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed._tensor import distribute_tensor  # type: ignore[attr-defined]
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.filesystem import FileSystemReader, FileSystemWriter
from torch.distributed.checkpoint.state_dict_loader import load
from torch.distributed.checkpoint.state_dict_saver import save

from trainmon.core.events import cause_of
from trainmon.resuming import trees
from trainmon.runtime.distributed.store import SAVING_GROUP, store_under

_OF_METADATA = {
    "torch.distributed.checkpoint.metadata": {
        *("Metadata", "MetadataIndex", "StorageMeta", "TensorProperties", "_MEM_FORMAT_ENCODING"),
        *("ChunkStorageMetadata", "TensorStorageMetadata"),
    },
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.serialization": {"_get_layout"},
    "torch": {"Size", *(name for name, v in vars(torch).items() if isinstance(v, torch.dtype))},
}


class Shards:
    """Every rank makes one at the same point, since it has a process group of its own.

    A background save can't share the model's: two threads' collectives would deadlock.
    """

    def __init__(self) -> None:
        self._group = None
        if not dist.is_initialized():
            return
        try:
            timeout = store_under("").timeout  # the script's own, for its process group
            self._group = dist.new_group(backend="gloo", timeout=timeout, group_desc=SAVING_GROUP)
        except RuntimeError as error:
            raise RuntimeError(
                "the ranks could not connect to save their shards. Set GLOO_SOCKET_IFNAME to the "
                f"network interface that links them ({error})"
            ) from error

    def close(self) -> None:
        if self._group is not None:
            with suppress(Exception):  # the script may have destroyed every group already
                dist.destroy_process_group(self._group)

    def write(self, folder: Path, tensors: dict[str, Any]) -> None:
        with _naming_the_cause():
            save(tensors, storage_writer=_Writer(folder), process_group=self._group)

    def read(
        self, folder: Path, counterparts: Mapping[str, Callable[[torch.Size], Any]]
    ) -> dict[str, Any]:
        """Each tensor is sharded like the counterpart for its shape, if that is, or else whole."""
        reader, tensors = Reader(folder), {}
        stored = reader.read_metadata().state_dict_metadata
        for name, find in counterparts.items():
            shape, dtype = stored[name].size, stored[name].properties.dtype
            if trees.is_sharded(like := find(shape)) and like.shape == shape:
                tensors[name] = torch.empty_like(like, dtype=dtype)
            else:
                tensors[name] = torch.empty(shape, dtype=dtype, device="cpu")
        with warnings.catch_warnings(), _naming_the_cause():
            warnings.filterwarnings("ignore", "torch.distributed is")  # ... not initialized
            load(tensors, storage_reader=reader, process_group=self._group)
        return tensors


def spread(tensor: Any, like: Any, *, was_sharded: bool) -> Any:
    """For a whole tensor whose counterpart is sharded. One of another shape is replicated."""
    if tensor.shape == like.shape:
        return distribute_tensor(tensor, like.device_mesh, like.placements)
    return distribute_tensor(tensor, like.device_mesh) if was_sharded else tensor


@contextmanager
def _naming_the_cause() -> Iterator[None]:
    try:
        yield
    except CheckpointException as error:  # which is no Exception, and names only the ranks
        rank, (cause, _) = min(error.failures.items())
        raise RuntimeError(f"rank {rank}: {cause_of(cause.__context__ or cause)}") from error


class _Writer(FileSystemWriter):
    def __init__(self, folder: Path) -> None:
        # The whole folder is flushed afterwards. Copying ahead would touch GPU 0 from every rank.
        super().__init__(folder, sync_files=False, per_thread_copy_ahead=0)

    def storage_meta(self) -> None:
        """It would only name the scratch folder, as an object that the reader would refuse."""


class Reader(FileSystemReader):
    def read_metadata(self, *args: Any, **kwargs: Any) -> Any:
        """torch's own would unpickle whatever is in the file."""
        with (Path(self.path) / ".metadata").open("rb") as file:
            return _MetadataUnpickler(file).load()


class _MetadataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if name not in _OF_METADATA.get(module, ()):
            raise pickle.UnpicklingError(f"{module}.{name} has no place in a checkpoint's metadata")
        return super().find_class(module, name)
