"""The files of one checkpoint, in format 1.

    NAME.pt               Rank 0's state of each unsharded entry
    .metadata, *.distcp   The tensors of all sharded entries, for torch.distributed.checkpoint
    trainmon/rank-N.pt    A `Part`: what else rank N needs

An entry whose name begins with a dot is trainmon's own, and has no file to itself.
"""

import errno
import io
import pickle
import zipfile
import zlib
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypedDict

import torch

from trainmon.resuming import trees
from trainmon.resuming.sharing import Sharing
from trainmon.resuming.trees import Key, Notes, Tree
from trainmon.runtime.distributed.peers import Peers

if TYPE_CHECKING:
    from trainmon.resuming.shards import Shards

FORMAT_VERSION = 1
RECORDER = ".recorder"
_OURS = "trainmon"


class DamagedError(ValueError):
    pass


class Shard(NamedTuple):
    """A tensor that torch.distributed.checkpoint holds."""

    name: str
    layout: str | None  # None for one that is whole on each rank


class Piece(TypedDict):
    """One rank's state of one entry. Another rank than 0 has one only where it differs."""

    root: Any  # None where NAME.pt has it
    notes: Notes
    as_on_rank_0: list[Any]  # keys of the root, whose values are left out
    in_shards: dict[Key, tuple[str, str | None]]  # a `Shard` for each tensor that is left out


class Part(TypedDict):
    format: int
    ranks: int
    traits: dict[str, list[str]]
    split: list[str]
    pieces: dict[str, Piece]
    shard_checksums: dict[str, int]


class Parcel(TypedDict):
    """All that one rank writes."""

    whole: dict[str, Any]
    shards: dict[str, Any]
    part: Part


@dataclass
class Contents:
    """A checkpoint as one rank sees it."""

    ranks: int
    entries: dict[str, Tree]
    traits: dict[str, list[str]] = field(default_factory=dict)
    split: list[str] = field(default_factory=list)
    in_shards: dict[str, dict[Key, Shard]] = field(default_factory=dict)


def pack(
    entries: Mapping[str, Tree], traits: dict[str, list[str]], sharing: Sharing, peers: Peers
) -> Parcel:
    part = Part(
        format=FORMAT_VERSION,
        ranks=peers.size,
        traits=traits,
        split=sorted(sharing.split),
        pieces={},
        shard_checksums={},
    )
    parcel = Parcel(whole={}, shards={}, part=part)
    for name, (root, notes) in entries.items():
        in_shards: dict[Key, tuple[str, str | None]] = {}
        for key, tensor in trees.tensors(root).items() if name in sharing.sharded else ():
            # A sharded model's buffers go with it, so that torch's own tools find all of it.
            if trees.is_sharded(tensor) or (peers.rank == 0 and trees.is_ordinary(tensor)):
                shard = _shard(tensor, (name, *key), is_split=name in sharing.split)
                parcel["shards"][shard.name], in_shards[key] = tensor, (shard.name, shard.layout)
        if (same := sharing.as_on_rank_0.get(name, [])) is None:
            continue
        root = trees.with_values(root, dict.fromkeys([*in_shards, *((key,) for key in same)]))
        if peers.rank == 0 and not (in_shards or name.startswith(".")):
            parcel["whole"][name], root = root, None
        part["pieces"][name] = Piece(root=root, notes=notes, as_on_rank_0=same, in_shards=in_shards)
    return parcel


def write(
    folder: Path,
    parcel: Parcel,
    rank: int,
    shards: "Shards | None",
    is_given_up: Callable[[], bool],
) -> None:
    if shards:  # first, as the other ranks would wait in it for one that has failed
        shards.write(folder, parcel["shards"])
    for name, root in parcel["whole"].items():
        _save(root, folder / f"{name}.pt", is_given_up)
    metadata = [folder / ".metadata"] if shards and rank == 0 else []
    for path in (*folder.glob(f"__{rank}_*.distcp"), *metadata):
        parcel["part"]["shard_checksums"][path.name] = _checksum(path)
    (folder / _OURS).mkdir(exist_ok=True)
    _save(parcel["part"], _part_path(folder, rank), is_given_up)


