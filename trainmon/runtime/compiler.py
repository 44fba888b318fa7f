"""Keeps torch.compile from tracing trainmon, whose ever new numbers would recompile each step."""

import inspect
import sys
from collections.abc import Callable

# Private names, which torch has had since 2.7.
_MARKING = ("set_code_exec_strategy", "_FrameAction", "_FrameExecStrategy")


def hide_from_compiler(*classes: type) -> None:
    """Does for their methods what `torch.compiler.disable` does, but adds no cost to a call."""
    if (torch := sys.modules.get("torch")) is None:
        return
    frames = torch._C._dynamo.eval_frame
    can_mark = all(hasattr(frames, name) for name in _MARKING)
    for owner in classes:
        for name, method in inspect.getmembers(owner, inspect.isfunction):
            if hasattr(method, "_torchdynamo_disable"):
                continue
            if can_mark:
                skip = frames._FrameAction.SKIP
                code = inspect.unwrap(method).__code__
                frames.set_code_exec_strategy(code, frames._FrameExecStrategy(skip, skip))
                vars(method)["_torchdynamo_disable"] = True
            elif "torch._dynamo" in sys.modules:
                setattr(owner, name, torch.compiler.disable(method))


def skip_frames(*functions: Callable[..., object]) -> None:
    """They run uncompiled, and what they call is compiled as it would be without them."""
    frames = sys.modules["torch"]._C._dynamo.eval_frame
    for function in functions:
        if all(hasattr(frames, name) for name in _MARKING):
            only_this = frames._FrameAction.SKIP, frames._FrameAction.DEFAULT
            frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(*only_this))
        else:
            frames.skip_code(function.__code__)
