"""What `trainmon run` needs of a callback that it has added to a script."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from trainmon.integrations.attachment import Attachment

T = TypeVar("T")


class Ending(NamedTuple):
    exit_code: int
    signal: int  # the one that stopped the run, on any rank, or else 0
    checkpoint: str | None


def train_with(callback: Any, train: Callable[[], T]) -> tuple[T, Ending]:
    """`train` is a call of `train()` or `fit()`, by a trainer that has the callback."""
    attachment: Attachment[Any] = callback._attachment
    attachment.is_unasked = True
    result = train()
    recorder = attachment.recorder
    last = recorder.status().last_checkpoint
    return result, Ending(recorder.exit_code, recorder.stop_signal, last.path if last else None)
