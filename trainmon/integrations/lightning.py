"""The callback for Lightning, under either of its names: `lightning` and `pytorch_lightning`.

Lightning has no public way to validate during a fit, to end a validation, or to stop without
finishing the epoch. The private parts that this takes are all in `_Loops`.
"""

import importlib
import importlib.util
import math
import posixpath
import signal
from collections import deque
from collections.abc import Callable, Mapping
from concurrent.futures import Executor, Future
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

import fsspec  # type: ignore[import-untyped]
import torch

from trainmon.core.intervals import Every
from trainmon.integrations.attachment import Attachment
from trainmon.loop.evaluator import CutShort
from trainmon.recorder import Recorder
from trainmon.runtime import loaders

__all__ = ["TrainmonCallback"]

Method = Callable[..., Any]

_PACKAGES = [
    importlib.import_module(name)
    for name in ("lightning.pytorch", "pytorch_lightning")
    if importlib.util.find_spec(name.partition(".")[0])
]
if not _PACKAGES:
    raise ModuleNotFoundError("Lightning is not installed: pip install 'trainmon[lightning]'")

if TYPE_CHECKING:
    from lightning.pytorch import Callback
else:  # each package accepts only its own kind
    Callback = type("Callback", tuple(package.Callback for package in _PACKAGES), {})


