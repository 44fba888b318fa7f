"""Follows and steers Lightning's fit loop, through its private parts.

Lightning has no public way to validate during a fit, to end a validation, or to stop in mid-epoch.
trainmon acts once Lightning is done with a batch, or, after an epoch's last batch, with the epoch.
A checkpoint from any earlier moment names what was unfinished, and a resume finishes that first.
"""

import math
import signal
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from typing import Any, Literal

import torch

from trainmon.core.intervals import Every
from trainmon.integrations.attachment import Attachment, Method
from trainmon.integrations.lightning_checkpoints import CheckpointWriter
from trainmon.integrations.lightning_holding import HeldSaver
from trainmon.integrations.lightning_latest import Choice, follow
from trainmon.integrations.lightning_metrics import Metrics, scalars_among
from trainmon.integrations.lightning_unwinding import undone_if_unfinished
from trainmon.loop.evaluator import CutShort
from trainmon.runtime import loaders


class FitDriver:
    def __init__(
        self,
        attachment: "Attachment[FitDriver]",
        trainer: Any,
        callback: object,
        keep: int | None,
        choice: Choice | None,
    ) -> None:
        self._attachment, self._session, self._trainer = attachment, attachment.session, trainer
        self._recorder, self._callback = attachment.recorder, callback
        self._safeguard = attachment.safeguard
        self._savers: list[HeldSaver] = []
        self._writer = CheckpointWriter(attachment, trainer, keep)
        self._fit = trainer.fit_loop
        self._epoch = attachment.need(self._fit, "epoch_loop")
        self._validation = attachment.need(self._epoch, "val_loop")
        self._logs = attachment.need(trainer, "_logger_connector")
        self.stored: dict[str, Any] = {}  # the callback's state in the checkpoint that is resumed
        # Whose end is still to come. With None, Lightning's own rules for resuming apply.
        self._unfinished: Literal["batch", "epoch", "schedulers", "nothing", None] = None
        self._has_begun = self._is_fetching = self._may_be_uneven = False
        self._timer_seconds: float | None = getattr(trainer, "_val_check_time_interval", None)
        self._losses: list[torch.Tensor] = []
        self._samples: int | None = None
        self._metrics = Metrics()
        self._own_names: set[str] = set()  # of what `step()` was given, which no log replaces
        self._unlogged: Mapping[str, Any] = {}  # of the last step, if Lightning's loggers skip it

        attachment.wrap(trainer, "_run_stage", self._run_fit)
        if choice:
            follow(choice, attachment, trainer)
        signals = attachment.need(trainer, "_signal_connector")
        attachment.wrap(signals, "register_signal_handlers", self._keep_signals)
        # Left until later, it would put trainmon's handlers back after the run has ended.
        attachment.on_detach(attachment.need(signals, "teardown"))

    def begin(self) -> None:
        """Not before training starts: the tuners run the same loops, with other callbacks."""
        trainer, session, wrap = self._trainer, self._session, self._wrap
        self._has_begun = True
        self._attachment.need(self._epoch, "_num_ready_batches_reached")
        for name in ("_first_loop_iter", "should_update_logs"):
            self._attachment.need(self._logs, name)
        for name in ("_results", "_skip_next_val", "_batches_that_stepped", "on_iteration_done"):
            self._attachment.need(self._epoch, name)
        wrap(self._fit, "on_advance_start", self._begin_epoch)
        wrap(self._epoch, "on_run_start", self._begin_pass)
        wrap(self._epoch, "advance", self._fetch_and_train)
        wrap(self._epoch, "on_advance_end", self._end_batch)
        wrap(self._epoch, "_should_check_val_fx", self._should_validate)
        wrap(self._validation, "run", self._time_validation)
        wrap(self._fit, "on_advance_end", self._end_pass)
        wrap(self._fit.epoch_progress, "increment_completed", self._end_epoch)
        wrap(self._fit, "on_run_end", self._end_fit)
        wrap(trainer, "save_checkpoint", self._writer.time_save)

        steps, epochs = (n if n > 0 else None for n in (trainer.max_steps, trainer.max_epochs))
        session.plan(steps, epochs, steps_are_the_goal=False)
        if self._timer_seconds:
            session.evaluate_every(self._timer_seconds)
        if not trainer.enable_validation:
            session.refuse_evaluations("validation is off, or has no validation_step or loader")
        session.resume_at(trainer.global_step, trainer.current_epoch, self.stored)
        trainer.callback_metrics.update(self.stored.get("metrics", {}))
        session.recall(self._metrics.news(self.stored.get("metrics", {})))
        self._writer.begin()
        self._savers = [
            HeldSaver(self._attachment, saver, self._allows_save)
            for saver in trainer.checkpoint_callbacks
            if hasattr(saver, "save_top_k")
        ]

    def state_dict(self) -> dict[str, Any]:
        """Lightning stores no metrics, which schedulers and callbacks read at the epoch's end."""
        if not self._has_begun:
            return {}
        metrics = scalars_among(self._trainer.callback_metrics)
        if self._unfinished == "batch" and self._trainer.is_last_batch:
            metrics |= scalars_among(self._epoch._results.metrics(on_step=False)["callback"])
        # A callback that is listed before trainmon's may save a step that is not counted yet.
        unfinished = self._unfinished if self._session.step == self._trainer.global_step else None
        ours = {"unfinished": unfinished, "metrics": metrics, **self._writer.stamp}
        return self._run_state() | ours

    def abandon(self) -> dict[str, Any]:
        """The state after an exception. Lightning alone knows where in a batch that has left it."""
        self._writer.expect_saves_on_exception()
        return self._run_state()

    def save(self) -> None:
        self._writer.save()

    def evaluate(self) -> Mapping[str, float]:
        """Runs the fit's own validation loop, as `trainer.validate()` can't be nested."""
        self._trainer.validating, self._validation.restarting = True, False
        if self._trainer.lightning_module.automatic_optimization:  # else it may be accumulating
            self._trainer.lightning_module.on_validation_model_zero_grad()
        scores: Mapping[str, float] = self._validation.run()
        return scores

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

    def count_batch(self, batch: Any, outputs: Any) -> None:
        self._unfinished = "batch"
        if (size := loaders.batch_size(batch)) is not None:
            self._samples = (self._samples or 0) + size
        loss = outputs.get("loss") if isinstance(outputs, Mapping) else None
        if isinstance(loss, torch.Tensor) and loss.numel() == 1:
            self._losses.append(loss.detach())
        # Lightning counts a step for each optimizer, so one batch may bring several.
        while self._session.step < self._trainer.global_step:
            self._count_step()
            if self._session.step < self._trainer.global_step:
                self._session.act(postpone=True)
            elif not self._validation_is_empty and self._epoch._should_check_val_fx(self._fetcher):
                self._session.expect_evaluation()

    def _wrap(self, owner: object, name: str, wrapper: Method) -> None:
        """A tuner may run the same loops in the middle of a fit, with no callback of the user's."""

        def unless_tuning(plain: Method, *args: Any, **kwargs: Any) -> Any:
            is_tuning = self._callback not in self._trainer.callbacks
            return plain(*args, **kwargs) if is_tuning else wrapper(plain, *args, **kwargs)

        self._attachment.wrap(owner, name, unless_tuning)

    def _run_state(self) -> dict[str, Any]:
        state = self._recorder.state_dict()
        return state if self._safeguard.is_resumable else state | {"is_resumable": False}

    def _allows_save(self) -> bool:
        """The watched scalar may be a logged one, but a micro-batch's belongs to no step yet."""
        if self._session.is_between_steps or self._session.is_evaluating:
            self._record_logged()
        return self._safeguard.allows_save()

    def _count_step(self) -> None:
        trainer, loss = self._trainer, None
        if self._losses:  # Lightning has divided each by the accumulation factor
            scale = trainer.accumulate_grad_batches / len(self._losses)
            loss = sum(self._losses[1:], self._losses[0]) * scale
        rate = trainer.optimizers[0].param_groups[0].get("lr") if trainer.optimizers else None
        self._recorder.step(samples=self._samples, loss=loss, learning_rate=rate)
        self._own_names = {n for n, v in (("loss", loss), ("learning_rate", rate)) if v is not None}
        self._samples, self._losses = None, []
        may_log = self._session.has_to_act and not self._logs.should_update_logs
        self._unlogged = self._logs.metrics["log"] if may_log else {}

    # Lightning's methods, in the order of their calls. StopIteration ends any of its loops.

    def _keep_signals(self, plain: Method) -> None:
        """Lightning's SIGTERM handler starts a collective, then raises without a save."""
        ours = {number: signal.getsignal(number) for number in self._session.signals}
        plain()
        for number, handler in ours.items():
            signal.signal(number, handler)

    def _run_fit(self, plain: Method) -> None:
        fit, self._unfinished = self._fit, self.stored.get("unfinished")
        if self._unfinished:
            self._correct_progress(is_mid_epoch=self._unfinished in ("batch", "epoch"))
        if self._attachment.need(fit, "_combined_loader_states_to_load") and fit._data_fetcher:
            # Asking for `estimated_stepping_batches` has started the loader without its state.
            fit._load_combined_loader_states()
            if not fit._combined_loader_states_to_load:
                iter(fit._data_fetcher)
        plain()
        # Lightning skips a fit that has reached its limit, whatever the checkpoint left undone.
        if not self._has_begun and self._unfinished == "batch":
            fit.reset()
            fit.on_run_start()
            with suppress(StopIteration):
                fit.on_advance_start()
                fit.advance()
                fit.on_advance_end()
            fit.on_run_end()
        elif not self._has_begun:
            self.begin()
            self._session.complete()

    def _begin_epoch(self, plain: Method) -> None:
        if self._unfinished == "schedulers":  # ModelCheckpoint saves before those on a plateau step
            self._fit.epoch_progress.current.completed -= 1  # their `frequency` goes by this
            self._epoch.update_lr_schedulers("epoch", update_plateau_schedulers=True)
            self._fit.epoch_progress.current.completed += 1
            self._unfinished = "nothing"
        self._catch_up()
        plain()

    def _begin_pass(self, plain: Method, fetcher: Any) -> None:
        """on_train_epoch_start would not do: a resume in mid-epoch leaves it out."""
        trainer, session, self._fetcher = self._trainer, self._session, fetcher
        batches, accumulation = trainer.num_training_batches, trainer.accumulate_grad_batches
        session.begin_pass(
            trainer.train_dataloader,
            None if math.isinf(batches) else batches,
            epoch=trainer.current_epoch,
            batches=self._epoch.batch_progress.current.ready,
            accumulation=accumulation if trainer.lightning_module.automatic_optimization else None,
        )
        if self._validation_is_empty:
            session.refuse_evaluations("the validation loader is empty")
        session.expect(saves=self._writer.lightnings_schedule(), evaluations=self._validations())
        is_stream = math.isinf(batches) or not loaders.is_map_style(trainer.train_dataloader)
        self._may_be_uneven = is_stream and trainer.world_size > 1
        session.begin_fetch()  # Lightning starts the workers here, and reads ahead in a stream
        plain(fetcher)
        session.end_fetch(0)
        if self._unfinished:
            # While it is restarting, Lightning guesses at what is left, and skips some schedulers.
            self._fit.on_iteration_done()
            self._epoch.on_iteration_done()
            self._validation.restarting = False
        if self._unfinished == "batch":
            self._epoch._skip_next_val = True  # `_catch_up` has run it, if it was owed
            self._epoch.on_advance_end(fetcher)
        self._unfinished = "epoch"
        if not self._epoch.done:
            self._catch_up()

    def _fetch_and_train(self, plain: Method, fetcher: Any) -> None:
        self._is_fetching, step = True, self._session.step
        self._session.begin_fetch()
        try:
            plain(fetcher)
        except StopIteration:
            if self._is_fetching and self._may_be_uneven:
                self._session.fewest_batches_left(0)
            raise
        self._session.end_fetch(0)  # no hook has seen a batch that was None
        if self._session.step > step:  # only now has every hook logged for it
            self._record_logged()
            for saver in self._savers:
                saver.catch_up(self._trainer, step)

    def _end_batch(self, plain: Method, fetcher: Any) -> None:
        """Lightning validates, if that is due, and then steps its plateau schedulers."""
        with suppress(CutShort):
            plain(fetcher)
            self._unfinished = "epoch"
        self._session.act(postpone=self._epoch.done)
        self._log_if_due()
        self._leave_if_over()

    def _should_validate(self, plain: Method, fetcher: Any) -> bool:
        """Each rank reads its own clock for Lightning's timer, so trainmon's takes its place."""
        return not self._timer_seconds and bool(plain(fetcher))

    def _time_validation(self, plain: Method) -> Mapping[str, float]:
        trainer, logs = self._trainer, self._logs
        with ExitStack() as always:
            always.callback(setattr, trainer, "training", True)
            always.callback(setattr, logs, "_first_loop_iter", logs._first_loop_iter)
            self._validation.setup_data()
            if not any(trainer.num_val_batches):  # Lightning would do nothing
                return {}
            data = self._validation._combined_loader
            with self._session.evaluating(may_cut=True, loaders=data.flattened) as scores:
                with undone_if_unfinished(trainer, self._session.warn):
                    results = plain()
                scores |= {k: float(v) for each in results for k, v in scalars_among(each).items()}
                self._record_logged()
        return scores

    def _end_pass(self, plain: Method) -> None:
        trainer = self._trainer
        self._leave_if_over()
        at_max_steps = 0 <= trainer.max_steps <= trainer.global_step
        self._session.end_pass(broke_off=trainer.should_stop or at_max_steps)
        self._leave_if_over()
        # A fit that is given more steps later carries on in the epoch that max_steps broke off.
        self._unfinished = "epoch" if at_max_steps else "nothing"
        if self._epoch._num_ready_batches_reached():
            self._unfinished = "schedulers"
        plain()
        self._leave_if_over()

    def _end_epoch(self, plain: Method) -> None:
        """This comes after every hook and scheduler, and before `current_epoch` goes up."""
        if self._unfinished == "schedulers":
            self._unfinished = "nothing"
        self._record_logged()
        stops_early = self._trainer.should_stop and self._fit._can_stop_early
        self._session.end_epoch("body_end", last=stops_early)
        self._log_if_due()
        plain()

    def _end_fit(self, plain: Method) -> None:
        self._session.complete()
        if self._recorder.exit_code:
            # Lightning would kill rank 0 as soon as a rank that it has started exits with the code.
            getattr(self._trainer.strategy.launcher, "procs", []).clear()
        self._writer.supersede_lightnings()
        if self._session.is_unfinished:
            # In on_train_end a moving average overwrites the weights, and ModelCheckpoint may save.
            callbacks, savers = self._trainer.callbacks, self._trainer.checkpoint_callbacks
            savers_first = sorted(callbacks, key=lambda callback: callback not in savers)
            self._attachment.replace(self._trainer, "callbacks", savers_first)
        plain()
        self._record_logged()
        self._writer.finish()

    def _correct_progress(self, *, is_mid_epoch: bool) -> None:
        """From the counts that it stores, Lightning would skip an epoch's end or run it twice."""
        epochs, batches = self._fit.epoch_progress, self._epoch.batch_progress
        for counts in (epochs.current, epochs.total):
            counts.completed = counts.processed = counts.started - is_mid_epoch
        for counts in (batches.current, batches.total):
            counts.completed = counts.processed
        self._fit._restarting = self._epoch.restarting = is_mid_epoch
        self._validation.restarting = True  # so that no resume repeats the sanity check

    def _catch_up(self) -> None:
        self._session.catch_up(may_complete=self._unfinished != "batch")
        self._leave_if_over()

    def _leave_if_over(self) -> None:
        """`should_stop` would yield to min_epochs, validate first, and call the epoch finished."""
        if self._session.is_over:
            raise StopIteration

    def _log_if_due(self) -> None:
        if self._unlogged and self._session.log_is_due:
            self._epoch._batches_that_stepped -= 1  # the loggers' step, which has gone up since
            self._logs.log_metrics(self._unlogged)
            self._epoch._batches_that_stepped += 1
            self._unlogged = {}

    @property
    def _validation_is_empty(self) -> bool:
        lengths = self._trainer.num_val_batches  # none, until Lightning has set up the loaders
        return bool(lengths) and not any(lengths)

    def _record_logged(self) -> None:
        news = self._metrics.news(self._trainer.callback_metrics)
        self._recorder.record(**{k: v for k, v in news.items() if k not in self._own_names})

    def _validations(self) -> Every:
        trainer = self._trainer
        if self._timer_seconds or not trainer.enable_validation:
            return Every()
        if trainer.val_check_batch in (trainer.num_training_batches, math.inf):
            return Every(epochs=(trainer.check_val_every_n_epoch or 1,))
        return Every(steps=(math.ceil(trainer.val_check_batch / trainer.accumulate_grad_batches),))
