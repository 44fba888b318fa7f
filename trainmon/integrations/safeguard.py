"""What the guard means for a framework's checkpoints: which wait, which stay, which are unfit."""

import torch

from trainmon.core.status import Checkpoint
from trainmon.guard.finiteness import Finiteness, statistics_of
from trainmon.guard.guard import Guard
from trainmon.guard.signs import Signs
from trainmon.loop.framework import FrameworkSession
from trainmon.loop.run import Run


class Safeguard:
    """Under on_divergence="off" it allows every save and spares nothing."""

    def __init__(self, run: Run, session: FrameworkSession, guard: Guard | None) -> None:
        self._run, self._session, self._guard = run, session, guard
        self._watch = guard.watch if guard else None

    def begin(self, model: torch.nn.Module) -> None:
        """Once the run has resumed. Every rank calls it."""
        if self._session.step:  # ranks have to agree on the checkpoint that is spared
            self._session.judge()
        if self._guard:
            self._guard.are_weights_finite = Finiteness(
                lambda: [*model.parameters(), *statistics_of(model)]
            ).holds

    def allows_save(self) -> bool:
        """Of one that nobody has requested. Every rank calls this at the same point."""
        if not self._guard:
            return True
        self._session.judge()
        is_last = self._run.position.plan_met  # so no step can make up for a lone overflow
        is_fit = self._guard.is_resumable() if is_last else self._signs.health == "sound"
        is_held = not is_fit or self.has_stopped_the_run
        return not self._session.on_any_rank("hold a save", is_held)

    @property
    def is_resumable(self) -> bool:
        """Whether a resume may pick a checkpoint of this moment."""
        return self._signs.health != "broken" and not self.has_stopped_the_run

    @property
    def has_stopped_the_run(self) -> bool:
        return self._run.control.stop_reason == "diverged"

    @property
    def spared(self) -> Checkpoint | None:
        """The good checkpoint, while there is a doubt. Completing the run settles a mere doubt."""
        run = self._run
        with run.lock:
            signs = self._signs
            is_settled = run.control.stop_reason == "completed" and not signs.has_diverged
            if not self._watch or signs.since_step is None or is_settled:
                return None
            return self._watch.spared_checkpoint

    @property
    def needed(self) -> list[Checkpoint]:
        """The spared checkpoint, and the one that a new doubt would spare."""
        with self._run.lock:
            return list(filter(None, (self.spared, self._run.control.saves.resumable)))

    def locate(self, step: int, path: str) -> None:
        """Says where a needed checkpoint is now. A resume knows no path, or one before a move."""
        with self._run.controlling() as control:
            control.record_moved(step, path)
            if self._watch:
                self._watch.locate(step, path)

    @property
    def _signs(self) -> Signs:
        with self._run.lock:
            return self._watch.signs if self._watch else Signs()