def read(folder: Path, rank: int, ranks: int, only: Collection[str] | None = None) -> Contents:
    """Raises DamagedError. The ranks share the checking, so all must hear each one's verdict."""
    if not (folder / _OURS).exists() and (folder / "state.pt").exists():
        return _read_from_callback(folder / "state.pt")
    first = _read_part(folder, 0, check=rank == 0)
    own = first
    for writer in range(rank, first["ranks"], ranks):
        part = _read_part(folder, writer, check=True) if writer else first
        own = part if writer == rank else own
        for name, checksum in part["shard_checksums"].items() if only is None else ():
            with _reading(folder / name):
                if _checksum(folder / name) != checksum:
                    raise ValueError("its checksum is wrong")

    contents = Contents(first["ranks"], {}, own["traits"], first["split"])
    for name, base in first["pieces"].items():
        if not (only is None or name in only or name.startswith(".")):
            continue
        root, in_shards = base["root"], base["in_shards"]
        if not (in_shards or name.startswith(".")):
            root = _load(folder / f"{name}.pt", check=rank == 0)
        piece = own["pieces"].get(name, base)
        if piece is not base:
            same = set(piece["as_on_rank_0"])
            if same:
                piece["root"].update({key: root[key] for key in same})
            in_shards = {k: shard for k, shard in in_shards.items() if k[:1] and k[0] in same}
            root, in_shards = piece["root"], in_shards | piece["in_shards"]
        contents.entries[name] = Tree(root, piece["notes"])
        contents.in_shards[name] = {key: Shard(*shard) for key, shard in in_shards.items()}
    if rank == 0 and any(contents.in_shards.values()):
        from trainmon.resuming.shards import Reader

        with _reading(folder / ".metadata"):
            Reader(folder).read_metadata()
    return contents


def _shard(tensor: Any, key: Key, *, is_split: bool) -> Shard:
    name = ".".join(map(str, key))  # as torch.distributed.checkpoint names a nested tensor
    if not trees.is_sharded(tensor):
        return Shard(name, None)
    mesh = f"@{int(tensor.device_mesh.mesh.min())}" if is_split else ""
    return Shard(name + mesh, trees.layout_of(tensor))


def _read_from_callback(path: Path) -> Contents:
    """The layout that the manual gives for a `save` callback: one dict, with the recorder's too."""
    stored = _load(path, check=True)
    if not (isinstance(stored, dict) and "recorder" in stored):
        raise ValueError(f"{path} has no entry 'recorder', so `state` can't resume from it")
    stored[RECORDER] = stored.pop("recorder")
    return Contents(1, {name: Tree(root, {}) for name, root in stored.items()})


def _read_part(folder: Path, rank: int, *, check: bool) -> Part:
    part: Part = _load(path := _part_path(folder, rank), check=check)
    with _reading(path):
        is_newer = part["format"] > FORMAT_VERSION
    if is_newer:
        raise ValueError(f"{folder} was written by a newer trainmon: upgrade to resume from it")
    return part


def _part_path(folder: Path, rank: int) -> Path:
    return folder / _OURS / f"rank-{rank}.pt"


class _File(io.BufferedWriter):
    """Given a path instead, torch would not say that the disk is full, and could not be stopped."""

    def __init__(self, path: Path, is_given_up: Callable[[], bool]) -> None:
        super().__init__(io.FileIO(path, "w"))
        self._is_given_up = is_given_up

    def write(self, data: Any) -> int:
        if self._is_given_up():
            raise InterruptedError("the run ended first")
        return super().write(data)


def _save(root: Any, path: Path, is_given_up: Callable[[], bool]) -> None:
    with _File(path, is_given_up) as file:
        try:
            torch.save(root, file)
        except RuntimeError as error:  # it stumbles as it closes the archive, and hides the cause
            raise error.__context__ or error from None


def _load(path: Path, *, check: bool) -> Any:
    with _reading(path):
        if check and getattr(torch.serialization, "get_crc32_options", lambda: True)():
            with zipfile.ZipFile(path) as archive:  # torch writes checksums, but never reads them
                if archive.testzip():
                    raise ValueError("its checksum is wrong")
        return torch.load(path, map_location="cpu", weights_only=True)


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    """A file that this process can't get at may be sound, and is no reason to go back."""
    try:
        yield
    except FileNotFoundError:
        raise DamagedError(f"{path.name} is missing") from None
    except pickle.UnpicklingError:
        allowed = "tensors, plain values and the classes given to add_safe_globals"
        raise DamagedError(f"{path.name} holds more than {allowed}") from None
    except Exception as error:
        is_unreachable = isinstance(error, OSError) and error.errno != errno.EINVAL
        if is_unreachable or isinstance(error, MemoryError) or "allocate memory" in str(error):
            raise
        raise DamagedError(f"{path.name} can't be read: {error!s:.200}") from None


def _checksum(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(1 << 24):
            checksum = zlib.crc32(block, checksum)
    return checksum
