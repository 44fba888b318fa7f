"""The callback for the transformers Trainer.

A callback is told neither of an exception nor that a save or an evaluation begins, and is not given
the Trainer. So this one finds it on the call stack, and has a driver wrap some of its methods. They
are those that all supported versions share, however each divides its training loop.
"""

import inspect
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import transformers
from transformers import Trainer, TrainerCallback
from transformers.trainer_utils import has_length
from typing_extensions import Unpack

from trainmon.core.intervals import Every, parse_duration
from trainmon.integrations import versions
from trainmon.integrations.attachment import Attachment, Method
from trainmon.integrations.transformers_checkpoints import CheckpointWriter
from trainmon.integrations.transformers_errors import ErrorWatch
from trainmon.integrations.transformers_folder import STATE_KEY, latest
from trainmon.loop.evaluator import CutShort
from trainmon.loop.keywords import CallbackSettings
from trainmon.recorder import Recorder
from trainmon.runtime.isolation import random_state_kept
from trainmon.runtime.loaders import batch_size

__all__ = ["TrainmonCallback"]

_RESUME = "trainer.train(resume_from_checkpoint=monitor.latest(trainer))"
_LOGS_LEFT_OUT = ("loss", "epoch", "num_input_tokens_seen")  # each is known better at every step
# How Accelerate fails on a stream that yields nothing: in one process, and in several.
_EMPTY_STREAM = (
    "Batch does not contain any data",
    "Unsupported types (<class 'NoneType'>) passed to `_gpu_broadcast_one`",
)


