"""Writes trainmon's checkpoints through Lightning, and follows Lightning's own."""

import itertools
import posixpath
import re
from collections import deque
from collections.abc import Callable
from concurrent.futures import Executor, Future
from contextlib import suppress
from functools import partial
from typing import Any

import fsspec  # type: ignore[import-untyped]

from trainmon.core.intervals import Every
from trainmon.integrations.attachment import Attachment, Method
from trainmon.integrations.lightning_folder import folder_of, remove_drafts, scan, write_whole
from trainmon.integrations.ownership import Claimant, Found, of_run

_OF_TUNERS = (".lr_find_", ".scale_batch_size_")
_PLAIN_WRITER = "TorchCheckpointIO.save_checkpoint"


class CheckpointWriter:
    def __init__(self, attachment: Attachment[Any], trainer: Any, keep: int | None) -> None:
        self._attachment, self._trainer, self._keep = attachment, trainer, keep
        self._written: deque[str] = deque()  # by this run, oldest first
        self._of_other_runs: list[str] = []  # their files' names
        self._claimant: Claimant | None = None
        self._lightning_saved_step: int | None = None  # unless trainmon has saved since
        self._remove_now = trainer.strategy.remove_checkpoint
        self.stamp: dict[str, int] = {}  # of the save under way

    def begin(self) -> None:
        """The run must have resumed by now, since that gives it its id."""
        trainer, attachment, folder = self._trainer, self._attachment, folder_of(self._trainer)
        written, others = [], []
        if trainer.is_global_zero:
            found, _ = scan(trainer, folder)
            self._claimant = Claimant(attachment, folder, found, trainer.ckpt_path)
            here = [each for each in found if each.path == posixpath.join(folder, each.name)]
            own = of_run(here, self._claimant.claim)
            written = [each.name for each in own if _has_trainmons_name(each)]
            others = list({each.name for each in here} - set(written))
            remove_drafts(folder)
        written, self._of_other_runs = attachment.session.share([written, others])
        self._written.extend(posixpath.join(folder, name) for name in written)
        attachment.wrap(trainer.strategy, "remove_checkpoint", self._remove_once_written)
        # Another writer may do more with the path than to write one file there.
        if type(self._file_writer).save_checkpoint.__qualname__ == _PLAIN_WRITER:
            attachment.wrap(self._file_writer, "save_checkpoint", write_whole)

    def save(self) -> None:
        trainer = self._trainer
        # ckpt_path="last" takes the newest file whose name begins so, and no clean-up knows it.
        suffixes = itertools.chain([""], (f"-v{version}" for version in itertools.count(1)))
        names = (f"last-step={trainer.global_step}{suffix}.ckpt" for suffix in suffixes)
        name = next(name for name in names if name not in self._of_other_runs)
        path = posixpath.join(folder_of(trainer), name)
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
            self.stamp = self._claimant.stamp() if self._claimant else {}
            try:
                plain(filepath, weights_only, *args, **kwargs)
            finally:
                self.stamp = {}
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
    def _file_writer(self) -> Any:
        return getattr(self._io, "checkpoint_io", self._io)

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
        is_one_file = type(self._file_writer).__name__ == "TorchCheckpointIO"
        if self._trainer.is_global_zero and is_one_file and not _exists(path):
            raise OSError(f"Lightning wrote no {path}: check the folder's permissions")
        if path in self._written:
            self._written.remove(path)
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
            self._remove_now(path)

    def _remove_once_written(self, plain: Method, filepath: Any) -> None:
        """ModelCheckpoint would delete its last file while the next is still in the background."""
        self._once_written(lambda: None if self._background_error else plain(filepath))


def _has_trainmons_name(found: Found) -> bool:
    return bool(re.fullmatch(rf"last-step={found.step}(-v\d+)?\.ckpt", found.name))


def _exists(path: str) -> bool:
    files, where = fsspec.url_to_fs(path)
    return bool(files.exists(where))
