"""Holds a ModelCheckpoint's saves while the run is not finite, and makes up for them afterwards.

A save is held before ModelCheckpoint chooses a name or ranks a score, so its books stay true.
"""

from collections.abc import Callable
from typing import Any

from trainmon.integrations.attachment import Attachment, Method


class HeldSaver:
    def __init__(
        self, attachment: Attachment[Any], saver: Any, allows_save: Callable[[], bool]
    ) -> None:
        self._saver, self._allows_save = saver, allows_save
        self._held_at: int | None = None  # the step of the last save that was held
        self._has_saved = attachment.need(saver, "_should_skip_saving_checkpoint")
        self._metrics = attachment.need(saver, "_monitor_candidates")
        self._save_top_k = attachment.need(saver, "_save_topk_checkpoint")
        self._save_last = attachment.need(saver, "_save_last_checkpoint")
        if saver.save_top_k:
            attachment.wrap(saver, "_save_topk_checkpoint", self._hold)
        if saver.save_last:
            attachment.wrap(saver, "_save_last_checkpoint", self._hold)

    def catch_up(self, trainer: Any, step_before: int) -> None:
        """After each batch that has taken a step."""
        if self._held_at is None or self._held_at > step_before or not self._allows_save():
            return
        # A score may stand for the weights of the next step, but for no later ones.
        may_rank = self._saver.monitor is None or self._held_at == step_before
        self._held_at = None
        if not self._has_saved(trainer):
            metrics = self._metrics(trainer)
            if may_rank:
                self._save_top_k(trainer, metrics)
            self._save_last(trainer, metrics)

    def _hold(self, plain: Method, trainer: Any, *args: Any, **kwargs: Any) -> None:
        if self._allows_save():
            plain(trainer, *args, **kwargs)
        else:
            self._held_at = trainer.global_step