class TrainmonCallback(TrainerCallback):
    """All of trainmon for a Trainer: `callbacks=[TrainmonCallback(save_every="15m")]`.

    It takes the settings of `trainmon.Recorder`, except those that save or evaluate. The
    `*_minutes` arguments add a timer to `save_every`, `eval_every` and `log_every`.
    """

    def __init__(
        self,
        name: str | None = None,
        *,
        save_every_minutes: float | None = None,
        eval_every_minutes: float | None = None,
        log_every_minutes: float | None = None,
        **settings: Unpack[CallbackSettings],
    ) -> None:
        given = {"name": name, **settings}
        _add_minutes(given, "save_every", save_every_minutes)
        _add_minutes(given, "eval_every", eval_every_minutes)
        _add_minutes(given, "log_every", log_every_minutes)
        versions.require("transformers", transformers.__version__)
        framework = f"transformers {transformers.__version__}"
        self._attachment = Attachment[_Driver](framework, _RESUME, given)

    @property
    def recorder(self) -> Recorder:
        """Of the call of `train()` that is under way, or was the last."""
        return self._attachment.recorder

    def latest(self, trainer: Trainer) -> str | None:
        """This run's newest complete checkpoint, or None. Every rank must call it.

        `trainer.train(resume_from_checkpoint=monitor.latest(trainer))`
        """
        return latest(trainer.args)

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._attachment.attach(partial(_Driver, self._attachment, _training_loop_of(state)))

    def on_log(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._attachment.driver:
            self._attachment.driver.record(_scalars(kwargs["logs"]))

    def on_prediction_step(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._attachment.driver:
            self._attachment.session.mark_evaluation_batch()


class _Driver:
    """Takes over the Trainer's logging, evaluating and saving, so that trainmon sets the order."""

    def __init__(self, attachment: "Attachment[_Driver]", loop: dict[str, Any]) -> None:
        self._attachment, self._session = attachment, attachment.session
        self._safeguard = attachment.safeguard
        self._trainer = trainer = loop["self"]
        self._checkpoint: str | None = loop.get("resume_from_checkpoint")
        self._tokens_seen: int = trainer.state.num_input_tokens_seen
        for name in ("epochs_trained", "steps_trained_in_current_epoch"):
            if name not in loop:
                raise attachment.lack_of(f"the variable {name} in the Trainer's loop")
        self._epochs = range(loop["epochs_trained"], trainer.state.num_train_epochs)  # yet to begin
        self._done: int = loop["steps_trained_in_current_epoch"]  # batches of the first of those
        self._length: int | None = loop.get("steps_in_epoch")  # if the Trainer asks only once
        self._declared: int | None = None  # batches in this epoch
        self._has_finished = False
        self._fetched = 0
        self._loss: Any = None  # of the step under way
        self._samples: int | None = None
        self._scores: dict[str, float] = {}
        self._early_logs: dict[str, float] = {}  # of a step that is yet to be counted
        self._save_is_owed = False  # it stays so while the guard holds the save
        self._unranked: Callable[[], bool] | None = None  # ranks the score that was held
        # The Trainer's call that logs, evaluates and saves. A resume may need it before any step.
        act = attachment.need(trainer, "_maybe_log_save_evaluate")
        given = {name: loop.get(name) for name in ("model", "trial", "ignore_keys_for_eval")}
        self._act = partial(act, None, None, epoch=trainer.state.epoch, start_time=None, **given)
        self._add_hooks()
        self._describe(trainer.args, trainer.state)
        self._writer = CheckpointWriter(attachment, trainer, loop.get("trial"), self._checkpoint)
        ErrorWatch(attachment, trainer)

    def save(self) -> None:
        self._do(log=self._session.log_is_due, save=True)

    def record(self, logs: dict[str, float]) -> None:
        """The Trainer logs a step before trainmon counts it."""
        if self._trainer.state.global_step > self._session.step:
            self._early_logs |= logs
        else:
            self._attachment.recorder.record(**logs)

    def evaluate(self) -> Mapping[str, float]:
        state = self._trainer.state
        self._do(log=self._session.log_is_due, evaluate=True)
        # load_best_model_at_end does nothing, and says nothing, if the best step was not saved.
        best_is_saved = str(state.best_model_checkpoint).endswith(f"-{state.global_step}")
        self._save_is_owed |= state.best_global_step == state.global_step and not best_is_saved
        return self._scores

    def _add_hooks(self) -> None:
        trainer, wrap = self._trainer, self._attachment.wrap
        # The handler's hooks return once every callback has been called, in whatever order.
        wrap(trainer.callback_handler, "on_epoch_begin", self._begin_epoch)
        wrap(trainer, "get_batch_samples", self._fetch)
        wrap(trainer, "training_step", self._keep_loss)
        wrap(trainer, "_maybe_log_save_evaluate", self._between_steps)
        wrap(trainer, "_evaluate", self._time_evaluation)
        wrap(trainer, "_determine_best_metric", self._rank)
        wrap(trainer, "_save_checkpoint", self._time_save)
        wrap(trainer.callback_handler, "on_train_end", self._end_training)
        if not self._epochs:  # it resumes after its last, and winds up with one of these two
            wrap(trainer, "store_flos", self._finish_first)
            wrap(trainer, "_load_best_model", self._finish_first)

    def _describe(self, args: Any, state: Any) -> None:
        session, data = self._session, self._trainer.eval_dataset
        epochs = None if state.num_train_epochs == sys.maxsize else state.num_train_epochs
        session.plan(state.max_steps, epochs, steps_are_the_goal=args.max_steps > 0)
        session.expect(
            saves=_every(args.save_strategy, state.save_steps),
            evaluations=_every(args.eval_strategy, state.eval_steps),
        )
        if (data is None or (has_length(data) and not len(data))) and args.eval_strategy == "no":
            session.refuse_evaluations("the Trainer has no eval_dataset, or an empty one")
        if args.save_only_model:
            session.warn("with save_only_model, a resume loses the optimizer and the scheduler")
        stored = state.stateful_callbacks.get(STATE_KEY)
        session.resume_at(state.global_step, int(state.epoch or 0), stored)

    def _begin_epoch(self, plain: Method, *args: Any, **kwargs: Any) -> Any:
        trainer, session = self._trainer, self._session
        trainer.control = plain(*args, **kwargs)
        epoch, self._epochs = self._epochs.start, self._epochs[1:]
        self._fetched, self._done = self._done, 0
        loader = trainer.callback_handler.train_dataloader
        self._declared = (self._length or len(loader)) if has_length(loader) else None
        accumulation = trainer.args.gradient_accumulation_steps
        session.begin_pass(
            loader, self._declared, epoch=epoch, batches=self._fetched, accumulation=accumulation
        )
        self._catch_up()
        session.skip_done_batches()
        if self._fetched and hasattr(transformers.trainer, "skip_first_batches"):
            skip = partial(_skip_in_epoch, loader, epoch)
            self._attachment.wrap(transformers.trainer, "skip_first_batches", skip)
        return trainer.control

    def _catch_up(self) -> None:
        """An evaluation that a stop displaced draws the random numbers that it would have drawn."""
        if not self._session.owes_evaluation:
            self._session.catch_up()
            return
        self._attachment.need(self._trainer, "_load_rng_state")(self._checkpoint)
        self._session.catch_up()
        self._do(save=self._may_save())
        if self._trainer.control.should_training_stop:  # early stopping
            self._session.complete()
        after_the_evaluation = random_state_kept()

        def load_again(plain: Method, path: str) -> None:
            plain(path)
            after_the_evaluation.close()

        self._attachment.wrap(self._trainer, "_load_rng_state", load_again)

    def _fetch(self, plain: Method, iterator: Any, wanted: int, *args: Any, **kwargs: Any) -> Any:
        session = self._session
        if session.is_over:  # resumed at its last step, where the Trainer would take one more
            self._trainer.control.should_training_stop = True
            return [], None
        if self._declared:  # before 5.3, a resumed epoch asks for the skipped batches on top
            wanted = min(wanted, self._declared - self._fetched)
        if not wanted:
            return [], None
        session.begin_fetch()
        try:
            batches, items = plain(iterator, wanted, *args, **kwargs)
        except (ValueError, TypeError) as error:
            if not str(error).startswith(_EMPTY_STREAM):
                raise
            batches, items = [], None
        self._fetched += len(batches)
        session.end_fetch(len(batches), is_last=self._fetched == self._declared)
        sizes = [size for size in map(batch_size, batches) if size is not None]
        self._loss, self._samples = None, sum(sizes) if sizes else None
        if self._fetched == self._declared:
            loader = self._trainer.accelerator.gradient_state  # it reads one batch ahead
            if loader.in_dataloader and not loader.end_of_dataloader:
                session.warn(
                    f"the loader declares {self._declared} batches but has more, which the Trainer "
                    "leaves out. trainmon.count_batches() finds the true length beforehand",
                    "length",
                )
        return batches, items

    def _keep_loss(self, plain: Method, *args: Any, **kwargs: Any) -> Any:
        """The loss that the Trainer logs is an average in which a NaN counts as nothing."""
        share = plain(*args, **kwargs)
        self._loss = share.detach() if self._loss is None else self._loss + share.detach()
        return share

    def _between_steps(self, plain: Method, *args: Any, **kwargs: Any) -> None:
        """Follows every callback's on_step_end, and on_epoch_end, and so sees what all want."""
        trainer, session, control = self._trainer, self._session, self._trainer.control
        self._act = partial(plain, *args, **kwargs)
        log, evaluate, save = control.should_log, control.should_evaluate, control.should_save
        control.should_log = control.should_evaluate = control.should_save = False
        if session.is_over:  # the Trainer ends the epoch that a stop has cut short
            self._finish()
            return
        self._save_is_owed |= save
        self._do(log=log)
        is_step = trainer.state.global_step > session.step
        if is_step:
            self._count_step(kwargs.get("learning_rate"))
            self._rank_held_score()
            self._end_step(evaluate=evaluate)
        else:
            session.end_pass(broke_off=self._breaks_off)
            if evaluate:
                session.expect_evaluation()
            session.end_epoch("epoch_end", last=trainer.control.should_training_stop)
        self._do(log=session.log_is_due)
        self._do(save=self._may_save())
        trainer.control.should_training_stop |= session.is_over
        if not is_step and (trainer.control.should_training_stop or not self._epochs):
            self._finish()

    def _end_step(self, *, evaluate: bool) -> None:
        args, state, session = self._trainer.args, self._trainer.state, self._session
        if evaluate:
            with suppress(CutShort), session.evaluating(may_cut=True):
                self.evaluate()
        ends_epoch = self._breaks_off or self._fetched == self._declared
        # The Trainer may save this step before the epoch's end, and that checkpoint must know.
        evaluates_next = args.eval_strategy == "epoch" and state.epoch >= (args.eval_delay or 0)
        if ends_epoch and evaluates_next and self._save_is_owed:
            session.expect_evaluation()
        session.act(postpone=ends_epoch)

    @property
    def _breaks_off(self) -> bool:
        control = self._trainer.control
        return bool(control.should_training_stop or control.should_epoch_stop)

    def _count_step(self, learning_rate: float | None) -> None:
        state, tokens = self._trainer.state, None
        if self._trainer.args.include_num_input_tokens_seen not in ("no", False):
            # The Trainer has added up all ranks.
            tokens = state.num_input_tokens_seen - self._tokens_seen
            tokens = tokens if state.is_world_process_zero else 0
            self._tokens_seen = state.num_input_tokens_seen
        self._attachment.recorder.step(
            samples=self._samples, tokens=tokens, loss=self._loss, learning_rate=learning_rate
        )
        logs, self._early_logs = self._early_logs, {}
        self.record(logs)

    def _do(self, *, log: bool = False, evaluate: bool = False, save: bool = False) -> None:
        """Never evaluate and save in one call: save_strategy="best" would overrule the save."""
        if log or evaluate or save:
            control = self._trainer.control
            control.should_log, control.should_evaluate, control.should_save = log, evaluate, save
            try:
                self._act()
            finally:
                control = self._trainer.control
                control.should_log = control.should_evaluate = control.should_save = False

    def _time_evaluation(self, plain: Method, *args: Any, **kwargs: Any) -> Any:
        def evaluate() -> Any:
            with self._session.evaluating(may_cut=False) as self._scores:
                metrics = plain(*args, **kwargs)
                self._scores |= _scalars(metrics)
            return metrics

        if self._session.is_evaluating:
            return evaluate()
        # This is eval_on_start. It picks no best model, so it can't stand in for one that is owed.
        return None if self._session.owes_evaluation else evaluate()

    def _may_save(self) -> bool:
        return self._save_is_owed and self._safeguard.allows_save()

    def _rank(self, plain: Method, *args: Any, **kwargs: Any) -> Any:
        """A score whose save is held can't be the best, since the best model has to load."""
        if self._trainer.args.metric_for_best_model is None or self._safeguard.allows_save():
            return plain(*args, **kwargs)
        self._unranked = partial(plain, *args, **kwargs)
        return False

    def _rank_held_score(self) -> None:
        """After a lone overflow, the next step's weights stand in for those that were scored."""
        rank, self._unranked = self._unranked, None
        if rank and self._safeguard.allows_save() and rank():
            self._save_is_owed |= self._trainer.args.save_strategy != "no"

    def _time_save(self, plain: Method, *args: Any, **kwargs: Any) -> None:
        self._writer.time_save(plain, *args, **kwargs)
        self._save_is_owed = False

    def _finish(self) -> None:
        """After the last epoch, and before the Trainer loads its best model and cleans up."""
        if self._has_finished:
            return
        self._has_finished = True
        if not self._session.is_over:
            self._catch_up()
            self._session.complete()
        self._writer.finish()
        needs_more = self._session.is_unfinished or self._safeguard.spared
        if needs_more and self._trainer.args.save_total_limit == 1:
            # At 1, the Trainer would now delete all but the best checkpoint.
            self._attachment.replace(self._trainer.args, "save_total_limit", 2)

    def _finish_first(self, plain: Method, *args: Any, **kwargs: Any) -> Any:
        self._finish()
        return plain(*args, **kwargs)

    def _end_training(self, plain: Method, *args: Any, **kwargs: Any) -> Any:
        control = self._finish_first(plain, *args, **kwargs)
        self._attachment.detach()
        return control


def _skip_in_epoch(own: object, epoch: int, plain: Method, /, *args: Any, **kwargs: Any) -> Any:
    """transformers 4.57 leaves the shortened loader at epoch 0, and so in that epoch's order."""
    rest = plain(*args, **kwargs)
    if args and args[0] is own and hasattr(rest, "set_epoch"):
        rest.set_epoch(epoch)
    return rest


def _training_loop_of(state: object) -> dict[str, Any]:
    """The local variables of the Trainer's method that has called the callbacks."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        caller = frame.f_locals.get("self")
        if isinstance(caller, Trainer) and caller.state is state:
            return dict(frame.f_locals)
    raise RuntimeError("TrainmonCallback works only inside the train() of a transformers.Trainer")


def _scalars(logs: Mapping[str, object]) -> dict[str, float]:
    return {k: v for k, v in logs.items() if isinstance(v, int | float) and k not in _LOGS_LEFT_OUT}


def _every(strategy: str, steps: float) -> Every:
    if strategy == "steps" and steps:
        return Every(steps=(int(steps),))
    return Every(epochs=(1,)) if strategy == "epoch" else Every()


def _add_minutes(settings: dict[str, Any], name: str, minutes: float | None) -> None:
    if minutes is None:
        return
    try:
        seconds = parse_duration(f"{minutes} minutes")
    except ValueError:
        raise ValueError(f"{name}_minutes must be a positive number, not {minutes!r:.80}") from None
    given = settings.get(name) or []
    settings[name] = [*(given if isinstance(given, list | tuple) else [given]), f"{seconds}s"]
