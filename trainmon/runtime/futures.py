"""Whatever a background save returns, as one kind of future."""

import inspect
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from functools import partial
from typing import Any, TypeVar

T = TypeVar("T")


def as_future(result: object) -> Future[Any] | None:
    """Resolves once the work is complete. None if `result` stands for no work in progress.

    Raises TypeError for work that can't be waited for, which must not pass for complete.
    """
    work: Any = getattr(result, "upload_completion", result)  # async_save's response
    if isinstance(work, Future):
        return work
    calls_back = _has(work, "add_done_callback")
    if calls_back and (outcome := getattr(work, "result", None) or getattr(work, "wait", None)):
        return after(work, outcome)
    if calls_back or inspect.isawaitable(work):
        raise TypeError(f"a background save returns a concurrent.futures.Future, not {work!r}")
    outcome = _blocking_call(work)
    return in_background("save", outcome) if outcome else None


def after(work: Any, outcome: Callable[[], T]) -> Future[T]:
    """The result of `outcome`, which is called once `work` is done."""
    future = _running_future()
    work.add_done_callback(lambda _: _resolve(future, outcome))
    return future


def in_background(name: str, outcome: Callable[[], T]) -> Future[T]:
    """The result of `outcome`, on a thread that does not hold up the exit as an executor's does."""
    # The thread lets go of the work before the future resolves. Afterwards the interpreter may be
    # exiting, and a daemon thread that frees a torch object then aborts the process.
    future, held = _running_future(), [outcome]
    arguments = future, lambda: held.pop()()
    threading.Thread(target=_resolve, args=arguments, name=f"trainmon-{name}", daemon=True).start()
    return future


def _running_future() -> Future[Any]:
    future: Future[Any] = Future()
    future.set_running_or_notify_cancel()  # the work goes on, so it is too late to cancel
    return future


def _resolve(future: Future[Any], outcome: Callable[[], object]) -> None:
    try:
        result = outcome()
    except BaseException as error:  # torch's CheckpointException is no Exception
        future.set_exception(error)
    else:
        future.set_result(result)


def _blocking_call(work: Any) -> Any:
    if isinstance(work, list | tuple):
        parts = [part for part in map(as_future, work) if part]
        return parts and (lambda: [part.result() for part in wait(parts).done])
    if _has(work, "is_completed"):  # a torch.distributed Work
        return partial(_complete, work)
    if _has(work, "is_alive") or _has(work, "communicate"):  # a thread or a process
        return partial(_join, work)
    if _has(work, "successful"):  # the result of a multiprocessing pool
        return work.get
    return _has(work, "done") and getattr(work, "result", None)  # such as boto3's transfers


def _complete(work: Any) -> None:
    work.wait()
    while not work.is_completed():  # NCCL's wait() only puts the work in a stream's order
        time.sleep(0.01)


def _join(work: Any) -> None:
    code = work.join() if hasattr(work, "join") else work.wait()
    if code := code or getattr(work, "exitcode", 0):
        raise ChildProcessError(f"the process that saves exited with {code}")


def _has(work: object, method: str) -> bool:
    """Unlike hasattr, this is not fooled by a mock, which has every name."""
    return inspect.getattr_static(work, method, None) is not None
