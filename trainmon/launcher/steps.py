"""Makes steps and losses of a script's calls to `backward()` and to its optimizers.

A step ends with the first optimizer that takes it. Others join that step until a new batch is
drawn, or one of them comes again.
"""

from typing import Any
from weakref import WeakSet

from trainmon.launcher.feeds import Feeds
from trainmon.launcher.watch import Watch
from trainmon.runtime import cuda


class Steps:
    def __init__(self, watch: Watch, feeds: Feeds, torch: Any) -> None:
        self._watch, self._feeds, self._torch = watch, feeds, torch
        self.has_optimizer = self.is_in_backward = False
        self.uncounted: object = None  # an optimizer whose hook could do no more than say so
        self._stepped = WeakSet[Any]()
        self._loss: Any = None
        self._losses = 0  # that the step has had: one for each optimizer with a backward pass
        self._is_stepping = False

    def note_backward(self, loss: Any, gradient: object) -> None:
        """The loss is the sum over a step's micro-batches, whose gradients are summed too."""
        if not self.has_optimizer or _is_capturing():
            return
        self.catch_up()
        self._feeds.note_work(self._watch.start(is_in_hook=False))
        is_loss = gradient is None and self._torch.is_tensor(loss) and loss.numel() == 1
        is_tried_again = self._is_stepping and self._loss is not None  # by a closure, as in L-BFGS
        if is_loss and not is_tried_again:
            dtype = self._torch.promote_types(loss.dtype, self._torch.float32)
            value = loss.detach().to(dtype, copy=True)  # the script may change it in place
            is_alike = self._loss is not None and self._loss.device == value.device
            self._loss = self._loss + value if is_alike else value

    def begin(self, optimizer: Any, scaler: Any = None) -> None:
        if _is_capturing():
            return
        if self.uncounted is not optimizer:
            self.catch_up()
        session = self._watch.start(is_in_hook=True)
        self._feeds.note_work(session)
        if optimizer in self._stepped or session.has_new_batch:
            self._stepped.clear()
        if scaler and self._loss is not None:
            self._loss = self._loss / scaler.scale(self._torch.ones_like(self._loss))
        self._is_stepping = True

    def end(self, optimizer: Any) -> None:
        """It may come twice for one step, as from a subclass and from its parent."""
        session, self._is_stepping = self._watch.session, False
        if self.uncounted is optimizer:
            self.uncounted = None
        if session is None or optimizer in self._stepped or _is_capturing():
            return
        loss, self._loss, is_first = self._loss, None, not self._stepped
        self._stepped.add(optimizer)
        self._losses = (0 if is_first else self._losses) + (loss is not None)
        if is_first:
            group: dict[str, Any] = next(iter(getattr(optimizer, "param_groups", ())), {})
            session.step(loss, self._feeds.take_samples(), group.get("lr"))
        elif loss is not None:
            session.record({"loss" if self._losses == 1 else f"loss_{self._losses}": loss})

    def catch_up(self) -> None:
        if (optimizer := self.uncounted) is not None:
            self.begin(optimizer)
            self.end(optimizer)


def _is_capturing() -> bool:
    return cuda.is_started() and cuda.is_capturing()
