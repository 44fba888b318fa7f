"""What a rank has in common with the others. That is written once, and no rank loses its own."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from trainmon.resuming import digests, trees
from trainmon.resuming.trees import Tree
from trainmon.runtime.distributed.peers import Peers


class Sharing(NamedTuple):
    sharded: frozenset[str]  # entries that are so on any rank
    # Those of them whose tensors are others on each mesh, as on the stages of a pipeline.
    split: frozenset[str]
    as_on_rank_0: dict[str, list[Any] | None]  # the keys of each entry, or None for all of it


def compare(dumped: Mapping[str, Tree], peers: Peers) -> Sharing:
    shards = {name: trees.shards(tree.root) for name, tree in dumped.items()}
    sharded = peers.union("find what is sharded", {name for name in shards if shards[name]})
    if peers.size == 1:
        return Sharing(sharded, frozenset(), {})
    split = _find_split({name: shards.get(name, []) for name in sharded}, peers)

    own = {name: _checksum_items(tree.root) for name, tree in dumped.items() if name not in split}
    first = peers.share({name: list(items.values()) for name, items in own.items()})
    same: dict[str, list[Any] | None] = {}
    for name, items in own.items() if peers.rank else ():
        known = set(theirs := first.get(name, []))
        keys = [key for key, checksum in items.items() if checksum in known]
        same[name] = None if theirs == list(items.values()) else keys
    return Sharing(sharded, split, same)


def _find_split(shards: Mapping[str, list[Any]], peers: Peers) -> frozenset[str]:
    """torch.distributed.checkpoint takes one name at one place of two meshes for a replica."""
    own = set()
    for name, tensors in shards.items():
        if narrow := [tensor for tensor in tensors if tensor.device_mesh.size() < peers.size]:
            places = sorted({tuple(tensor.device_mesh.get_coordinate() or ()) for tensor in narrow})
            own.add(f"{name}/{places}/{digests.checksum([tensor.to_local() for tensor in narrow])}")
    places_seen = [claim.rpartition("/")[0] for claim in peers.union("compare shards", own)]
    return frozenset(p.partition("/")[0] for p in places_seen if places_seen.count(p) > 1)


def _checksum_items(root: Any) -> dict[Any, int]:
    if not isinstance(root, dict):
        return {None: digests.checksum(root)}
    return {key: digests.checksum((key, item)) for key, item in root.items()}
