"""Which scalars describe a checkpoint, and when one of them sets a record."""

from collections.abc import Iterable
from contextlib import suppress

from trainmon.loop.run import Run
from trainmon.runtime.checkpoints import Folder


class Scores:
    """A score is a scalar from an evaluation or from `record()`. It holds for its step alone."""

    def __init__(self, run: Run, folder: Folder) -> None:
        self._run, self._folder = run, folder
        self._steps: dict[str, int] = {}
        self.is_unjudged = False  # the goal has a new score

    def note(self, names: Iterable[str]) -> None:
        goal, run = self._folder.goal, self._run
        for name in run.scalars.names & names:
            self._steps[name] = run.position.step
            self.is_unjudged |= goal is not None and name == goal.name

    def current(self) -> dict[str, float]:
        self._run.read_tensors(wait=True)
        step, numbers = self._run.position.step, self._run.scalars.numbers()
        return {name: n for name, n in numbers.items() if self._steps.get(name, step) == step}

    def sets_record(self) -> bool:
        """Every rank asks at the same point, and rank 0's score decides."""
        goal, peers = self._folder.goal, self._run.peers
        if goal is None:
            return False
        is_new, self.is_unjudged = self.is_unjudged, False
        is_record = False
        if is_new and peers.rank == 0:
            if (score := self.current().get(goal.name)) is None:
                self._run.warn(
                    f"{goal.name!r} came between two steps, where the ranks don't meet, so its "
                    "weights were not saved. Record it inside `with rec.evaluating():`",
                    "late score",
                )
            else:
                is_record = goal.beats(score, self._record(goal.name))
        return peers.share(is_record)

    def warn_if_goal_is_unseen(self) -> None:
        run, goal = self._run, self._folder.goal
        has_scored = run.control.evaluations.count or self._steps
        if not (goal and has_scored and run.peers.rank == 0) or goal.name in run.scalars.names:
            return
        if self._record(goal.name) is None:
            seen = ", ".join(run.scalars.names) or "none"
            run.warn(f"best= names {goal.name!r}, but the scalars are: {seen}", "no score")

    def _record(self, name: str) -> float | None:
        """From the folder, as a record whose save has failed is none."""
        with suppress(OSError):
            if best := self._folder.best():
                return best.scalars[name]
        return None
