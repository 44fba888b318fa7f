"""Gives a transformers Trainer or Lightning the callback, for each call of `train()` or `fit()`."""

import importlib
import signal
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

from trainmon.launcher.patching import Method, wrap
from trainmon.launcher.watch import Watch, say

_PLAN = ("total_steps", "total_epochs")  # the framework knows its own, and these would cut it short


def hook_transformers(watch: Watch, module: ModuleType) -> None:
    wrap(module.Trainer, "train", partial(_train, watch))


def hook_lightning(watch: Watch, module: ModuleType) -> None:
    wrap(module.Trainer, "fit", partial(_fit, watch))


def _train(watch: Watch, plain: Method, trainer: Any, *args: Any, **kwargs: Any) -> Any:
    call = partial(plain, trainer, *args, **kwargs)
    if not (monitor := _make_callback(watch, "transformers", trainer.callback_handler.callbacks)):
        return call()
    trainer.add_callback(monitor)
    try:
        return _run(watch, monitor, trainer, call, "resume_from_checkpoint")
    finally:
        trainer.remove_callback(monitor)


def _fit(watch: Watch, plain: Method, trainer: Any, *args: Any, **kwargs: Any) -> Any:
    call = partial(plain, trainer, *args, **kwargs)
    if any(getattr(callback, "_early_exit", False) for callback in trainer.callbacks):
        watch.stand_down()  # a Tuner's trial, whose steps are undone
        return call()
    if not (monitor := _make_callback(watch, "lightning", trainer.callbacks)):
        return call()
    # Where Lightning would have put it: before those that save.
    trainer.callbacks.insert(len(trainer.callbacks) - len(trainer.checkpoint_callbacks), monitor)
    try:
        return _run(watch, monitor, trainer, call, "ckpt_path")
    finally:
        trainer.callbacks = [callback for callback in trainer.callbacks if callback is not monitor]


def _make_callback(watch: Watch, framework: str, present: list[object]) -> Any:
    """None where the script uses trainmon by itself, or can be watched only as a plain loop."""
    if watch.has_own_recorder:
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
    watch.stand_down()
    return monitor


def _run(watch: Watch, monitor: Any, trainer: Any, call: "partial[Any]", resume_by: str) -> Any:
    import inspect

    given = inspect.signature(call.func).bind(*call.args, **call.keywords)
    if watch.options.resume and not given.arguments.get(resume_by):
        given.arguments[resume_by] = latest = monitor.latest(trainer)
        if latest and _folder(latest) in watch.checkpoint_folders:
            raise SystemExit(
                f"--resume: the script trains a second time in {_folder(latest)}, and would load "
                "the first model's checkpoint. Give each training a folder of its own"
            )
    with watch.making_recorders():
        result = call.func(*given.args, **given.kwargs)
        code, received = monitor.recorder.exit_code, monitor.recorder._run.signals.received
        last = monitor.recorder.status().last_checkpoint
    paths = given.arguments.get(resume_by), last and last.path
    watch.checkpoint_folders |= {_folder(path) for path in paths if isinstance(path, str)}
    # The script would take an unfinished model for the final one, unless it handles the signal.
    if code and not (received and callable(signal.getsignal(received))):
        raise SystemExit(code)
    return result


def _folder(checkpoint: str) -> Path:
    return Path(checkpoint).resolve().parent
