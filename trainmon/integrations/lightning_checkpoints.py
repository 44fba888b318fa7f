"""Writes trainmon's checkpoints through Lightning, and follows Lightning's own."""

import posixpath
from collections import deque
from collections.abc import Callable
from concurrent.futures import Executor, Future
from contextlib import suppress
from functools import partial
from typing import Any

import fsspec  # type: ignore[import-untyped]

from trainmon.core.intervals import Every
from trainmon.integrations.attachment import Attachment, Method

_OF_TUNERS = (".lr_find_", ".scale_batch_size_")


class CheckpointWriter:
    def __init__(self, attachment: Attachment[Any], trainer: Any, keep: int | None) -> None:
        self._attachment, self._trainer, self._keep = attachment, trainer, keep
        self._written: deque[str] = deque()
        self._lightning_saved_step: int | None = None  # unless trainmon has saved since

    def save(self) -> None:
        trainer = self._trainer
        folder = getattr(trainer.checkpoint_callback, "dirpath", None)
        folder = folder or posixpath.join(trainer.default_root_dir, "checkpoints")
        # ckpt_path="last" takes the newest file whose name begins so, and no clean-up knows it.
        path = posixpath.join(folder, f"last-step={trainer.global_step}.ckpt")
        # A resumed run may save its first step again, and must then keep that file on a failure.
        discard = partial(self._discard, None if _exists(path) else path)
        with self._attachment.recorder.saving() as saving:
            try:
                trainer.save_checkpoint(path, weights_only=False)
            except Exception as error:
                if isinstance(error, OSError) or error is self._background_error:
                    trainer.strategy.barrier()  # the ranks that write nothing are waiting in one
                    discard()
                raise
            saving.future = self._once_written(partial(self._check_and_rotate, path, discard))
        self._lightning_saved_step = None

    def supersede_lightnings(self) -> None:
        """Lightning's own is no last checkpoint: it precedes some hooks, and "last" may miss it."""
        if self._lightning_saved_step == self._trainer.global_step:
            self.save()

    def time_save(
        self, plain: Method, filepath: Any, weights_only: Any = None, *args: Any, **kwargs: Any
    ) -> None:
        is_temporary = posixpath.basename(str(filepath)).startswith(_OF_TUNERS)
        if weights_only or is_temporary:  # no run can resume from it
            with self._attachment.session.pausing():
                plain(filepath, weights_only, *args, **kwargs)
            return
        with self._attachment.recorder.saving() as saving:
            saving.path = filepath
            plain(filepath, weights_only, *args, **kwargs)
            saving.future = self._once_written(self._raise_background_error)
        self._lightning_saved_step = self._trainer.global_step

    def lightnings_schedule(self) -> Every:
        """Saves that depend on a score are left to the forecast, which may find their rhythm."""
        steps, epochs = [], []
        for saver in self._trainer.checkpoint_callbacks:
            saves_all = getattr(saver, "monitor", "") is None and saver.save_top_k
            if (saves_all or getattr(saver, "save_last", False)) and not saver.save_weights_only:
                steps.append(getattr(saver, "_every_n_train_steps", 0))
                epochs.append(saver.every_n_epochs)
        return Every(steps=tuple(filter(None, steps)), epochs=tuple(filter(None, epochs)))

    @property
    def _io(self) -> Any:
        return self._trainer.strategy.checkpoint_io

    @property
    def _background_error(self) -> BaseException | None:
        error: BaseException | None = vars(self._io).get("_error")
        return error

    def _once_written(self, check: Callable[[], None]) -> Future[None] | None:
        """AsyncCheckpointIO tells nobody of an outcome, but its one thread works in order."""
        executor: Executor | None = vars(self._io).get("_executor")
        if executor:
            return executor.submit(check)
        check()
        return None

    def _raise_background_error(self) -> None:
        if self._background_error:
            raise self._background_error

    def _check_and_rotate(self, path: str, discard: Callable[[], None]) -> None:
        if error := self._background_error:
            discard()
            raise error
        # Lightning swallows a PermissionError.
        writer = getattr(self._io, "checkpoint_io", self._io)
        is_one_file = type(writer).__name__ == "TorchCheckpointIO"
        if self._trainer.is_global_zero and is_one_file and not _exists(path):
            raise OSError(f"Lightning wrote no {path}: check the folder's permissions")
        if path not in self._written:
            self._written.append(path)
        while self._keep and len(self._written) > self._keep:
            self._remove(self._written.popleft())

    def _discard(self, path: str | None) -> None:
        if self._background_error:
            self._io._error = None  # or AsyncCheckpointIO would raise it at every later save
        if path:
            self._remove(path)

    def _remove(self, path: str) -> None:
        with suppress(OSError):
            self._trainer.strategy.remove_checkpoint(path)


def _exists(path: str) -> bool:
    files, where = fsspec.url_to_fs(path)
    return bool(files.exists(where))
