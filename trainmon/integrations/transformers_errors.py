"""Ends the run when an exception leaves `train()`, which the Trainer tells no callback of.

`train()` is under way when a callback first hears of it, so only what it calls can be wrapped.
"""

from collections.abc import Callable, Iterator
from typing import Any

from trainmon.integrations.attachment import Attachment, Method

# Each is watched if this version has it. The first two hold nearly all of training, from 5.3 on.
_OF_TRAINER = (
    "_run_epoch",
    "_finalize_training",
    "training_step",
    "_maybe_log_save_evaluate",
    "_evaluate",
    "_load_rng_state",
    "_load_best_model",
    "store_flos",
    "log",
)
_OF_HANDLER = ("call_event", "on_epoch_begin", "on_train_end")


class ErrorWatch:
    def __init__(self, attachment: Attachment[Any], trainer: Any) -> None:
        """It has to come after all other hooks, so that it sees their exceptions too."""
        self._attachment, self._trainer = attachment, trainer
        self._depth = 0  # of the watched calls under way
        handler = trainer.callback_handler
        for owner, names in ((trainer, _OF_TRAINER), (handler, _OF_HANDLER)):
            for name in names:
                if hasattr(owner, name):
                    attachment.wrap(owner, name, self._call)
        for callback in handler.callbacks:  # the handler is in the middle of calling these
            attachment.wrap(callback, "on_train_begin", self._call)
        attachment.wrap(trainer, "get_batch_samples", self._fetch)

    def _call(self, plain: Method, /, *args: Any, **kwargs: Any) -> Any:
        """Only the outermost call ends the run, since any between may catch the exception."""
        self._depth += 1
        try:
            return plain(*args, **kwargs)
        except BaseException as error:
            if self._depth == 1:
                self._attachment.detach(error)
            raise
        finally:
            self._depth -= 1

    def _fetch(self, plain: Method, *args: Any, **kwargs: Any) -> Any:
        """Where no watched call is around a step, as before 5.3, the step's batches stand in."""
        batches, items = self._call(plain, *args, **kwargs)
        return batches if self._depth else _WatchedBatches(batches, self._leave_step), items

    def _leave_step(self) -> None:
        """Python shows the exception to nobody while it unwinds, so the run can't name it."""
        control = self._trainer.control
        if not (control.should_training_stop or control.should_epoch_stop):  # else it is a `break`
            self._attachment.detach(RuntimeError("the Trainer raised in a step: see its traceback"))


class _WatchedBatches(list[Any]):
    """Tells when a `for` over it is left early, such as by an optimizer that runs out of memory."""

    def __init__(self, batches: list[Any], on_leaving: Callable[[], None]) -> None:
        super().__init__(batches)
        self._on_leaving = on_leaving

    def __iter__(self) -> Iterator[Any]:
        try:
            yield from super().__iter__()
        except GeneratorExit:
            self._on_leaving()
            raise
