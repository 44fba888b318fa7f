"""What the guard means for a framework's checkpoints: which wait, which stay, which are unfit."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch

from trainmon.core.status import Checkpoint
from trainmon.guard.guard import Guard
from trainmon.guard.signs import Signs
from trainmon.guard.watch import Watch
from trainmon.loop.framework import FrameworkSession
from trainmon.loop.run import Run
from trainmon.resuming.weights import _not_finite


class Safeguard:
    """Under on_divergence="off" it allows every save and spares nothing."""

    def __init__(self, run: Run, session: FrameworkSession, guard: Guard | None) -> None:
        self._run, self._session, self._guard = run, session, guard
        self._paths: dict[Checkpoint, str] = {}
        self._watch = run.watcher if isinstance(run.watcher, Watch) else None
        if self._watch:
            run.watcher = _LocatedWatch(self._watch, self._paths)

    def begin(self, model: torch.nn.Module, folder: str) -> None:
        """Once the run has resumed. Every rank calls it."""
        if self._session.step:  # ranks have to agree on the checkpoint that is spared
            self._session.judge()
        if self._guard:
            self._guard.weights = _Parameters(model, folder)

    def allows_save(self) -> bool:
        """Of one that nobody has requested. Every rank calls this at the same point."""
        if not self._watch:
            return True
        self._session.judge()
        is_held = self._signs.health != "sound" or self.has_stopped_the_run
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
            if not run.watcher or signs.since_step is None or is_settled:
                return None
            return run.watcher.spared_checkpoint

    @property
    def needed(self) -> list[Checkpoint]:
        """The spared checkpoint, and the one that a new doubt would spare."""
        with self._run.lock:
            newest = _located(self._run.control.saves.resumable, self._paths)
            return list(filter(None, (self.spared, newest)))

    def locate(self, step: int, path: str) -> None:
        """Says where a needed checkpoint is now. A resume knows no path, or one before a move."""
        with self._run.lock:
            spared = self._watch.spared_checkpoint if self._watch else None
            known = filter(None, (spared, self._run.control.saves.resumable))
            located = {each: path if each.step == step else self._paths.get(each) for each in known}
            self._paths.clear()
            self._paths.update({each: where for each, where in located.items() if where})

    @property
    def _signs(self) -> Signs:
        with self._run.lock:
            return self._watch.signs if self._watch else Signs()


class _Parameters:
    """The guard's view of the model. A step may ruin the weights before any loss shows it."""

    def __init__(self, model: torch.nn.Module, folder: str) -> None:
        self._model, self.folder = model, Path(folder)
        # One that is not finite from the start, such as a mask, is so by design.
        self._exempt = set(map(id, _not_finite(list(model.parameters()))))

    def are_finite(self) -> bool:
        return not _not_finite([p for p in self._model.parameters() if id(p) not in self._exempt])

    def restore(self, before_step: int) -> None:
        """A framework loads a checkpoint only as training begins, so there is none to be had."""


class _LocatedWatch:
    """The watch as the status sees it, with each checkpoint at its present path."""

    def __init__(self, watch: Watch, paths: dict[Checkpoint, str]) -> None:
        self._watch, self._paths = watch, paths

    def see(self, name: str, steps: Sequence[int], values: list[float]) -> None:
        self._watch.see(name, steps, values)

    @property
    def good_checkpoint(self) -> Checkpoint | None:
        return _located(self._watch.good_checkpoint, self._paths)

    @property
    def spared_checkpoint(self) -> Checkpoint | None:
        return _located(self._watch.spared_checkpoint, self._paths)


def _located(checkpoint: Checkpoint | None, paths: dict[Checkpoint, str]) -> Checkpoint | None:
    return checkpoint and replace(checkpoint, path=paths.get(checkpoint, checkpoint.path))
