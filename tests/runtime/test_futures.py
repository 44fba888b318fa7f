import asyncio
import queue
import subprocess
import sys
import threading
import weakref
from concurrent.futures import Future
from multiprocessing.pool import ThreadPool
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
import torch
import torch.distributed as dist

from trainmon.runtime.futures import as_future


@pytest.mark.parametrize(
    "result",
    [None, "out", Path("out"), 3, {"done": True}, ("out", 3), [], MagicMock(), torch.ones(2)],
)
def test_a_finished_result_is_no_future(result):
    assert as_future(result) is None


@pytest.mark.parametrize("kind", [Future, torch.futures.Future])
@pytest.mark.parametrize("wrap", [lambda f: f, lambda f: SimpleNamespace(upload_completion=f)])
def test_a_future_gives_its_result_or_error(kind, wrap):
    good, bad = kind(), kind()
    futures = as_future(wrap(good)), as_future(wrap(bad))
    assert [future.done() for future in futures] == [False, False]
    good.set_result("out")
    bad.set_exception(OSError("disk full"))
    assert (futures[0].result(0), repr(futures[1].exception(0))) == ("out", "OSError('disk full')")


def test_several_futures_end_with_the_last_even_if_one_fails():
    first, second = Future(), torch.futures.Future()
    future = as_future([first, "out", second])
    first.set_exception(OSError("disk full"))
    assert not future.done()
    second.set_result(None)
    assert str(future.exception(60)) == "disk full"


def test_a_collective(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    group = dist.ProcessGroupGloo(dist.HashStore(), 0, 1)
    work = group.allreduce([torch.ones(1)])
    assert (as_future(work).exception(60), work.is_completed()) == (None, True)


def test_a_collective_that_is_only_queued_on_a_device_is_not_complete():
    asked, completed = threading.Event(), threading.Event()
    work = SimpleNamespace(
        wait=lambda: True, is_completed=lambda: asked.set() or completed.is_set()
    )
    future = as_future(work)
    assert asked.wait(60)
    assert not future.done()
    completed.set()
    assert future.exception(60) is None


def test_the_waiting_thread_lets_go_of_the_work_before_the_future_resolves():
    class Work:
        def wait(self):
            may_end.wait()

        def is_completed(self):
            return True

    may_end, seen, work = threading.Event(), queue.Queue(), Work()
    held, future = weakref.ref(work), as_future(work)
    future.add_done_callback(lambda _: seen.put(held()))
    del work
    may_end.set()
    assert seen.get(timeout=60) is None


def test_a_thread_and_a_pool():
    written = threading.Event()
    thread = threading.Thread(target=written.wait)
    thread.start()
    with ThreadPool(1) as pool:
        futures = as_future(thread), as_future(pool.apply_async(written.wait))
        assert [future.done() for future in futures] == [False, False]
        written.set()
        assert [future.result(60) for future in futures] == [None, True]


def test_a_process_fails_by_its_exit_code():
    good, bad = (subprocess.Popen([sys.executable, "-c", f"exit({code})"]) for code in (0, 3))
    assert as_future(good).exception(60) is None
    assert "exited with 3" in str(as_future(bad).exception(60))


def test_a_coroutine_is_refused():
    coroutine = asyncio.sleep(0)
    with pytest.raises(TypeError, match=r"concurrent\.futures\.Future"):
        as_future(coroutine)
    coroutine.close()
