"""Brings the random generators and the loader back to where a checkpoint was made.

A resume in mid-epoch goes through the epoch's beginning again: the top of the loop's body, then
`iter(loader)`, which shuffles and seeds the workers. So the generators are rewound to each of those
moments in turn, and only after the done batches are skipped do they return to the present.
"""

import copy
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

import torch

from trainmon.resuming import digests, entries, trees
from trainmon.resuming.fetches import Fetches
from trainmon.resuming.owned import TRAINING, OwnedGenerators
from trainmon.runtime import jumping, loaders, randomness
from trainmon.runtime.isolation import random_state_kept

T = TypeVar("T")
Moment = dict[str, Any]  # the state of each source of randomness, by its name


INEXACT = "this resume is not bit for bit: "
_OTHER_SPLIT = (
    "the training set is another part of the data than before. Seed the script before it splits "
    "the data, or it may now train on what it has validated on"
)
_OTHER_ORDER = (
    "the epoch's first batch is another than before, so samples may be missed or repeated. The "
    "data or its order depends on something that is not in `state`"
)


class Replay:
    def __init__(self, state: Mapping[str, Any], warn: Callable[[str, str], object]) -> None:
        self._state, self._warn = state, warn
        self._owned = OwnedGenerators()
        self._fetches = Fetches(partial(warn, INEXACT + _OTHER_ORDER, "order"))
        self._is_rewound = False
        self._seed = self._stored_seed = torch.initial_seed()  # they differ in an unseeded script
        self._split: list[str] | None = None
        self._loader: Any = None  # of the training pass under way, or the last
        self._loader_is_remade = False  # for each pass
        self._waiting_loader_state: Any = None  # until the loop comes with the loader
        self._epoch_start: Moment = {}
        self._pass_start: Moment = {}
        self._pass_has_ended = False
        self._present: Moment | None = None  # while the generators are elsewhere
        self._workers_were_warm = False  # at the start of the pass
        self._workers_are_warm = False  # at the checkpoint, until the next pass has begun

    def generators(self) -> dict[str, Any]:
        named = {f"state:{n}": g for n, g in self._state.items() if randomness.is_generator(g)}
        owned = {f"loader:{index}": g for index, g in enumerate(self._owned.of(TRAINING))}
        return randomness.global_generators() | named | owned

    def moment(self) -> Moment:
        return {name: randomness.get_state(g) for name, g in self.generators().items()}

    def go_to(self, moment: Moment) -> None:
        sources = self.generators() | self._parts_in_state()
        for name in moment.keys() & sources.keys():
            if name.startswith("part:"):
                sources[name].load_state_dict(copy.deepcopy(moment[name]))
            else:
                randomness.set_state(sources[name], moment[name])

    def hold_present(self) -> None:
        """Until `return_to_present`, what draws random numbers has done so before the resume."""
        if self._present is None:
            self._present = self.moment()

    def return_to_present(self) -> None:
        if self._present is not None:
            self.go_to(self._present)
            self._owned.return_to_present()
            self.drop_present()

    def drop_present(self) -> None:
        """The loop has taken a step, so wherever the generators are is the present."""
        self._present, self._is_rewound = None, False

    @contextmanager
    def at_present(self) -> Iterator[None]:
        """For what is new, such as a save or an owed evaluation, while the present is on hold."""
        if self._present is None:
            yield
            return
        elsewhere, held, was_rewound = (
            self._with_parts(self.moment()),
            self._present,
            self._is_rewound,
        )
        self.return_to_present()
        try:
            yield
        finally:
            now = self._with_parts(self.moment())
            self._present = {name: now[name] for name in now.keys() & held.keys()}
            self.go_to(elsewhere)
            self._is_rewound = was_rewound

    def begin_epoch(self) -> None:
        self._epoch_start = self.moment()
        self._owned.forget_first_passes()

    def rewind_to_epoch_start(self) -> None:
        self.hold_present()
        self.go_to(self._epoch_start)
        self._is_rewound = True

    def begin_pass(self, loader: object, epoch: int) -> None:
        if self._loader_is_remade:
            self.forget_loader()
        self._take_up(loader, epoch, is_under_way=False)
        if self._workers_are_warm and not self._loader_is_remade:
            self._warm_up(self._loader)
        self._workers_were_warm = loaders.has_warm_workers(self._loader)
        self._workers_are_warm = self._pass_has_ended = False
        self._pass_start = self._with_parts(self.moment())
        self._fetches.begin_pass()

    def end_pass(self) -> None:
        self._pass_has_ended = True

    def begin_other_pass(self, loader: object) -> bool:
        """Returns whether the loader is a DataLoader other than the training pass's own."""
        source = loaders.unwrapped(loader)
        is_training = any(source is part for part in loaders.parts(self._loader))
        if is_training or not isinstance(source, torch.utils.data.DataLoader):
            return False
        role = self._owned.role_of(source)
        if self._owned.was_warm(role):
            self._warm_up(source, is_training=False)
        self._owned.meet(role, source, self._state.values(), is_under_way=False)
        if self._present is None:
            self._owned.note_first_pass(role)
        elif self._is_rewound:
            self._owned.rewind_to_first_pass(role)
        return True

    def follow(self, loader: Iterable[T], replayed: int) -> Iterable[T]:
        return self._fetches.follow(loader, replayed, is_comparable=not self._workers_were_warm)

    @contextmanager
    def rewound_to_pass_start(self, loader: object, epoch: int, *, replays: bool) -> Iterator[None]:
        self._take_up(loader, epoch, is_under_way=True)
        if self._workers_were_warm:
            self._warm_up(self._loader)
        self._present = self._with_parts(self.moment()) if replays else self.moment()
        self._owned.rewind_to_head_end()
        self.go_to({k: v for k, v in self._pass_start.items() if k in self._present})
        self._is_rewound = True
        try:
            yield
        finally:
            self.return_to_present()

    def end_of_pass(self, loader: Iterable[Any], *, replays: bool) -> Iterable[Any]:
        """What is left after a pass's last batch: no data, but a sampler may draw once more."""
        if self._pass_has_ended:
            return ()
        if not replays:
            return iter(loader)
        if self._owned.of(TRAINING) and jumping.can_jump(source := loaders.unwrapped(loader)):
            return jumping.jump(source, len(source))
        return ()

    def prime(self, loader: Any) -> None:
        """Starts a loaded loader's iterator now, since that draws a number a second time."""
        if loaders.is_amid_workers_pass(loader):
            self._warn(f"{INEXACT}random draws inside the loader's workers start afresh", "workers")
        before = self.moment()
        loader.state_dict()
        self.go_to(before)

    def state_dict(self) -> dict[str, Any]:
        loader_state = self._waiting_loader_state
        if self._saves_loader():
            loader_state = loaders.state_of(self._loader)
        return {
            "now": {n: randomness.get_state(g) for n, g in randomness.global_generators().items()},
            "epoch_start": self._epoch_start,
            "pass_start": self._pass_start,
            "pass_has_ended": self._pass_has_ended,
            "seed": self._seed,
            "split": self._split,
            "fetches": self._fetches.state_dict(),
            "owned": self._owned.state_dict(),
            "loader": loader_state,
            "loader_is_remade": self._loader_is_remade,
            "workers_were_warm": self._workers_were_warm,
            "workers_are_warm": self._workers_are_warm or loaders.has_warm_workers(self._loader),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if any(name.startswith("cuda") for name in state["now"]):
            randomness.start_cuda()
        self.go_to(state["now"])
        self._epoch_start, self._pass_start = state["epoch_start"], state["pass_start"]
        self._pass_has_ended = state["pass_has_ended"]
        self._stored_seed, self._split = state["seed"], state["split"]
        self._fetches.load_state_dict(state["fetches"])
        self._owned.load_state_dict(state["owned"])
        self._waiting_loader_state = state["loader"]
        self._loader_is_remade = state["loader_is_remade"]
        self._workers_were_warm = state["workers_were_warm"]
        self._workers_are_warm = state["workers_are_warm"]

    def forget_loader(self) -> None:
        self._waiting_loader_state = self._split = None
        self._fetches.begin_pass()

    def keep_own_seeds(self, seeded: Moment) -> None:
        """A new rank has rank 0's generators, except where the script seeds each rank apart."""
        self.go_to(seeded)
        for moment in (self._epoch_start, self._pass_start):
            for name in seeded:
                moment.pop(name, None)

    def fingerprints(self) -> dict[str, int]:
        return {n: digests.fingerprint(trees.plant(s, n).root) for n, s in self.moment().items()}

    def _take_up(self, loader: object, epoch: int, *, is_under_way: bool) -> None:
        source = loaders.unwrapped(loader)
        if self._loader is not None:
            self._loader_is_remade = source is not self._loader
        self._loader = source
        split, self._split = self._split, _split_of(source)
        if self._seed != self._stored_seed and split not in (None, self._split):
            self._warn(INEXACT + _OTHER_SPLIT, "order")
        self._stored_seed = self._seed
        self._owned.meet(TRAINING, source, self._state.values(), is_under_way=is_under_way)
        waiting, self._waiting_loader_state = self._waiting_loader_state, None
        if waiting is not None and loaders.keeps_own_place(source):
            source.load_state_dict(waiting)
        if loaders.is_loaded(source):
            loaders.set_epoch(loader, epoch)
            self.prime(source)

    def _warm_up(self, loader: Any, *, is_training: bool = True) -> None:
        """Persistent workers draw their seed in the first pass only, ahead of the shuffle's."""
        if not loaders.has_persistent_workers(loader):
            return
        if is_training:
            self._warn(f"{INEXACT}random draws inside persistent workers start afresh", "workers")
        if not loaders.has_warm_workers(loader):
            before = self._with_parts(self.moment())
            with random_state_kept(loader):
                iter(loader)
            self.go_to(before)

    def _saves_loader(self) -> bool:
        is_named = any(thing is self._loader for thing in self._state.values())
        return loaders.keeps_own_place(self._loader) and not is_named

    def _parts_in_state(self) -> dict[str, Any]:
        """A sampler or a dataset with a state, which going through the loader changes."""
        if self._loader is None or loaders.keeps_own_place(self._loader):
            return {}
        parts = {id(part) for part in loaders.parts(self._loader)}
        things = self._state.items()
        return {f"part:{n}": t for n, t in things if id(t) in parts and entries.is_stateful(t)}

    def _with_parts(self, moment: Moment) -> Moment:
        parts = self._parts_in_state().items()
        return moment | {name: copy.deepcopy(part.state_dict()) for name, part in parts}


def _split_of(loader: object) -> list[str]:
    """The first indices of each subset that it draws from."""
    kinds = torch.utils.data.Subset, torch.utils.data.SubsetRandomSampler
    subsets = (part for part in loaders.parts(loader) if isinstance(part, kinds))
    return [str(list(itertools.islice(subset.indices, 32))) for subset in subsets]