class TrainmonCallback(Callback):
    """All of trainmon for a Trainer: `callbacks=[TrainmonCallback(save_every="15m")]`.

    It takes the settings of `trainmon.Recorder`, except `save` and `evaluate`. Of the checkpoints
    that it writes in one fit, the latest `keep` stay: all, with None.
    """

    def __init__(self, name: str | None = None, *, keep: int | None = 3, **settings: Any) -> None:
        if keep is not None and (not isinstance(keep, int) or keep < 1):
            raise ValueError(f"keep must be at least 1, or None to keep all, not {keep!r:.80}")
        self._keep = keep
        self._attachment = Attachment(
            f"Lightning {_PACKAGES[0].__version__}",
            {"name": name, **settings},
            save=self._save,
            evaluate=self._evaluate,
        )
        self._state: dict[str, Any] | None = None
        self._has_trained = False

    def __getstate__(self) -> dict[str, Any]:
        """A copy for another process starts with no run."""
        return {
            "_keep": self._keep,
            "_attachment": self._attachment,
            "_state": None,
            "_has_trained": False,
        }

    @property
    def recorder(self) -> Recorder:
        """Of the call of `fit()` that is under way, or was the last."""
        return self._attachment.recorder

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        """Loader workers may start as early as configure_optimizers, and must come after this."""
        if stage == "fit" and not trainer.fast_dev_run:
            self._attachment.attach()
            self._trainer, self._state, self._has_trained = trainer, None, False
            self._written: deque[str] = deque()
            self._losses: list[torch.Tensor] = []
            self._samples: int | None = None
            self._attachment.on_detach(self._let_go)
            self._loops = _Loops(self._attachment, trainer)
            self._attachment.wrap(trainer, "_run_stage", self._fit)

    def state_dict(self) -> dict[str, Any]:
        return self.recorder.state_dict() if self._has_trained else {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._state = state_dict

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        if self._attachment.is_attached:
            self._begin()

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, index: int) -> None:
        if self._attachment.is_attached:
            self._loops.take_batch()

    def on_train_batch_end(
        self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, index: int
    ) -> None:
        if not self._attachment.is_attached:
            return
        if (size := loaders.batch_size(batch)) is not None:
            self._samples = (self._samples or 0) + size
        loss = outputs.get("loss") if isinstance(outputs, Mapping) else None
        if isinstance(loss, torch.Tensor) and loss.numel() == 1:
            self._losses.append(loss.detach())
        # Lightning counts a step for each optimizer, so one batch may bring several.
        while self._attachment.session.step < trainer.global_step:
            self._step()

    def on_validation_batch_start(self, *args: Any, **kwargs: Any) -> None:
        if self._attachment.is_attached:
            self._attachment.session.mark_evaluation_batch()

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        if self._attachment.is_attached:
            self.recorder.record(**_logged(trainer))
            self._attachment.session.end_epoch()

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        if self._attachment.is_attached:
            self.recorder.record(**_logged(trainer))
            self._attachment.session.complete()

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._attachment.detach()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._attachment.detach(exception)

    def _fit(self, plain: Method) -> Any:
        results = plain()
        if not self._has_trained:  # it was complete when it resumed, but may owe a validation
            self._begin()
            self._attachment.session.complete()
        return results

    def _let_go(self) -> None:
        for name in ("_trainer", "_loops", "_losses"):
            vars(self).pop(name, None)

    def _begin(self) -> None:
        trainer, session = self._trainer, self._attachment.session
        steps, epochs = (n if n > 0 else None for n in (trainer.max_steps, trainer.max_epochs))
        session.plan(steps, epochs, steps_are_the_goal=False)
        if not trainer.enable_validation:
            session.refuse_evaluations("validation is off, or has no validation_step or loader")
        self._attachment.session.resume_at(trainer.global_step, self._state)
        self._has_trained = True
        self._loops.attach()
        self._attachment.wrap(trainer, "save_checkpoint", self._time_save)

    def _step(self) -> None:
        trainer, session, recorder = self._trainer, self._attachment.session, self.recorder
        recorder.record(**_logged(trainer))
        loss = None
        if self._losses:  # Lightning has divided each by the accumulation factor
            scale = trainer.accumulate_grad_batches / len(self._losses)
            loss = sum(self._losses[1:], self._losses[0]) * scale
        rate = trainer.optimizers[0].param_groups[0].get("lr") if trainer.optimizers else None
        samples, self._samples, self._losses = self._samples, None, []
        is_due = session.step + 1 == trainer.global_step and self._loops.will_validate()
        session.prepare_step(trainer.global_step, "evaluate:framework" if is_due else None)
        recorder.step(samples=samples, loss=loss, learning_rate=rate)
        if session.log_is_due:
            self._loops.log()

    def _evaluate(self, step: int) -> None:
        self._loops.validate()

    def _save(self, step: int) -> Future[None] | None:
        trainer = self._trainer
        folder = getattr(trainer.checkpoint_callback, "dirpath", None)
        folder = folder or posixpath.join(trainer.default_root_dir, "checkpoints")
        # ckpt_path="last" takes the newest file whose name begins so, and no clean-up knows it.
        path = posixpath.join(folder, f"last-step={trainer.global_step}.ckpt")
        try:
            trainer.save_checkpoint(path, weights_only=False)
        except OSError:
            trainer.strategy.barrier()  # the ranks that write nothing are waiting in one
            _remove(trainer, path)
            raise
        return _once_written(trainer, partial(self._check_and_rotate, trainer, path))

    def _check_and_rotate(self, trainer: Any, path: str, io: Any) -> None:
        if error := vars(io).get("_error"):
            io._error = None  # or every later save would raise it too
            _remove(trainer, path)
            raise error
        # Lightning swallows a PermissionError.
        is_one_file = type(getattr(io, "checkpoint_io", io)).__name__ == "TorchCheckpointIO"
        files, where = fsspec.url_to_fs(path)
        if trainer.is_global_zero and is_one_file and not files.exists(where):
            raise OSError(f"Lightning wrote no {path}: check the folder's permissions")
        if path not in self._written:
            self._written.append(path)
        while self._keep and len(self._written) > self._keep:
            _remove(trainer, self._written.popleft())

    def _time_save(
        self, plain: Method, filepath: Any, weights_only: Any = None, *args: Any, **kwargs: Any
    ) -> None:
        save = partial(plain, filepath, weights_only, *args, **kwargs)
        if weights_only:  # no run can resume from it
            with self._attachment.session.pausing():
                save()
        else:
            with self.recorder.saving() as saving:
                saving.path = filepath
                save()
                saving.future = _once_written(self._trainer, _raise_its_error)


def _once_written(trainer: Any, then: Callable[[Any], None]) -> Future[None] | None:
    """AsyncCheckpointIO tells nobody of an outcome, but its one thread works in order."""
    io = trainer.strategy.checkpoint_io
    executor: Executor | None = vars(io).get("_executor")
    if executor:
        return executor.submit(then, io)
    then(io)
    return None


