"""Tells the passes that feed training from those that evaluate, by what follows their batches.

A pass is undecided at first, and its time is a pause. If a backward pass or a step follows, the
pass is training, and that pause was part of the step. If only more batches do, it evaluates.
"""

import sys
import time
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

from trainmon.launcher.watch import Watch
from trainmon.runtime import loaders

if TYPE_CHECKING:
    from trainmon.launcher.session import Session

_REMEMBERED = 8  # undecided passes, as a script may open any number between two steps
READ_AHEAD = 2  # batches that a training loop often draws before it uses the first


class Feed:
    """One pass of a DataLoader. It does not hold the loader, whose workers end when that does."""

    def __init__(self, loader: Any, waited_seconds: float) -> None:
        self.loader_id = id(loader)
        # Under these names, it stands in for the loader.
        self.num_workers, self.persistent_workers = loader.num_workers, loader.persistent_workers
        # The `len()` of a stream, or of the script's own sampler, may have side effects.
        is_plain = loaders.is_map_style(loader) and not loaders.may_guess_length(loader)
        self.length = loaders.declared_length(loader) if is_plain else None
        self.batch_size = loaders.declared_batch_size(loader)
        self.is_training = False
        self.has_gradients = True  # they were enabled at each fetch
        self.drawn = 0
        # Since the last work of the loop's.
        self.unused, self.samples, self.waited_seconds = 0, 0, waited_seconds

    def add(self, batch: Any) -> None:
        """Its samples are the length of its first tensor, if the first batch bore that out."""
        if self.batch_size:
            size = loaders.batch_size(batch)
            if not self.drawn and size != self.batch_size:
                self.batch_size = None
            self.samples += size or 0
        self.drawn += 1
        self.unused += 1


class Feeds:
    def __init__(self, watch: Watch) -> None:
        self._watch = watch
        self._open = WeakKeyDictionary[Any, Feed]()
        self._main: Feed | None = None  # whose passes are the epochs
        self._undecided: list[Feed] = []  # drawn from since the last work, the latest last
        self._fetch_began = 0.0

    def begin_opening(self) -> None:
        if session := self._watch.session:
            session.pause()

    def open(self, loader: Any, iterator: Any, began: float) -> None:
        self._open[iterator] = Feed(loader, time.monotonic() - began)

    def begin_fetch(self, iterator: Any) -> None:
        self._fetch_began = time.monotonic()
        if (feed := self._open.get(iterator)) and (session := self._watch.session):
            if feed.is_training:
                session.begin_fetch()
            elif feed.unused < READ_AHEAD or feed.drawn == feed.length == READ_AHEAD:
                session.stay_paused()
            else:
                session.evaluate()

    def end_fetch(self, iterator: Any, batch: Any) -> None:
        if (feed := self._open.get(iterator)) is None:
            return
        feed.add(batch)
        if not feed.is_training:
            feed.waited_seconds += time.monotonic() - self._fetch_began
            feed.has_gradients &= sys.modules["torch"].is_grad_enabled()
            if self._undecided[-1:] != [feed]:
                others = [other for other in self._undecided if other is not feed]
                self._undecided = [*others, feed][-_REMEMBERED:]
        elif session := self._watch.session:
            session.end_fetch(batches=int(feed is self._main))

    def fail_fetch(self, iterator: Any, is_the_end: bool) -> None:
        feed = self._open.pop(iterator, None) if is_the_end else self._open.get(iterator)
        if feed and (session := self._watch.session):
            session.end_fetch(batches=0)
            if is_the_end and feed is self._main:
                session.end_pass()
            elif is_the_end and not feed.is_training:
                session.pause()

    def note_work(self, session: "Session") -> None:
        """A backward pass or an optimizer's step begins."""
        if not (self._undecided or session.is_paused):
            return
        undecided, self._undecided = self._undecided, []
        latest = undecided[-1] if undecided else None
        used = [feed for feed in undecided if self._is_used(feed, feed is latest)]
        training = [feed for feed in used if feed in self._open.values()]
        new_main = self._new_main(training)
        waited_seconds = sum(feed.waited_seconds for feed in used)
        session.resume(waited_seconds, was_work=latest in used, new_epoch=new_main)
        self._main = new_main or self._main
        for feed in undecided:
            feed.is_training = feed in training
            feed.unused, feed.waited_seconds = 0, 0.0

    def take_samples(self) -> int | None:
        if not (self._main and self._main.batch_size):
            return None
        samples, self._main.samples = self._main.samples, 0
        return samples or None

    def _is_used(self, feed: Feed, is_latest: bool) -> bool:
        """A loop may draw all of a step's micro-batches at once."""
        could_be_main = is_latest and feed.has_gradients and feed in self._open.values()
        return feed.unused <= READ_AHEAD or (could_be_main and self._is_main_over(feed))

    def _new_main(self, training: list[Feed]) -> Feed | None:
        """The last epoch's loader leads, or else the latest: an earlier one may be a mere peek."""
        fit = [feed for feed in reversed(training) if self._is_main_over(feed)]
        again = [feed for feed in fit if self._main and feed.loader_id == self._main.loader_id]
        return next(iter(again or fit), None)

    def _is_main_over(self, new: Feed) -> bool:
        main = self._main
        return not main or main.loader_id == new.loader_id or main not in self._open.values()
