"""Writes trainmon's checkpoints through Lightning, and follows Lightning's own."""

import itertools
import posixpath
import re
import sys
from collections import deque
from collections.abc import Callable
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import fsspec  # type: ignore[import-untyped]

from trainmon.core.intervals import Every
from trainmon.integrations import versions
from trainmon.integrations.attachment import Attachment, Method
from trainmon.integrations.lightning_folder import folder_of, remove_drafts, scan, write_whole
from trainmon.integrations.lightning_good import GOOD, GoodFile
from trainmon.integrations.ownership import Claimant, Found, is_same, of_run

# ckpt_path="last" takes the newest file whose name begins with the first. No clean-up knows either.
_LAST, _DIVERGED = "last", "diverged"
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
        self._safeguard = attachment.safeguard
        self._good = GoodFile(attachment, trainer, self._path_for, self._remove)
        self.stamp: dict[str, int] = {}  # of the save under way

    def begin(self) -> None:
        """The run must have resumed by now, since that gives it its id."""
        trainer, attachment, folder = self._trainer, self._attachment, folder_of(self._trainer)
        own, written, rescued, others = [], [], [], []
        if trainer.is_global_zero:
            found, _ = scan(trainer, folder)
            self._claimant = Claimant(attachment, folder, found, trainer.ckpt_path)
            own = of_run(found, self._claimant.claim)
            written, rescued = _named(own, folder, _LAST), _named(own, folder, GOOD)
            here = {each.name for each in found if each.path == posixpath.join(folder, each.name)}
            others = list(here - {*written, *rescued})
            remove_drafts(folder)
        written, rescued, self._of_other_runs = attachment.session.share([written, rescued, others])
        self._written.extend(posixpath.join(folder, name) for name in written)
        attachment.wrap(trainer.strategy, "remove_checkpoint", self._remove_once_written)
        # Another writer may do more with the path than to write one file there.
        is_plain = type(self._file_writer).save_checkpoint.__qualname__ == _PLAIN_WRITER
        if is_plain:
            attachment.wrap(self._file_writer, "save_checkpoint", write_whole)
        if _is_old_background_writer(self._io):
            attachment.wrap(self._io, "teardown", self._stay_usable)
            # Copying the tensors here could run a job out of memory that fits without trainmon.
            attachment.session.warn(
                "before Lightning 2.5.4, AsyncCheckpointIO writes the tensors while training "
                "changes them, so a checkpoint may mix steps. Upgrade Lightning, or leave it out"
            )
        self._safeguard.begin(trainer.lightning_module)
        self._good.begin(own, [posixpath.join(folder, name) for name in rescued], may_link=is_plain)

    def save(self) -> None:
        trainer, is_resumable = self._trainer, self._safeguard.is_resumable
        path = self._path_for(_LAST if is_resumable else _DIVERGED, trainer.global_step)
        # A resumed run may save its first step again, and must then keep that file on a failure.
        discard = partial(self._discard, None if _exists(path) else path)
        with self._attachment.recorder.saving() as saving:
            try:
                trainer.save_checkpoint(path, weights_only=False)
            except Exception:
                trainer.strategy.barrier()  # the ranks that have not failed are waiting in one
                discard()
                raise
            check = self._check_and_rotate if is_resumable else self._check
            saving.future = self._once_written(partial(check, path, discard))
        self._lightning_saved_step = None

    def supersede_lightnings(self) -> None:
        """Lightning's own is no last checkpoint: it precedes some hooks, and "last" may miss it."""
        if self._lightning_saved_step == self._trainer.global_step and self._safeguard.is_resumable:
            try:
                self.save()
            except Exception:  # which has been reported
                if self._attachment.session.is_unfinished or not self._attachment.is_unasked:
                    raise

    def finish(self) -> None:
        """Once the run has stopped, and has begun its last save."""
        if self._safeguard.has_stopped_the_run:
            self._once_written(self._fall_back)
            self._trainer.strategy.barrier()  # any rank may call `latest` next
        self._once_written(self._good.prune)

    def expect_saves_on_exception(self) -> None:
        """They come after the run has ended, so nothing holds them or keeps them off last.ckpt."""
        for saver in self._trainer.checkpoint_callbacks:
            if getattr(saver, "save_on_exception", False):
                self._attachment.recorder.status()  # reads the losses that are still on the device
                self._good.rescue(saver.last_model_path)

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
            self._good.rescue(filepath)
            self.stamp = self._claimant.stamp() if self._claimant else {}
            try:
                plain(filepath, weights_only, *args, **kwargs)
            finally:
                self.stamp = {}
            saving.future = self._once_written(self._raise_background_error)
        self._once_written(self._good.prune)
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

    def _path_for(self, prefix: str, step: int) -> str:
        suffixes = itertools.chain([""], (f"-v{version}" for version in itertools.count(1)))
        names = (f"{prefix}-step={step}{suffix}.ckpt" for suffix in suffixes)
        name = next(name for name in names if name not in self._of_other_runs)
        return posixpath.join(folder_of(self._trainer), name)

    def _fall_back(self) -> None:
        spared = self._safeguard.spared
        if self._claimant and spared and spared.path:
            for found in scan(self._trainer, folder_of(self._trainer))[0]:
                if is_same(found.path, spared.path) and not Path(found.path).is_symlink():
                    self._claimant.fall_back_to(found)

    def _once_written(self, check: Callable[[], None]) -> Future[None] | None:
        """AsyncCheckpointIO tells nobody of an outcome, but its one thread works in order."""
        executor: Executor | None = vars(self._io).get("_executor")
        if executor:
            return executor.submit(check)
        check()
        return None

    def _stay_usable(self, teardown: Method) -> None:
        """A failed last save is tried again after this, and an old writer would refuse it."""
        try:
            teardown()
        finally:
            self._io._executor = ThreadPoolExecutor(1)  # it starts no thread until it has work

    def _raise_background_error(self) -> None:
        if self._background_error:
            raise self._background_error

    def _check(self, path: str, discard: Callable[[], None]) -> None:
        if error := self._background_error:
            discard()
            raise error
        # Lightning swallows a PermissionError.
        is_one_file = type(self._file_writer).__name__ == "TorchCheckpointIO"
        if self._trainer.is_global_zero and is_one_file and not _exists(path):
            raise OSError(f"Lightning wrote no {path}: check the folder's permissions")

    def _check_and_rotate(self, path: str, discard: Callable[[], None]) -> None:
        self._check(path, discard)
        if path in self._written:
            self._written.remove(path)
        self._written.append(path)
        while self._keep and len(self._written) > self._keep:
            if self._good.rescue(oldest := self._written.popleft()):
                self._remove(oldest)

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

        def remove() -> None:
            if not self._background_error and self._good.rescue(filepath):
                plain(filepath)

        self._once_written(remove)


def _named(found: list[Found], folder: str, prefix: str) -> list[str]:
    """The names that trainmon has given to files in its own folder."""
    here = (each for each in found if each.path == posixpath.join(folder, each.name))
    return [e.name for e in here if re.fullmatch(rf"{prefix}-step={e.step}(-v\d+)?\.ckpt", e.name)]


def _is_old_background_writer(io: object) -> bool:
    package, _, module = type(io).__module__.partition(".")
    is_lightnings = module.endswith("plugins.io.async_plugin")
    return is_lightnings and versions.is_before(sys.modules[package].__version__, "2.5.4")


def _exists(path: str) -> bool:
    files, where = fsspec.url_to_fs(path)
    return bool(files.exists(where))
