"""Gives a transformers Trainer or Lightning the callback, for each call of `train()` or `fit()`."""

import importlib
import os
import signal
from contextvars import ContextVar
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from trainmon.launcher.patching import Method, wrap
from trainmon.launcher.watch import Watch, say

if TYPE_CHECKING:
    from trainmon.integrations.unasked import Ending

_PLAN = ("total_steps", "total_epochs")  # the framework knows its own, and these would cut it short
# A training inside another, such as a probe in a callback, must not take over its folder.
_is_training = ContextVar("_is_training", default=False)


def hook_transformers(watch: Watch, module: ModuleType) -> None:
    wrap(module.Trainer, "train", partial(_train, watch))


def hook_lightning(watch: Watch, module: ModuleType) -> None:
    wrap(module.Trainer, "fit", partial(_fit, watch))
    watch.attempt(wrap, module.Trainer, "_fit_impl", partial(_fit_on_rank, watch))


def _train(watch: Watch, plain: Method, trainer: Any, *args: Any, **kwargs: Any) -> Any:
    call = partial(plain, trainer, *args, **kwargs)
    if not (monitor := _make_callback(watch, "transformers", trainer.callback_handler.callbacks)):
        return call()
    trainer.add_callback(monitor)
    try:
        call, resumed = _resuming(watch, monitor, call, "resume_from_checkpoint")
        result, ending = _train_with(watch, monitor, call)
    finally:
        trainer.pop_callback(monitor)
    _conclude(watch, ending, resumed)
    return result


def _fit(watch: Watch, plain: Method, trainer: Any, *args: Any, **kwargs: Any) -> Any:
    call = partial(plain, trainer, *args, **kwargs)
    if any(getattr(callback, "_early_exit", False) for callback in trainer.callbacks):
        watch.stand_down()  # a Tuner's trial, whose steps are undone
        return call()
    if not (monitor := _make_callback(watch, "lightning", trainer.callbacks)):
        return call()
    # Where Lightning would have put it: before those that save.
    trainer.callbacks.insert(len(trainer.callbacks) - len(trainer.checkpoint_callbacks), monitor)
    trainer._trainmon_callback = monitor
    try:
        call, resumed = _resuming(watch, monitor, call, "ckpt_path")
        result = call()
    finally:
        del trainer._trainmon_callback
        trainer.callbacks = [callback for callback in trainer.callbacks if callback is not monitor]
    if ending := vars(trainer.state).pop("_trainmon_ending", None):
        _conclude(watch, ending, resumed)
    return result


def _fit_on_rank(watch: Watch, plain: Method, trainer: Any, *args: Any, **kwargs: Any) -> Any:
    """Under ddp_spawn this is in a child, which gets the trainer and gives back its `state`."""
    call = partial(plain, trainer, *args, **kwargs)
    if not (monitor := getattr(trainer, "_trainmon_callback", None)):
        return call()
    result, trainer.state._trainmon_ending = _train_with(watch, monitor, call)
    return result


def _make_callback(watch: Watch, framework: str, present: list[object]) -> Any:
    """None where trainmon watches already, or can watch this only as a plain loop."""
    if watch.has_own_recorder or _is_training.get():
        return None
    settings = {name: text for name, text in watch.options.settings.items() if name not in _PLAN}
    try:
        kind = importlib.import_module(f"trainmon.integrations.{framework}").TrainmonCallback
        if any(isinstance(callback, kind) for callback in present):
            watch.leave_alone()
            return None
        monitor = kind(**settings)
    except Exception as error:
        say(f"watching this as a plain loop, without the callback: {error}")
        return None
    return monitor


def _resuming(
    watch: Watch, monitor: Any, call: "partial[Any]", by: str
) -> "tuple[partial[Any], object]":
    """The call as `--resume` makes it, and its argument `by`, which names a checkpoint."""
    import inspect

    given = inspect.signature(call.func).bind(*call.args, **call.keywords)
    given.apply_defaults()
    if watch.options.resume and not given.arguments.get(by):
        given.arguments[by] = latest = monitor.latest(call.args[0])
        if latest and _folder(latest) in watch.checkpoint_folders:
            raise SystemExit(
                f"--resume: the script trains a second time in {_folder(latest)}, and would load "
                "the first model's checkpoint. Give each training a folder of its own"
            )
        # By default, Lightning 2.6 refuses its own checkpoint if a hyperparameter is an object.
        if latest and given.arguments.get("weights_only", False) is None and _is_own(latest):
            given.arguments["weights_only"] = False
    return partial(call.func, *given.args, **given.kwargs), given.arguments.get(by)


def _train_with(watch: Watch, monitor: Any, call: Method) -> "tuple[Any, Ending]":
    from trainmon.integrations.unasked import train_with

    watch.stand_down()
    token = _is_training.set(True)
    try:
        with watch.making_recorders():
            return train_with(monitor, call)
    finally:
        _is_training.reset(token)


def _conclude(watch: Watch, ending: "Ending", resumed: object) -> None:
    """Not after an exception, as the script may try the same training again."""
    paths = resumed, ending.checkpoint
    watch.checkpoint_folders |= {_folder(path) for path in paths if isinstance(path, str)}
    # The script would take an unfinished model for the final one, unless it handles the signal.
    if ending.exit_code and not (ending.signal and callable(signal.getsignal(ending.signal))):
        raise SystemExit(ending.exit_code)


def _is_own(checkpoint: str) -> bool:
    """Another user's file is not trusted to run code."""
    path = Path(checkpoint)
    return path.exists() and path.stat().st_uid == os.geteuid()


def _folder(checkpoint: str) -> Path:
    return Path(checkpoint).resolve().parent
