"""The callback for the transformers Trainer.

A callback is told neither of an exception nor that a save or an evaluation begins, and is not given
the Trainer. So this one finds it on the call stack, and wraps the methods that `_attach` lists.
"""

import inspect
import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import transformers
from transformers import Trainer, TrainerCallback
from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR, has_length

from trainmon.core.intervals import Every, parse_duration
from trainmon.integrations.attachment import Attachment
from trainmon.recorder import Recorder
from trainmon.runtime.isolation import random_state_kept
from trainmon.runtime.loaders import batch_size

__all__ = ["TrainmonCallback"]

Method = Callable[..., Any]

# A plain entry among the callbacks' states in trainer_state.json. As an ExportableState, the
# callback would make the Trainer raise at its first save after resuming an older checkpoint.
_STATE_KEY = "trainmon"
_LOGS_LEFT_OUT = ("loss", "epoch", "num_input_tokens_seen")  # each is known better at every step
# How Accelerate fails on a stream that yields nothing: in one process, and in several.
_EMPTY_STREAM = (
    "Batch does not contain any data",
    "Unsupported types (<class 'NoneType'>) passed to `_gpu_broadcast_one`",
)


class TrainmonCallback(TrainerCallback):
    """All of trainmon for a Trainer: `callbacks=[TrainmonCallback(save_every="15m")]`.

    It takes the settings of `trainmon.Recorder`, except `save` and `evaluate`. The `*_minutes`
    arguments add a timer to `save_every`, `eval_every` and `log_every`.
    """

    def __init__(
        self,
        name: str | None = None,
        *,
        save_every_minutes: float | None = None,
        eval_every_minutes: float | None = None,
        log_every_minutes: float | None = None,
        **settings: Any,
    ) -> None:
        _add_minutes(settings, "save_every", save_every_minutes)
        _add_minutes(settings, "eval_every", eval_every_minutes)
        _add_minutes(settings, "log_every", log_every_minutes)
        self._attachment = Attachment(
            f"transformers {transformers.__version__}",
            {"name": name, **settings},
            save=self._save,
            evaluate=self._evaluate,
        )

    @property
    def recorder(self) -> Recorder:
        """Of the call of `train()` that is under way, or was the last."""
        return self._attachment.recorder

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        loop = _training_loop_of(state)
        self._trainer: Any = loop["self"]
        self._is_guarded = self._save_is_owed = False
        self._loss: Any = None
        self._samples: int | None = None
        self._tokens_seen: int = state.num_input_tokens_seen
        self._attachment.attach()
        self._attachment.on_detach(self._let_go)
        with self._guard():
            self._act = self._first_actions(loop)
            self._attach()
            self._describe(args, state)

    def on_log(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._attachment.is_attached:
            numbers = {k: v for k, v in kwargs["logs"].items() if isinstance(v, int | float)}
            self.recorder.record(**{k: v for k, v in numbers.items() if k not in _LOGS_LEFT_OUT})

    def on_prediction_step(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._attachment.is_attached:
            self._attachment.session.mark_evaluation_batch()

    def _first_actions(self, loop: dict[str, Any]) -> Callable[[], object]:
        """The Trainer's call that logs, evaluates and saves, as a resume needs it before a step."""
        act = self._attachment.need(self._trainer, "_maybe_log_save_evaluate")
        given = {name: loop.get(name) for name in ("model", "trial", "ignore_keys_for_eval")}
        return partial(act, None, None, epoch=self._trainer.state.epoch, start_time=None, **given)

    def _let_go(self) -> None:
        del self._trainer, self._act
        self._loss = None

    def _attach(self) -> None:
        trainer, wrap = self._trainer, self._attachment.wrap
        wrap(trainer, "get_batch_samples", self._fetch)
        wrap(trainer, "training_step", self._keep_loss)
        wrap(trainer, "_run_epoch", self._run_epoch)
        wrap(trainer, "_maybe_log_save_evaluate", self._between_steps)
        wrap(trainer, "_evaluate", self._time_evaluation)
        wrap(trainer, "_save_checkpoint", self._time_save)
        wrap(trainer, "_finalize_training", self._finalize)
        self._attachment.need(trainer, "_get_output_dir")
        # With these, the guard covers all that is left of train().
        wrap(trainer.callback_handler, "on_epoch_begin", self._guarded)
        for callback in trainer.callback_handler.callbacks:
            wrap(callback, "on_train_begin", self._guarded)

    def _describe(self, args: Any, state: Any) -> None:
        session = self._attachment.session
        epochs = None if state.num_train_epochs == sys.maxsize else state.num_train_epochs
        session.plan(state.max_steps, epochs, steps_are_the_goal=args.max_steps > 0)
        session.expect(
            saves=_every(args.save_strategy, state.save_steps),
            evaluations=_every(args.eval_strategy, state.eval_steps),
        )
        data = self._trainer.eval_dataset
        if (data is None or (has_length(data) and not len(data))) and args.eval_strategy == "no":
            session.refuse_evaluations("the Trainer has no eval_dataset, or an empty one")
        if args.save_only_model:
            session.warn("with save_only_model, a resume loses the optimizer and the scheduler")
        self._attachment.session.resume_at(
            state.global_step, state.stateful_callbacks.get(_STATE_KEY)
        )

    @contextmanager
    def _guard(self) -> Iterator[None]:
        """Ends the run on an exception that is about to leave train()."""
        was_guarded, self._is_guarded = self._is_guarded, True
        try:
            yield
        except BaseException as error:
            if not was_guarded:
                self._attachment.detach(error)
            raise
        finally:
            self._is_guarded = was_guarded

    def _guarded(self, plain: Method, *args: Any, **kwargs: Any) -> Any:
        with self._guard():
            return plain(*args, **kwargs)

    def _run_epoch(self, plain: Method, **given: Any) -> None:
        session, loader = self._attachment.session, given["train_dataloader"]
        is_first = given["epoch"] == given["epochs_trained"]
        self._declared = self._unread = given["steps_in_epoch"] if has_length(loader) else None
        done = given["steps_trained_in_current_epoch"] if is_first else 0
        with self._guard():
            session.begin_pass(
                self._unread,
                epoch=given["epoch"],
                batches=done,
                accumulation=self._trainer.args.gradient_accumulation_steps,
            )
            self._catch_up(given["resume_from_checkpoint"])
            session.skip_done_batches()
            if self._unread:
                self._unread -= done
            plain(**given)

    def _catch_up(self, checkpoint: str | None) -> None:
        """An evaluation that a stop displaced draws the random numbers that it would have drawn."""
        trainer, session = self._trainer, self._attachment.session
        if not (checkpoint and session.owes_evaluation):
            session.catch_up()
            return
        self._attachment.need(trainer, "_load_rng_state")(checkpoint)
        session.catch_up()
        self._do(save=self._save_is_owed)
        if trainer.control.should_training_stop:  # early stopping
            session.complete()
        evaluated = random_state_kept()

        def load_again(plain: Method, path: str) -> None:
            plain(path)
            evaluated.close()

        self._attachment.wrap(trainer, "_load_rng_state", load_again)

    def _fetch(self, plain: Method, *args: Any, **kwargs: Any) -> Any:
        session = self._attachment.session
        if session.is_over:  # resumed at its last step, where the Trainer would take one more
            self._trainer.control.should_training_stop = True
            return [], None
        session.begin_fetch()
        try:
            batches, items = plain(*args, **kwargs)
        except (ValueError, TypeError) as error:
            if not str(error).startswith(_EMPTY_STREAM):
                raise
            batches, items = [], None
        session.end_fetch(len(batches), is_last=len(batches) == self._unread)
        sizes = [size for size in map(batch_size, batches) if size is not None]
        self._loss, self._samples = None, sum(sizes) if sizes else None
        if self._unread:
            self._unread -= len(batches)
            loaders = self._trainer.accelerator.gradient_state  # they read one batch ahead
            if not self._unread and loaders.in_dataloader and not loaders.end_of_dataloader:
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
        trainer, session = self._trainer, self._attachment.session
        self._act = partial(plain, *args, **kwargs)
        control = trainer.control
        log, evaluate, save = control.should_log, control.should_evaluate, control.should_save
        control.should_log = control.should_evaluate = control.should_save = False
        if session.is_over:  # an epoch that a stop cut short
            return
        self._save_is_owed = save
        if trainer.state.global_step > session.step:
            self._step(kwargs.get("learning_rate"), log=log, evaluate=evaluate)
        else:
            session.end_pass(broke_off=control.should_training_stop or control.should_epoch_stop)
            self._do(log=log)
            session.end_epoch(evaluate=evaluate, last=trainer.control.should_training_stop)
        self._do(save=self._save_is_owed)
        trainer.control.should_training_stop |= session.is_over

    def _step(self, learning_rate: float | None, *, log: bool, evaluate: bool) -> None:
        state, args, tokens = self._trainer.state, self._trainer.args, None
        session = self._attachment.session
        if args.include_num_input_tokens_seen != "no":
            # The Trainer has added up all ranks.
            tokens = state.num_input_tokens_seen - self._tokens_seen
            tokens = tokens if state.is_world_process_zero else 0
            self._tokens_seen = state.num_input_tokens_seen
        self._do(log=log)
        ends_epoch = state.epoch % 1 == 0 and state.epoch >= (args.eval_delay or 0)
        later = "evaluate:framework" if ends_epoch and args.eval_strategy == "epoch" else None
        session.prepare_step(state.global_step, "evaluate:delegated" if evaluate else later)
        self.recorder.step(
            samples=self._samples, tokens=tokens, loss=self._loss, learning_rate=learning_rate
        )
        self._do(log=session.log_is_due)

    def _do(self, *, log: bool = False, evaluate: bool = False, save: bool = False) -> None:
        """One call for each action, since save_strategy="best" overrules a save made with one."""
        if log or evaluate or save:
            control = self._trainer.control
            control.should_log, control.should_evaluate, control.should_save = log, evaluate, save
            try:
                self._act()
            finally:
                control = self._trainer.control
                control.should_log = control.should_evaluate = control.should_save = False

    def _evaluate(self, step: int) -> None:
        session, state = self._attachment.session, self._trainer.state
        self._do(log=session.log_is_due, evaluate=True)
        # load_best_model_at_end does nothing, and says nothing, if the best step was not saved.
        best_is_saved = str(state.best_model_checkpoint).endswith(f"-{step}")
        self._save_is_owed |= state.best_global_step == step and not best_is_saved

    def _save(self, step: int) -> None:
        self._do(log=self._attachment.session.log_is_due, save=True)

    def _time_evaluation(self, plain: Method, *args: Any, **kwargs: Any) -> Any:
        # Only eval_on_start comes here other than through `_evaluate`, and it can't be unwound.
        with self._guard(), self._attachment.session.evaluating(may_cut=False):
            return plain(*args, **kwargs)

    def _time_save(self, plain: Method, model: Any, trial: Any, **kwargs: Any) -> None:
        state, output = self._trainer.state, self._trainer._get_output_dir(trial)
        folder = Path(output, f"{PREFIX_CHECKPOINT_DIR}-{state.global_step}")
        with self.recorder.saving() as saving:
            saving.path = folder
            state.stateful_callbacks[_STATE_KEY] = self.recorder.state_dict()
            try:
                plain(model, trial, **kwargs)
            except Exception:
                # resume_from_checkpoint=True would choose it, whole or not.
                if self._trainer.args.should_save and not (folder / TRAINER_STATE_NAME).exists():
                    shutil.rmtree(folder, ignore_errors=True)
                raise
        self._save_is_owed = False

    def _finalize(self, plain: Method, *args: Any, **kwargs: Any) -> Any:
        settings = self._trainer.args
        with self._guard():
            self._attachment.session.complete()
            if self._attachment.session.is_unfinished and settings.save_total_limit == 1:
                # At 1, the Trainer would now delete all but the best checkpoint.
                self._attachment.on_detach(partial(setattr, settings, "save_total_limit", 1))
                settings.save_total_limit = 2
            output = plain(*args, **kwargs)
        self._attachment.detach()
        return output


def _training_loop_of(state: object) -> dict[str, Any]:
    """The local variables of the Trainer's method that has called the callbacks."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        caller = frame.f_locals.get("self")
        if isinstance(caller, Trainer) and caller.state is state:
            return dict(frame.f_locals)
    raise RuntimeError("TrainmonCallback works only inside the train() of a transformers.Trainer")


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
