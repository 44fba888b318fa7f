"""Has all ranks begin and end a profile together, while one of them records it."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any

from trainmon.core.events import Profiled
from trainmon.core.intents import Intents
from trainmon.core.requests import Operator, Profile
from trainmon.loop.run import Run
from trainmon.profiling.compiled_calls import CompiledCalls
from trainmon.runtime.distributed.peers import RanksLostError

if TYPE_CHECKING:
    from trainmon.profiling.capture import Capture

_UNDER_WAY = "another profile is under way"
_IN_A_HURRY = "given up, as the run is saving and stopping"
_IN_A_COMPILED_CALL = (
    "the loop is still in a compiled function that was called during the last profile, and torch "
    "could crash: ask again once it has returned"
)


class ProfileError(Exception):
    """Its text is the request's error."""


@dataclass(frozen=True)
class _Window:
    """The steps of one profile, counted as `Run.steps_here` does. It is the same on every rank."""

    rank: int
    first: int
    last: int


class Profiler:
    """The extension that answers the intents `profile` and `profile:end`.

    While `Run.is_profiled`, no step takes the fast path. So all ranks come here at the same
    boundaries, and each sees by itself where the profile ends.
    """

    def __init__(self, run: Run) -> None:
        self._run = run
        self._window: _Window | None = None
        self._requests: list[str] = []  # on rank 0
        self._capture: Capture | None = None  # on the profiled rank
        self._calls = CompiledCalls()

    def __call__(self, run: Run, intents: Intents) -> Intents | None:
        self._calls.forget_returned()
        if not (self._window or "profile" in intents):
            return None
        try:
            if self._window and self._is_over(self._window, intents):
                with self._pausing():
                    self._end(self._window.last - self._window.first)
            if "profile" in intents:
                self._answer(is_busy=run.is_profiled)
        except RanksLostError as error:  # the next save or stop will say so too
            self._settle({"error": str(error)})
        if not self._window:
            run.is_profiled = False
        return {"profile:end"} if self._has_stopped_early else None

    def close(self) -> None:
        """Leaves torch as it was. Stopping its profiler takes time, so this follows any save."""
        capture, self._capture, self._calls = self._capture, None, CompiledCalls()
        if capture:
            capture.discard()

    @property
    def _current(self) -> "Capture | None":
        """Not one that is left over from an earlier profile."""
        is_mine = self._window is not None and self._window.rank == self._run.peers.rank
        return self._capture if is_mine else None

    @property
    def _has_stopped_early(self) -> bool:
        return self._current is not None and self._current.has_stopped

    def _is_over(self, window: _Window, intents: Intents) -> bool:
        run = self._run
        if self._current:
            self._current.look()
        is_cut = "profile:end" in intents or (run.peers.size == 1 and self._has_stopped_early)
        return run.steps_here >= window.last or "judge:last" in intents or is_cut

    def _answer(self, *, is_busy: bool) -> None:
        """Equal requests that come together get one profile."""
        run, requests = self._run, self._run.requests
        ids = requests.start("profile", run.position.step)
        if is_busy or run.control.stop_reason:  # after a stop, other ranks may have left
            requests.finish(ids, error=_UNDER_WAY if is_busy else "training has ended")
            return
        order = requests.parameters(ids[:1])
        self._requests = [id_ for id_ in ids if requests.parameters([id_]) == order]
        requests.finish([id_ for id_ in ids if id_ not in self._requests], error=_UNDER_WAY)
        with self._pausing():
            if order := run.peers.share(order):
                self._begin(_Window(order["rank"], run.steps_here, run.steps_here + order["steps"]))

    def _begin(self, window: _Window) -> None:
        run, outcome = self._run, dict[str, Any]()
        if window.rank >= (size := run.peers.size):
            ranks = "only rank 0" if size == 1 else f"ranks 0 to {size - 1}"
            self._settle({"error": f"there is no rank {window.rank}: the run has {ranks}"})
            return
        is_in_a_hurry = self._meet()[1]
        if window.rank == run.peers.rank:
            with self._noting_failure(outcome):
                if is_in_a_hurry:
                    raise ProfileError(_IN_A_HURRY)
                if self._calls.left_open:
                    raise ProfileError(_IN_A_COMPILED_CALL)
                from trainmon.profiling.capture import Capture  # it loads torch's profiler

                self.close()
                self._capture = Capture(run)
                self._calls.begin_profile()
        if outcome := self._tell_all(outcome):
            self._settle(outcome)
        else:
            self._window, run.is_profiled = window, True

    def _end(self, steps_wanted: int) -> None:
        outcome: dict[str, Any] = {}
        if capture := self._current:
            self._calls.end_profile()
            with self._noting_failure(outcome):
                capture.halt()
                self._keep_ranks_waiting()
                path, profile = capture.export(steps_wanted, self._keep_ranks_waiting)
                outcome |= {"path": str(path), "profile": asdict(profile)}
        while self._meet()[0]:
            pass
        self._settle(self._tell_all(outcome) or {"error": "the profiled rank has left"})

    def _keep_ranks_waiting(self) -> None:
        if self._meet(is_exporting=True)[1]:
            raise ProfileError(_IN_A_HURRY)

    def _meet(self, *, is_exporting: bool = False) -> list[int]:
        """Whether any rank is exporting, and whether any has to save and go.

        The ranks meet many times in one export, so that none takes its wait for a stall.
        """
        run = self._run
        own = [is_exporting, run.control.is_urgent(run.clock())]
        answer = run.peers.maximum("take a profile", own)
        run.timeline.marked = run.clock()
        return answer

    def _tell_all(self, outcome: dict[str, Any]) -> dict[str, Any]:
        """Only the profiled rank has one."""
        told = self._run.peers.union("tell of a profile", {json.dumps(outcome)} - {"{}"})
        return dict(json.loads(next(iter(told), "{}")))

    def _settle(self, outcome: dict[str, Any]) -> None:
        run, ids = self._run, self._requests
        self._window, self._requests = None, []
        if "error" in outcome:
            if self._capture:
                self._capture.halt()
            run.requests.finish(ids, error=outcome["error"])
        elif ids:
            operators = tuple(Operator(**row) for row in outcome["profile"].pop("operators"))
            profile = Profile(**outcome["profile"], operators=operators)
            run.requests.finish(ids, path=outcome["path"], profile=profile)
            rank = profile.rank if run.peers.size > 1 else None
            run.outputs.emit(Profiled(profile.steps, rank, outcome["path"]))

    @contextmanager
    def _noting_failure(self, outcome: dict[str, Any]) -> Iterator[None]:
        try:
            yield
        except RanksLostError:
            raise
        except ProfileError as error:
            outcome["error"] = str(error)
        except Exception as error:
            outcome["error"] = self._run.cause_of(error)

    @contextmanager
    def _pausing(self) -> Iterator[None]:
        """Unlike `Run.pausing`, it teaches the ETA and the watchdog nothing."""
        run, outer = self._run, self._run.timeline.pause
        run.switch("other")
        try:
            yield
        finally:
            run.switch(outer, may_recur=False)
