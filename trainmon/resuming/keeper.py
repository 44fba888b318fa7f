"""What goes into a run's checkpoints, and how a new process takes it up again."""

from collections.abc import Collection, Iterable, Mapping
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from trainmon.core.events import KeptBest, cause_of
from trainmon.core.intents import Intent
from trainmon.core.state import State
from trainmon.core.status import Checkpoint
from trainmon.guard.finiteness import Finiteness, statistics_of
from trainmon.guard.guard import Guard
from trainmon.loop import resume
from trainmon.loop.dispatcher import Dispatcher
from trainmon.loop.run import Run
from trainmon.resuming import digests, entries, rollback
from trainmon.resuming.buckets import Buckets
from trainmon.resuming.files import RECORDER
from trainmon.resuming.fitting import Found
from trainmon.resuming.marks import Marks, dump_what_can_be
from trainmon.resuming.optimizers import Frozen, Gradients, all_parameters
from trainmon.resuming.other_loaders import OtherLoaders
from trainmon.resuming.replay import INEXACT, Replay
from trainmon.resuming.scores import Scores
from trainmon.resuming.shape import Shape
from trainmon.resuming.store import Store
from trainmon.runtime import loaders, randomness
from trainmon.runtime.checkpoints import Folder
from trainmon.runtime.distributed.peers import RanksLostError

_REPLAY, _GRADIENTS, _BUCKETS = ".replay", ".gradients", ".buckets"


