"""The generators that loaders own. They come to light only when the loop draws from a loader."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from trainmon.resuming import digests, trees
from trainmon.runtime import randomness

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
        self._at_first_pass: dict[str, list[Any]] = {}  # the states as each role began this epoch
        self._present: dict[str, list[Any]] = {}  # of those that are rewound to then

    def of(self, role: str) -> list[Any]:
        return [seen.generator for seen in self._seen.get(role, ())]

    def is_waiting(self, role: str) -> bool:
        return role in self._waiting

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
            self._at_first_pass[role] = list(map(randomness.get_state, self.of(role)))

    def forget_first_passes(self) -> None:
        self._at_first_pass = {}

    def rewind_to_first_pass(self, role: str) -> None:
        """For a loader that a resume goes through again, such as one inside a chain."""
        if role in self._at_first_pass and role not in self._present:
            self._present[role] = list(map(randomness.get_state, self.of(role)))
            self._set(role, self._at_first_pass[role])

    def return_to_present(self) -> None:
        while self._present:
            self._set(*self._present.popitem())

    def state_dict(self) -> dict[str, Any]:
        seen = {role: list(map(_dump, each)) for role, each in self._seen.items()}
        return {"roles": self._waiting | seen, "at_first_pass": self._at_first_pass}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._waiting, self._at_first_pass = state["roles"], state["at_first_pass"]

    def _set(self, role: str, states: list[Any]) -> None:
        for generator, state in zip(self.of(role), states, strict=False):
            randomness.set_state(generator, state)


def _dump(seen: _Seen) -> dict[str, Any]:
    state = randomness.get_state(seen.generator)
    return {"origin": seen.origin, "is_seeded_anew": seen.is_seeded_anew, "state": state}
