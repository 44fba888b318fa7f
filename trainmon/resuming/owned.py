"""The generators that loaders own. They come to light only when the loop draws from a loader."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any
from weakref import WeakValueDictionary

from trainmon.resuming import digests, trees
from trainmon.runtime import loaders, randomness

TRAINING = "training"
_MAX_ROLES = 64  # a script may make ever new loaders


@dataclass
class _Seen:
    generator: Any
    origin: int  # the fingerprint of its state as the script made it
    is_seeded_anew: bool = False  # each pass finds it in that state again


class OwnedGenerators:
    """Each loader has a role, by which a resumed run finds the states of its generators.

    A state is put back only into a generator that the script has made as it did before. One that
    it seeds for each epoch has nothing to carry over.
    """

    def __init__(self) -> None:
        self._seen: dict[str, list[_Seen]] = {}
        self._waiting: dict[str, list[dict[str, Any]]] = {}  # stored, and their loader is to come
        self._loaders: WeakValueDictionary[str, Any] = WeakValueDictionary()
        self._warm: list[str] = []
        self._at_head_end: dict[str, list[Any]] = {}
        self._at_first_pass: dict[str, list[Any]] = {}  # the states as each role began this epoch
        self._present: dict[str, list[Any]] = {}  # of those that are rewound to then

    def of(self, role: str) -> list[Any]:
        return [seen.generator for seen in self._seen.get(role, ())]

    def role_of(self, loader: Any) -> str:
        """For a DataLoader. Its own len() is not asked, as a sampler's may shuffle."""
        generators = randomness.generators_of(loader)
        seeds = [each.initial_seed() for each in generators if hasattr(each, "initial_seed")]
        items = loaders.declared_length(loader.dataset) if loaders.is_map_style(loader) else None
        role = f"{items} items, {loaders.declared_batch_size(loader)} a batch, seeds {seeds}"
        while self._loaders.setdefault(role, loader) is not loader:
            role += ", another"
        return role

    def was_warm(self, role: str) -> bool:
        """Whether its loader kept persistent workers at the checkpoint. A remade one does not."""
        return role in self._waiting and role in self._warm

    def meet(self, role: str, loader: object, named: Iterable[Any], *, is_under_way: bool) -> None:
        """A pass that `is_under_way` gets its states back, however the script has seeded them."""
        known = {id(seen.generator): seen for each in self._seen.values() for seen in each}
        earlier, stored = self._seen.pop(role, []), self._waiting.pop(role, [])
        others = set(map(id, named))
        self._seen[role] = []
        for index, generator in enumerate(randomness.generators_of(loader)):
            now = digests.fingerprint(trees.plant(randomness.get_state(generator), role).root)
            seen = known.get(id(generator)) or _Seen(generator, now)
            if index < len(earlier):
                seen.is_seeded_anew = earlier[index].origin == now
            elif index < len(stored) and id(generator) not in known.keys() | others:
                origin, seen.is_seeded_anew = (
                    stored[index]["origin"],
                    stored[index]["is_seeded_anew"],
                )
                if is_under_way or (origin == now and not seen.is_seeded_anew):
                    randomness.set_state(generator, stored[index]["state"])
                    seen.origin = origin
            self._seen[role].append(seen)
        for roles in (self._seen, self._waiting, self._at_first_pass):
            for oldest in [each for each in roles if each != TRAINING][:-_MAX_ROLES]:
                del roles[oldest]

    def note_first_pass(self, role: str) -> None:
        if role not in self._at_first_pass:
            self._at_first_pass[role] = self._get(role)

    def forget_first_passes(self) -> None:
        self._at_first_pass = {}

    def rewind_to_first_pass(self, role: str) -> None:
        """For a loader that a resume goes through again, such as one inside a chain."""
        if role in self._at_first_pass and role not in self._present:
            self._present[role] = self._get(role)
            self._set(role, self._at_first_pass[role])

    def return_to_present(self) -> None:
        self._at_head_end = {role: self._get(role) for role in self._present}
        while self._present:
            self._set(*self._present.popitem())

    def rewind_to_head_end(self) -> None:
        """zip() begins its loaders' passes in the head, but they shuffle at their first batch."""
        self._present = {role: self._get(role) for role in self._at_head_end}
        while self._at_head_end:
            self._set(*self._at_head_end.popitem())

    def state_dict(self) -> dict[str, Any]:
        seen = {role: list(map(_dump, each)) for role, each in self._seen.items()}
        warm = [role for role, loader in self._loaders.items() if loaders.has_warm_workers(loader)]
        warm += filter(self.was_warm, self._warm)
        return {"roles": self._waiting | seen, "at_first_pass": self._at_first_pass, "warm": warm}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._waiting, self._at_first_pass = state["roles"], state["at_first_pass"]
        self._warm = state["warm"]

    def _get(self, role: str) -> list[Any]:
        return list(map(randomness.get_state, self.of(role)))

    def _set(self, role: str, states: list[Any]) -> None:
        for generator, state in zip(self.of(role), states, strict=False):
            randomness.set_state(generator, state)


def _dump(seen: _Seen) -> dict[str, Any]:
    state = randomness.get_state(seen.generator)
    return {"origin": seen.origin, "is_seeded_anew": seen.is_seeded_anew, "state": state}