class Keeper:
    """It reads `state` anew for each save, so a script may put another optimizer there."""

    def __init__(
        self,
        run: Run,
        dispatcher: Dispatcher,
        state: Mapping[str, Any],
        folder: Folder,
        guard: Guard | None,
    ) -> None:
        entries.check(state)
        self._run, self._dispatcher, self._state = run, dispatcher, state
        self._store, self.scores = Store(run, folder, state), Scores(run, folder)
        self._folder, self._guard = folder, guard
        self.replay = Replay(state, run.warn)
        self.shape = Shape()
        self.is_exact = False  # it has resumed from a checkpoint that has the random state
        self.is_resized = False  # that was made on another number of ranks
        self.saved_step: int | None = None
        self.marks = Marks(state)
        self._frozen, self._buckets = Frozen({}), Buckets({})
        self._other_loaders, self._stack = OtherLoaders(), ExitStack()

    def open(self) -> None:
        self._dispatcher.saver.callback, self._dispatcher.saver.needs_no_loop = self._save, True
        self._dispatcher.evaluator.listener = self
        self._stack.callback(self._store.close)
        self._store.open()
        self._frozen, self._buckets = Frozen(self._state), Buckets(self._state)
        self._stack.enter_context(self._other_loaders.watching(self._before_any_pass))
        if guard := self._guard:
            state = self._state
            finiteness = Finiteness(lambda: all_parameters(state) + statistics_of(*state.values()))
            guard.are_weights_finite = self._store.are_weights_finite = finiteness.holds
            guard.restore = self._restore
            guard.folders.add(self._folder.path)
        seeds = self.replay.moment(), self.replay.fingerprints()
        if found := self._store.find(load=self._load):
            self._resume(found, *seeds)

    def close(self) -> None:
        """Lets go of the script's objects too."""
        self._stack.close()
        self._state, self.marks = {}, Marks({})
        self._frozen, self._buckets = Frozen({}), Buckets({})
        self.replay = Replay({}, self._run.warn)

    @property
    def has_saved_this_step(self) -> bool:
        return self.saved_step == self._run.position.step

    def has_loader(self) -> bool:
        return any(map(entries.is_loader, self._state.values()))

    def begin_loop(self) -> None:
        self.replay.return_to_present()
        self._other_loaders.begin_loop()

    def prepare_to_save(self) -> None:
        self._store.prepare()

    def begin_epoch(self) -> None:
        self.replay.begin_epoch()
        self.marks.begin_epoch(self._run.clock(), may_be_cut=self.shape.may_be_cut)
        self.mark()

    def mark(self) -> None:
        if self.marks.are_wanted:
            things = self._things()
            self.marks.mark({n: things[n] for n in things if n not in (_GRADIENTS, _BUCKETS)})

    def undo_head(self) -> None:
        self.marks.undo_head(self._store.kept())

    def fingerprints(self, *, with_randomness: bool) -> dict[str, int]:
        def is_random(thing: object) -> bool:
            return randomness.is_generator(thing) or entries.is_loader(thing)

        things = {n: t for n, t in self._state.items() if with_randomness or not is_random(t)}
        found = {n: digests.fingerprint(tree.root) for n, tree in dump_what_can_be(things).items()}
        return found | self.replay.fingerprints() if with_randomness else found

    def reload(self, names: Collection[str]) -> None:
        self._dispatcher.saver.finish()
        if found := self._store.find(only=names):
            self._store.load(found, self._state, names)

    def ask(self, intent: Intent) -> None:
        """Every rank asks at the same point."""
        with self._run.controlling() as control:
            control.hear({intent})

    def ask_to_save_if_best(self) -> bool:
        if is_best := self.scores.sets_record():
            self.ask("save:best")
        return is_best

    def save_aside_if_best(self) -> None:
        """No resume could carry on exactly from here, so `Control` does not count this save."""
        run = self._run
        if not self.scores.sets_record():
            return
        self._dispatcher.saver.finish()
        try:
            with run.pausing("save"):
                path = self._write(is_aside=True)
                path = path.result() if isinstance(path, Future) else path
        except RanksLostError:
            raise
        except Exception as error:
            run.warn(f"the best score's weights could not be saved: {cause_of(error)}")
        else:
            run.outputs.emit(KeptBest(run.position.step, str(path)))

    # What the evaluator tells and asks.

    def before_evaluation(self) -> Iterable[Any]:
        self.marks.begin_evaluation()
        return self.replay.generators().values()

    def on_cut(self) -> None:
        """The unwinding may have skipped the line that swaps the training weights back in."""
        run = self._run
        if run.peers.on_any_rank("end a cut", self.marks.are_trained_weights_changed()):
            run.warn(
                "not saving: an evaluation was cut short, and the model has other weights than "
                "training left in it. If the script swaps them, swap them back in a `finally`"
            )
            with run.controlling() as control:
                control.refuse_saves()

    def before_pass(self, loader: object) -> None:
        self.shape.may_be_cut = True
        self.replay.begin_other_pass(loader)

    def on_scores(self, names: Iterable[str]) -> None:
        self.scores.note(names)
        self.scores.warn_if_goal_is_unseen()
        self.ask_to_save_if_best()

    def _before_any_pass(self, loader: object) -> bool:
        return self.replay.begin_other_pass(loader) and not self._dispatcher.evaluator.current

    def _save(self, step: int) -> Path | Future[Path]:
        self.saved_step = step
        return self._write(is_aside=False)

    def _write(self, *, is_aside: bool) -> Path | Future[Path]:
        run = self._run
        self._buckets.learn_orders()
        is_stray = not self.shape.is_in_pass and self._other_loaders.is_one_in_mid_pass()
        self.shape.has_stray_pass = is_stray
        things = self._things() | {RECORDER: resume.dump(run, self._dispatcher).dump()}
        if not run.position.carries_gradients:
            del things[_GRADIENTS]
        if run.control.evaluations.was_cut:
            things |= self.marks.marked
        with self.replay.at_present():
            return self._store.save(things, self.scores.current(), is_aside=is_aside)

    def _things(self) -> dict[str, Any]:
        return {
            **self._state,
            _REPLAY: self.replay,
            _GRADIENTS: Gradients(self._state),
            _BUCKETS: self._buckets,
            ".frozen": self._frozen,
            ".before_head": self.marks.before_head,
            ".shape": self.shape,
        }

    def _restore(self, before_step: int) -> tuple[Checkpoint, State] | None:
        self.marks.forget()
        return rollback.restore(self._state, self._store, before_step)

    def _load(self, found: Found) -> None:
        run, contents = self._run, found.contents
        with suppress(KeyError, ValueError):  # so that a failure below is in this run's history
            run.id = found.recorder_state().run_id
        self._store.check(found)
        found.recorder_state()  # a damaged one must leave all as it is
        self.is_exact = _REPLAY in contents.entries
        self.is_resized = self.is_exact and contents.ranks != run.peers.size
        things = self._things()
        # A loader's state holds for one way of sharing out the data among ranks.
        stale = {n for n, thing in things.items() if self.is_resized and entries.is_loader(thing)}
        if self.is_exact and not self.is_resized:  # first, in case its backward pass runs hooks
            self._store.load(found, things, {_BUCKETS})
        self._store.load(found, things, contents.entries.keys() - stale - {_BUCKETS})

    def _resume(self, found: Found, seeded: Mapping[str, Any], own: dict[str, int]) -> None:
        """`seeded` and `own` are the generators' states from before the load, and their digests."""
        run, contents = self._run, found.contents
        state = found.recorder_state()
        if self.is_resized:
            self.replay.forget_loader()
            first = run.peers.share(own)
            if run.peers.rank >= contents.ranks:
                self.replay.keep_own_seeds({n: seeded[n] for n in own if own[n] != first.get(n)})
        for thing in self._state.values():
            # The order of a loader with epochs is not known until the loop has set that.
            if loaders.is_loaded(thing) and not loaders.has_epochs(thing):
                self.replay.prime(thing)

        resume.load(run, self._dispatcher, state, found.checkpoint())
        if _GRADIENTS in contents.entries:
            run.position.leftover_step = run.position.step
        if difference := self._difference(found):
            run.warn(INEXACT + difference)

    def _difference(self, found: Found) -> str | None:
        if not self.is_exact:
            return "a `save` callback wrote the checkpoint, so it has no random state"
        if self.shape.is_in_bare_epoch:
            return "the epoch starts over, as its batches do not come from rec.batches()"
        if self.shape.has_stray_pass:
            return "a loader's pass starts over, as its batches do not come from rec.batches()"
        if self.is_resized:
            return (
                f"the number of ranks has gone from {found.contents.ranks} to "
                f"{self._run.peers.size}, so their batches and random numbers differ"
            )
        if not self._buckets.are_restorable:
            return "with these options, DDP rounds the sum of the first gradients in another way"
        return None