def _raise_its_error(io: Any) -> None:
    if error := vars(io).get("_error"):
        raise error


def _remove(trainer: Any, path: str) -> None:
    with suppress(OSError):
        trainer.strategy.remove_checkpoint(path)


class _Loops:
    """Lightning's private side."""

    def __init__(self, attachment: Attachment, trainer: Any) -> None:
        self._attachment, self._session, self._trainer = attachment, attachment.session, trainer
        self._epoch = attachment.need(trainer.fit_loop, "epoch_loop")
        self._validation = attachment.need(self._epoch, "val_loop")
        self._logs = attachment.need(trainer, "_logger_connector")
        self._is_timed = self._is_fetching = self._may_be_uneven = False
        signals = attachment.need(trainer, "_signal_connector")
        attachment.wrap(signals, "register_signal_handlers", self._keep_signals)
        # Left until later, it would put trainmon's handlers back after the run has ended.
        attachment.on_detach(attachment.need(signals, "teardown"))

    def attach(self) -> None:
        """Not before training starts: the tuners run the same loops, with other callbacks."""
        attachment = self._attachment
        for owner, name in (
            (self._logs, "_first_loop_iter"),
            (self._logs, "should_update_logs"),
            (self._validation, "_results"),
            (self._epoch, "batch_progress"),
            (self._trainer.fit_loop, "epoch_progress"),
        ):
            attachment.need(owner, name)
        attachment.wrap(self._epoch, "on_run_start", self._begin_pass)
        attachment.wrap(self._epoch, "advance", self._fetch_and_train)
        attachment.wrap(self._epoch, "_should_check_val_fx", self._should_validate)
        attachment.wrap(self._epoch, "on_advance_end", self._end_batch)
        attachment.wrap(self._trainer.fit_loop, "on_advance_start", self._begin_epoch)
        attachment.wrap(self._trainer.fit_loop, "on_advance_end", self._end_pass)
        attachment.wrap(self._validation, "run", self._time_validation)
        # Each rank reads its own clock for this timer, so that they can deadlock.
        if seconds := getattr(self._trainer, "_val_check_time_interval", None):
            self._is_timed = True
            self._session.evaluate_every(seconds)

    def validate(self) -> None:
        """Runs the fit's own validation loop, as `trainer.validate()` can't be nested."""
        trainer, first_iteration = self._trainer, self._logs._first_loop_iter
        trainer.validating, self._validation.restarting = True, False
        try:
            trainer.lightning_module.on_validation_model_zero_grad()
            self._validation.run()
        finally:
            trainer.training, self._logs._first_loop_iter = True, first_iteration

    def will_validate(self) -> bool:
        """After the batch that has just been trained on."""
        is_empty = self._trainer.num_val_batches and not any(self._trainer.num_val_batches)
        return not is_empty and bool(self._epoch._should_check_val_fx(self._fetcher))

    def log(self) -> None:
        if not self._logs.should_update_logs:  # or Lightning is about to
            self._logs.log_metrics(self._logs.metrics["log"])

    def take_batch(self) -> None:
        self._is_fetching, progress = False, self._epoch.batch_progress
        if self._may_be_uneven:
            left = self._session.fewest_batches_left(1 if progress.is_last_batch else 2)
            if not left:
                progress.total.ready -= 1
                progress.current.ready -= 1
                raise StopIteration
            progress.is_last_batch = left == 1  # on which every rank has to step
        self._session.end_fetch(1, is_last=progress.is_last_batch)

    def _keep_signals(self, plain: Method) -> None:
        """Lightning's SIGTERM handler starts a collective, then raises without a save."""
        ours = {number: signal.getsignal(number) for number in self._session.signals}
        plain()
        for number, handler in ours.items():
            signal.signal(number, handler)

    def _begin_epoch(self, plain: Method) -> None:
        self._session.catch_up()
        if self._session.is_over:
            raise StopIteration
        plain()

    def _begin_pass(self, plain: Method, fetcher: Any) -> None:
        """on_train_epoch_start would not do: a resume in mid-epoch leaves it out."""
        trainer, session, self._fetcher = self._trainer, self._session, fetcher
        batches, accumulation = trainer.num_training_batches, trainer.accumulate_grad_batches
        session.begin_pass(
            None if math.isinf(batches) else batches,
            epoch=trainer.current_epoch,
            batches=self._epoch.batch_progress.current.ready,
            accumulation=accumulation if trainer.lightning_module.automatic_optimization else None,
        )
        session.catch_up()
        if session.is_over:  # the callback's own plan was met before the resume
            raise StopIteration
        if trainer.num_val_batches and not any(trainer.num_val_batches):
            session.refuse_evaluations("the validation loader is empty")
        session.expect(saves=self._own_saves(), evaluations=self._own_validations())
        is_stream = math.isinf(batches) or not loaders.is_map_style(trainer.train_dataloader)
        self._may_be_uneven = is_stream and trainer.world_size > 1
        plain(fetcher)

    def _fetch_and_train(self, plain: Method, fetcher: Any) -> None:
        self._is_fetching = True
        self._session.begin_fetch()
        try:
            plain(fetcher)
        except StopIteration:
            if self._is_fetching and self._may_be_uneven:
                self._session.fewest_batches_left(0)
            raise
        self._session.end_fetch(0)  # no hook has seen a batch that was None

    def _should_validate(self, plain: Method, fetcher: Any) -> bool:
        return not (self._is_timed or self._session.is_evaluated) and bool(plain(fetcher))

    def _end_batch(self, plain: Method, *args: Any) -> None:
        session, trainer = self._session, self._trainer
        if not session.is_over:
            try:
                plain(*args)
            except CutShort:
                trainer.training, self._logs._first_loop_iter = True, False
                session.stop_after_cut()
        if session.is_over:
            # Both loops end on this. `should_stop` would yield to min_epochs, validate first, and
            # have ModelCheckpoint store the epoch as finished.
            raise StopIteration

    def _end_pass(self, plain: Method) -> None:
        session, trainer = self._session, self._trainer
        at_max_steps = 0 <= trainer.max_steps <= trainer.global_step
        if not session.is_over:
            session.end_pass(broke_off=trainer.should_stop or at_max_steps)
        if not session.is_over:
            plain()
        elif trainer.is_last_batch:
            # Or a checkpoint made from here on would resume with one batch too many.
            trainer.fit_loop.epoch_progress.increment_processed()
            trainer.fit_loop.epoch_progress.increment_completed()
            self._epoch.batch_progress.reset_on_run()
        if session.is_over and not (at_max_steps or trainer.current_epoch == trainer.max_epochs):
            raise StopIteration

    def _time_validation(self, plain: Method) -> None:
        self._validation.setup_data()
        if not any(self._trainer.num_val_batches):  # Lightning would do nothing
            return
        modes = {module: module.training for module in self._trainer.lightning_module.modules()}
        with self._session.evaluating(may_cut=True):
            try:
                plain()
            except BaseException:
                self._validation._results.reset()  # or the next one would add to these
                for module, mode in modes.items():
                    module.training = mode
                raise
            self._attachment.recorder.record(**_logged(self._trainer))

    def _own_validations(self) -> Every:
        trainer = self._trainer
        if self._is_timed or not trainer.enable_validation:
            return Every()
        if trainer.val_check_batch in (trainer.num_training_batches, math.inf):
            return Every(epochs=(trainer.check_val_every_n_epoch or 1,))
        return Every(steps=(math.ceil(trainer.val_check_batch / trainer.accumulate_grad_batches),))

    def _own_saves(self) -> Every:
        """Those that depend on a score are left to the forecast, which may find their rhythm."""
        steps, epochs = [], []
        for saver in self._trainer.checkpoint_callbacks:
            saves_all = getattr(saver, "monitor", "") is None and saver.save_top_k
            if (saves_all or getattr(saver, "save_last", False)) and not saver.save_weights_only:
                steps.append(getattr(saver, "_every_n_train_steps", 0))
                epochs.append(saver.every_n_epochs)
        return Every(steps=tuple(filter(None, steps)), epochs=tuple(filter(None, epochs)))


def _logged(trainer: Any) -> dict[str, torch.Tensor]:
    """Users also put things of their own among these."""
    metrics = trainer.callback_metrics.items()
    return {k: v for k, v in metrics if isinstance(v, torch.Tensor) and v.numel() == 1}
