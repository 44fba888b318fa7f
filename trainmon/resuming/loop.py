"""A plain loop whose recorder has `state`.

A resume begins at the top of an iteration, but a save happens inside `step()`. So this loop looks
whether the iteration's tail, its code after `step()`, changes the state. If it does, that step is
saved again, and from then on saves and stops wait for the tail's end.
"""

from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any, Literal, TypeVar

from trainmon.core.actions import Due
from trainmon.guard.guard import Guard
from trainmon.loop.dispatcher import Dispatcher
from trainmon.loop.evaluator import CutShort
from trainmon.loop.passes import Pass
from trainmon.loop.plain import PlainLoop
from trainmon.loop.run import Run
from trainmon.loop.saver import Saving
from trainmon.loop.skipping import Skip
from trainmon.resuming.keeper import Keeper
from trainmon.runtime import loaders
from trainmon.runtime.checkpoints import Folder

T = TypeVar("T")

_CUT = "the evaluation that was cut short"


class ResumingLoop(PlainLoop):
    def __init__(
        self,
        run: Run,
        dispatcher: Dispatcher,
        state: Mapping[str, Any],
        folder: Folder,
        guard: Guard | None,
    ) -> None:
        super().__init__(run, dispatcher)
        self._keeper = Keeper(run, dispatcher, state, folder, guard)
        self._stack = ExitStack()
        self._body: tuple[int, int] | None = None  # the step and the passes begun at its start
        self._open_pass = 0  # its number
        self._yielded_step: int | None = None  # by steps()
        self._evaluated_in = "elsewhere"  # the place of the loop's last own evaluation
        self._is_in_tail = False  # of a step that left the fast path
        self._before_tail: tuple[int, dict[str, int]] | None = None  # the step and the state
        self._before_head: dict[str, int] | None = None  # of the epoch that was resumed

    def open(self) -> None:
        self._stack.enter_context(self._run.signals.catching_interrupt())
        self._stack.callback(self._keeper.close)
        self._keeper.open()

    def start(self, *, weights_are_loaded: bool) -> None:
        run, keeper = self._run, self._keeper
        run.signals.holds_interrupt = True
        if run.schedule.evaluate.every and "evaluate" not in run.callbacks:
            keeper.shape.has_tail = True  # the loop answers `Due.evaluate` there
        super().start(weights_are_loaded=weights_are_loaded and not keeper.shape.uses_steps)
        if keeper.is_exact:  # what comes before the loop has drawn its numbers once already
            keeper.replay.hold_present()

    def finish(self, *, was_cut: bool) -> None:
        super().finish(was_cut=was_cut)
        self._keeper.scores.warn_if_goal_is_unseen()
        self._run.signals.release_interrupt()

    def close(self) -> None:
        self._stack.close()

    def epochs(self) -> Iterator[int]:
        self._keeper.begin_loop()
        for epoch in super().epochs():
            self._begin_body()
            yield epoch
            self._end_body()
        self._end_if_stopped()

    def steps(self) -> Iterator[int]:
        self._keeper.begin_loop()
        self._keeper.shape.uses_steps = True
        try:
            for self._yielded_step in super().steps():
                yield self._yielded_step
                if self._is_in_tail:
                    self._end_tail()
        finally:
            self._yielded_step = None
        self._end_if_stopped()

    def batches(self, loader: Iterable[T], *, skip: Skip) -> Iterator[T]:
        self._end_head()
        is_innermost = self._yielded_step is None
        self._open_pass = number = self._passes.begun + 1
        try:
            for batch in super().batches(loader, skip=skip):
                yield batch
                if self._is_in_tail and is_innermost:
                    self._end_tail()
        finally:
            if self._open_pass == number:  # an abandoned pass may be collected much later
                self._open_pass = 0
        self._after_pass()

    def after_step(self, now: float) -> Due:
        run, keeper, position = self._run, self._keeper, self._run.position
        keeper.replay.drop_present()
        keeper.marks.forget()
        is_bare = keeper.shape.is_in_bare_epoch = self._is_in_bare_epoch
        keeper.shape.is_in_pass = bool(self._open_pass)
        is_iterating = bool(self._open_pass) or self._yielded_step is not None
        is_first_of_body = self._body is not None and position.step == self._body[0] + 1
        is_whole_epoch = is_bare and is_first_of_body and position.steps_per_epoch() in (None, 1)
        run.control.defer_to_tail(is_whole_epoch or (is_iterating and keeper.shape.has_tail))
        due = super().after_step(now)
        if run.steps_here == 1 and not due.stop:
            keeper.prepare_to_save()
        if is_iterating:
            self._is_in_tail = True
            if keeper.has_saved_this_step or (run.steps_here == 1 and not keeper.shape.has_tail):
                self._watch_tail()
        elif due.stop and not is_whole_epoch:
            self._end_if_stopped()
        elif position.is_drained:
            keeper.mark()
        return due

    def record(self, scalars: Mapping[str, Any]) -> None:
        super().record(scalars)
        self._keeper.scores.note(scalars)
        if self._run.peers.size == 1 and self._run.is_between_actions:
            self._save_if_best()

    def own_save(self) -> AbstractContextManager[Saving]:
        raise RuntimeError(
            "saving() is for a loop that saves by itself. With `state`, call request_checkpoint()"
        )

    @contextmanager
    def own_evaluation(self) -> Iterator[None]:
        is_outermost = self._dispatcher.evaluator.current is None
        is_owed, self._evaluated_in = self._run.control.due.evaluate, self._place
        moment = self._keeper.replay.at_present() if is_owed else nullcontext()
        try:
            with moment, super().own_evaluation():
                yield
        except CutShort:
            self._keeper.marks.leave_cut_evaluation()
            raise
        if is_outermost:
            self._save_if_best()

    @property
    def _is_in_bare_epoch(self) -> bool:
        """Whether the epoch's body has done without `batches()` so far."""
        return self._body is not None and self._body[1] == self._passes.begun

    @property
    def _place(self) -> Literal["after the pass", "tail", "elsewhere"]:
        if self._body and self._run.position.is_drained:
            return "after the pass"
        position, began = self._run.position, self._yielded_step
        if self._open_pass and began is None:
            return "tail" if position.is_between_steps else "elsewhere"
        began = self._body[0] if began is None and self._body else began
        return "tail" if began is not None and position.step > began else "elsewhere"

    @property
    def _resumes_in_mid_epoch(self) -> bool:
        run, position = self._run, self._run.position
        is_first = self._keeper.is_exact and not (self._passes.begun or run.steps_here)
        return is_first and bool(position.batches or position.pass_is_over)

    def _begin_body(self) -> None:
        run, keeper = self._run, self._keeper
        self._body = run.position.step, self._passes.begun
        if not self._resumes_in_mid_epoch:
            keeper.begin_epoch()
            return
        keeper.replay.rewind_to_epoch_start()
        if not run.control.due.evaluate:  # or the head has new work to do, which must stand
            self._before_head = keeper.fingerprints(with_randomness=False)
            keeper.undo_head()

    def _end_head(self) -> None:
        """The head is the body's code before the pass. A resumed epoch has had it once already."""
        run, keeper = self._run, self._keeper
        if self._is_in_bare_epoch and not self._resumes_in_mid_epoch:
            keeper.marks.note_head()
        keeper.marks.forget()
        keeper.replay.return_to_present()
        before, self._before_head = self._before_head, None
        if before is not None:
            now = keeper.fingerprints(with_randomness=False)
            own = {name for name in before if before[name] != now.get(name)}
            if changed := run.peers.union("begin the resumed pass", own):
                keeper.reload(changed)
        elif not (self._body or self._is_in_tail) and self._tail_has_changed_state():
            run.warn(
                "a resume from the last checkpoint would skip what the loop did between two "
                "passes. With `for epoch in rec.epochs()`, a save waits for that",
                "between passes",
            )

    def _after_pass(self) -> None:
        keeper = self._keeper
        if self._run.control.stop_reason:
            self._end_if_stopped()
        elif self._body:
            keeper.replay.end_pass()
            keeper.mark()
        elif keeper.has_saved_this_step and self._yielded_step is None:
            self._watch_tail()

    def _end_body(self) -> None:
        keeper = self._keeper
        is_saved_too_soon = self._is_in_bare_epoch and keeper.has_saved_this_step
        has_stepped = self._body is not None and self._run.position.step > self._body[0]
        self._body, self._open_pass, self._is_in_tail, self._before_tail = None, 0, False, None
        keeper.marks.forget()
        if not self._run.control.stop_reason:
            keeper.shape.is_in_bare_epoch = False
            if is_saved_too_soon and has_stepped:
                keeper.ask("save:again")
            keeper.ask_to_save_if_best()

    def _end_tail(self) -> None:
        self._is_in_tail = False
        first_step = self._before_tail[0] if self._before_tail else 0
        if self._tail_has_changed_state():
            self._keeper.shape.has_tail = True
            if (self._keeper.saved_step or 0) >= first_step:
                self._keeper.ask("save:again")
        if self._run.control.has_save_or_stop_due:  # or the next step could not take the fast path
            self._dispatcher.cross("tail_end")

    def _watch_tail(self) -> None:
        """An iteration may have several steps, and then its tail begins at the first."""
        self._before_tail = self._before_tail or self._state_now()

    def _state_now(self) -> tuple[int, dict[str, int]]:
        return self._run.position.step, self._keeper.fingerprints(with_randomness=True)

    def _tail_has_changed_state(self) -> bool:
        before, self._before_tail = self._before_tail, None
        if before is None:
            return False
        has_changed = before != self._state_now()
        return self._run.peers.on_any_rank("end an iteration", has_changed)

    def _end_if_stopped(self) -> None:
        """The code after the loop finds the last checkpoint complete."""
        if self._run.control.stop_reason:
            self._dispatcher.cross("tail_end")
            self._dispatcher.saver.finish()
            self._run.signals.release_interrupt()

    def _save_if_best(self) -> None:
        """For the loop's own score. Where a step would come before the next save, it can't wait."""
        place = self._place
        if place == "elsewhere" or self._run.control.stop_reason:
            self._keeper.save_aside_if_best()
        elif self._keeper.ask_to_save_if_best():
            self._is_in_tail = place == "tail"

    def _after_cut(self) -> None:
        run, marks = self._run, self._keeper.marks
        self._keeper.on_cut()
        if marks.are_trained_weights_changed():
            return
        difference = None
        if marks.marked and (names := marks.changed_weights()):
            difference = f"repeats what the loop did to {names[0]!r} before {_CUT}"
        elif self._evaluated_in == "after the pass" and not marks.marked:
            difference = f"repeats what the loop did between the pass and {_CUT}"
        elif self._evaluated_in == "tail" and not run.control.owed().evaluations:
            difference = f"skips {_CUT}, unlike an `evaluate` callback, and the code after it"
        if difference:
            run.warn(f"the resume will not be bit for bit: it {difference}")

    def _open(self, loader: Iterable[T], this: Pass, *, skip: Skip) -> Iterable[T]:
        replay, position = self._keeper.replay, self._run.position
        is_spent = this.before.pass_is_over
        if not (this.is_resumed and self._keeper.is_exact and (position.batches or is_spent)):
            replay.begin_pass(loader, position.epoch)
            return super()._open(loader, this, skip=skip)
        replays = bool(skip) and not self._has_own_place(loader)
        with replay.rewound_to_pass_start(loader, position.epoch, replays=replays):
            source = iter(super()._open(loader, this, skip=skip))
            end = replay.end_of_pass(loader, replays=replays) if is_spent and skip else ()
        deque(end, maxlen=0)
        return source

    def _from_the_start(self, loader: Iterable[T], *, replayed: int) -> Iterable[T]:
        return self._keeper.replay.follow(loader, replayed)

    def _has_own_place(self, loader: object) -> bool:
        keeper, source = self._keeper, loaders.unwrapped(loader)
        if not keeper.is_exact:
            return super()._has_own_place(loader)
        hides_one = isinstance(source, Iterator) and keeper.has_loader()
        return (hides_one or loaders.keeps_own_place(source)) and not keeper.is_resized

    def _reshuffles(self, loader: object) -> bool:
        return not self._keeper.is_exact and super()._reshuffles(loader)
