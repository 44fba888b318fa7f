"""Makes steps and losses of a script's calls to `backward()` and to its optimizers.

A step ends with the first optimizer that takes it. Others join that step until a new batch is
drawn, or one of them comes again.
"""

import time
from typing import Any
from weakref import WeakSet

from trainmon.launcher.feeds import Feeds
from trainmon.launcher.watch import Watch
from trainmon.runtime import cuda


class Steps:
    def __init__(self, watch: Watch, feeds: Feeds, torch: Any) -> None:
        self._watch, self._feeds, self._torch = watch, feeds, torch
        self.is_in_backward = self.are_gradients_zeroed = False
        # An optimizer whose hook could only leave it here. The next hook of any kind counts it.
        self.uncounted: object = None
        self._stepped, self._known = WeakSet[Any](), WeakSet[Any]()
        self._loss: Any = None
        self._loss_began: float | None = None
        self._losses = 0  # that the step has had: one for each optimizer with a backward pass
        self._is_stepping = False

    def note_backward(self, loss: Any, gradient: object) -> None:
        """The loss is the sum over a step's micro-batches, whose gradients are summed too."""
        if self._is_no_training():
            return
        self.catch_up()
        self._watch.has_seen_gradients = True
        if session := self._watch.session:
            self._feeds.note_work(session)
        if self._is_stepping and self._loss is not None:  # a closure tries again, as in L-BFGS
            return
        if self.are_gradients_zeroed or self._loss is None:
            self._loss, self._loss_began, self.are_gradients_zeroed = None, time.monotonic(), False
        if gradient is None and self._torch.is_tensor(loss) and loss.numel() == 1:
            self._add(loss)

    def begin(self, optimizer: Any, scaler: Any = None) -> None:
        if self._is_no_training():
            return
        if self.uncounted is not optimizer:
            self.catch_up()
        if not (session := self._watch.session or self._watch.start(self._loss_began)):
            return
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
        if session is None or optimizer in self._stepped or self._is_no_training():
            return
        loss, self._loss, is_first = self._loss, None, not self._stepped
        self._stepped.add(optimizer)
        self._losses = (0 if is_first else self._losses) + (loss is not None)
        groups: list[dict[str, Any]] = getattr(optimizer, "param_groups", [])
        if is_first and optimizer not in self._known:  # as for a sweep's next model
            session.forget_losses()
        self._known.add(optimizer)
        if is_first:
            session.step(loss, self._feeds.take_samples(), next(iter(groups), {}).get("lr"))
        elif loss is not None:
            session.record({"loss" if self._losses == 1 else f"loss_{self._losses}": loss})

    def catch_up(self) -> None:
        if (optimizer := self.uncounted) is not None:
            self.begin(optimizer)
            self.end(optimizer)

    def _add(self, loss: Any) -> None:
        if self._torch._C._len_torch_dispatch_stack():  # a trace would record what is done here
            return
        dtype = self._torch.promote_types(loss.dtype, self._torch.float32)
        value = loss.detach().to(dtype, copy=True)  # the script may change it in place
        is_alike = self._loss is not None and self._loss.device == value.device
        self._loss = self._loss + value if is_alike else value

    def _is_no_training(self) -> bool:
        """A dataset may take gradients to make a sample, and capturing a graph runs nothing."""
        is_worker = self._torch.utils.data.get_worker_info() is not None
        return is_worker or (cuda.is_started() and cuda.is_capturing())
