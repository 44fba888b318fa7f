"""The hooks on torch, through which a plain loop shows its batches, losses and steps."""

import sys
import threading
import time
from typing import Any

from trainmon.launcher.feeds import Feeds
from trainmon.launcher.patching import Method, wrap
from trainmon.launcher.steps import Steps
from trainmon.launcher.watch import Watch
from trainmon.runtime.compiler import hide_from_compiler, skip_frames


class Hooks:
    def __init__(self, watch: Watch, torch: Any) -> None:
        self._watch, self._is_compiling = watch, torch.compiler.is_compiling
        self._feeds = Feeds(watch)
        self._steps = Steps(watch, self._feeds, torch)
        optimizers = sys.modules["torch.optim.optimizer"]
        optimizers.register_optimizer_step_pre_hook(self._before_step)
        optimizers.register_optimizer_step_post_hook(self._after_step)
        self._wrap(optimizers.Optimizer, "__init__", self._make_optimizer)
        self._wrap(optimizers.Optimizer, "zero_grad", self._zero)
        self._wrap(torch.nn.Module, "zero_grad", self._zero)
        self._wrap(torch.amp.GradScaler, "step", self._scaled_step)
        self._wrap(torch.autograd, "backward", self._backward)  # which Tensor.backward calls
        self._wrap(torch.utils.data.dataloader._BaseDataLoaderIter, "__next__", self._next)
        self.follow(torch.utils.data.DataLoader)
        watch.before_end = self._steps.catch_up
        skip_frames(Hooks._catch_up)

    def follow(self, loader_type: type) -> None:
        self._wrap(loader_type, "__iter__", self._iterate)

    def _wrap(self, owner: object, name: str, around: Method) -> None:
        skip_frames(wrap(owner, name, around), around)

    def _make_optimizer(self, plain: Method, *args: Any, **kwargs: Any) -> None:
        plain(*args, **kwargs)
        hide_from_compiler(Watch)  # an old torch can do this only now

    def _zero(self, plain: Method, *args: Any, **kwargs: Any) -> Any:
        self._steps.are_gradients_zeroed = True
        return plain(*args, **kwargs)

    def _before_step(self, optimizer: Any, args: object, kwargs: object) -> None:
        if not (self._is_compiling() or self._steps.is_in_backward):
            self._watch.call(self._steps.begin, optimizer)

    def _after_step(self, optimizer: Any, args: object, kwargs: object) -> None:
        # A call would break a compiled graph, and in a backward pass CUDA is on another thread.
        if self._is_compiling():
            self._steps.uncounted = optimizer
        elif self._steps.is_in_backward:
            self._steps.uncounted = self
        else:
            self._watch.call(self._steps.end, optimizer)

    def _scaled_step(
        self, plain: Method, scaler: Any, optimizer: Any, *args: Any, **kw: Any
    ) -> Any:
        """It counts even where the scaler skips it, or a run of NaNs would look like a hang."""
        self._watch.call(self._steps.begin, optimizer, scaler)
        result = plain(scaler, optimizer, *args, **kw)
        self._watch.call(self._steps.end, optimizer)
        return result

    def _backward(self, plain: Method, tensors: Any, *args: Any, **kwargs: Any) -> Any:
        watch, steps = self._watch, self._steps
        if steps.is_in_backward:  # as in activation checkpointing
            return plain(tensors, *args, **kwargs)
        watch.has_seen_gradients |= threading.current_thread() is not threading.main_thread()
        watch.call(steps.note_backward, tensors, args[0] if args else kwargs.get("grad_tensors"))
        steps.is_in_backward = True
        try:
            result = plain(tensors, *args, **kwargs)
        finally:
            steps.is_in_backward = False
        self._catch_up()
        return result

    def _catch_up(self) -> None:
        if self._steps.uncounted is not None:
            self._watch.call(self._steps.catch_up)

    def _iterate(self, plain: Method, loader: Any) -> Any:
        self._catch_up()
        self._watch.call(self._feeds.begin_opening)
        began = time.monotonic()
        iterator = plain(loader)
        self._watch.call(self._feeds.open, loader, iterator, began)
        return iterator

    def _next(self, plain: Method, iterator: Any) -> Any:
        watch, feeds = self._watch, self._feeds
        self._catch_up()
        watch.call(feeds.begin_fetch, iterator)
        try:
            batch = plain(iterator)
        except BaseException as error:
            watch.call(feeds.fail_fetch, iterator, isinstance(error, StopIteration))
            raise
        watch.call(feeds.end_fetch, iterator, batch)
        return batch
