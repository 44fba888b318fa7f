"""What a process can do around the server, and what the server must not do to the process."""

import asyncio
import gc
import inspect
import itertools
import logging
import os
import signal
import socket
import subprocess
import sys
import textwrap
import threading
import weakref
from functools import partial

import httpx
import psutil
import pytest
from fastapi import FastAPI

from tests.server.fake_run import FakeRun, connect, raw_command, raw_request, read_to_end
from tests.support import ROOT, eventually
from trainmon.server import limits, pacing, thread
from trainmon.server.app import create_app

pytestmark = pytest.mark.slow


def is_up(server):
    return httpx.get(f"{server.url}/healthz", timeout=60, trust_env=False).is_success


def server_threads():
    return [thread for thread in threading.enumerate() if thread.name == "trainmon-server"]


def refuses_connections(server):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", server.port)) != 0


def run_script(body):
    script = "from tests.server.fake_run import *\n" + textwrap.dedent(body)
    env = os.environ | {"FASTAPI_OTEL_AUTO_CONFIGURE": "true", "WEB_CONCURRENCY": ""}
    command = [sys.executable, "-W", "error::ResourceWarning", "-c", script]
    result = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True, timeout=120)
    return result.returncode, result.stdout, result.stderr


def test_it_starts_again_on_the_same_port_at_once(run):
    with run.server() as first:
        read_to_end(connect(first, raw_request("GET /healthz", "Connection: close")))
    assert refuses_connections(first)
    with run.server(port=first.port) as second:
        assert second.url == f"http://127.0.0.1:{first.port}"
        assert is_up(second)


def test_two_runs_that_ask_for_one_port_both_serve_and_take_their_own_commands(run, server):
    other = FakeRun()
    with other.server(port=server.port) as second:
        assert second.port != server.port
        read_to_end(connect(second, raw_command("/stop")))
    assert (run.requests.intents(), other.requests.intents()) == (set(), {"stop:requested"})


def test_an_ipv6_address_comes_in_brackets(run):
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("no IPv6 on loopback")
    with run.server(host="[::1]") as server:
        assert server.url == f"http://[::1]:{server.port}"
        assert is_up(server)


@pytest.mark.parametrize(
    ("bound", "here", "elsewhere"),
    [
        ("0.0.0.0", "127.0.0.1", "localhost"),
        ("::", "[::1]", "localhost"),
        ("127.0.0.1", "127.0.0.1", "127.0.0.1"),
    ],
)
def test_a_wildcard_gets_an_address_for_this_host_and_the_hosts_name_for_others(
    run, monkeypatch, bound, here, elsewhere
):
    monkeypatch.setattr(limits.Listener, "getsockname", lambda _: (bound, 9))  # it is on loopback
    monkeypatch.setattr(socket, "gethostname", lambda: "localhost")
    with run.server() as server:
        assert (server.url, server.public_url) == (f"http://{here}:9", f"http://{elsewhere}:9")


def test_a_bind_that_fails_raises(run, monkeypatch):
    def forbidden(*args, **kwargs):
        raise PermissionError("not on this node")

    monkeypatch.setattr(socket, "create_server", forbidden)
    with pytest.raises(OSError, match="not on this node"):
        run.server(port=80).__enter__()


def test_an_app_that_fails_to_start_raises_and_leaves_no_thread(run, monkeypatch):
    monkeypatch.setattr(thread, "create_app", lambda *args: FastAPI(lifespan=lambda app: 1 / 0))
    server = run.server()
    with pytest.raises(OSError, match="did not start"):
        server.__enter__()
    assert refuses_connections(server)
    assert not server_threads()


def test_ctrl_c_at_any_line_of_entering_leaves_no_thread_and_no_socket(run, caplog):
    def interrupt_at(line):
        lines = itertools.count()

        def trace(frame, event, argument):
            if event == "line" and next(lines) == line:
                raise KeyboardInterrupt
            return trace if frame.f_code.co_filename == thread.__file__ else None

        return trace

    descriptors, tracer = psutil.Process().num_fds(), sys.gettrace()
    for line in itertools.count():
        server = run.server()
        sys.settrace(interrupt_at(line))
        try:
            server.__enter__()
        except KeyboardInterrupt:
            assert not server_threads()
            assert psutil.Process().num_fds() <= descriptors
        else:
            break
        finally:
            sys.settrace(tracer)
    server.__exit__()
    assert line > 2
    assert caplog.messages == []


def test_ctrl_c_while_the_app_is_built_is_raised_as_it_is(run, monkeypatch):
    def interrupted(*args):
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        return create_app(*args)

    monkeypatch.setattr(thread, "create_app", interrupted)
    server = run.server()
    with pytest.raises(KeyboardInterrupt):
        server.__enter__()
    assert not server_threads()
    assert refuses_connections(server)


def test_after_the_exit_it_holds_nothing_of_the_run():
    run = FakeRun()
    references = weakref.ref(run), weakref.ref(run.requests)
    gc.disable()
    try:
        with run.server() as server:
            for request in (raw_command("/stop"), raw_request("GET /metrics", "Connection: close")):
                assert read_to_end(connect(server, request)).startswith(b"HTTP/1.1 20")
        del run
        assert [reference() for reference in references] == [None, None]
    finally:
        gc.enable()


def test_it_works_inside_a_running_event_loop_as_in_a_notebook(run):
    async def cell():
        with run.server() as server:
            return is_up(server)

    assert asyncio.run(cell())


def test_callers_that_wait_at_the_exit_get_their_answer(run):
    with run.server() as server:
        stop = connect(server, raw_command("/stop?wait=3600"))
        save = connect(server, raw_command("/checkpoint?wait=3600"))
        idle = connect(server, raw_request("POST /stop", "Content-Length: 9"))
        eventually(lambda: run.requests.intents() >= {"stop:requested", "save:request"})
        run.requests.finish(run.requests.start("stop:requested", 7))
    assert not server_threads()
    assert read_to_end(stop).startswith(b"HTTP/1.1 200")
    assert read_to_end(save).startswith(b"HTTP/1.1 202")
    idle.close()


@pytest.mark.filterwarnings("ignore:unclosed transport")
def test_a_dead_thread_costs_one_warning_and_leaves_no_socket_and_no_task(run, monkeypatch, caplog):
    """The garbage collector would unwind a task that was left, in the middle of any other code.

    Starlette formats a traceback as it unwinds, which parses source. Python 3.11.7 raises
    SystemError where that interrupts another `ast.parse`.
    """
    tasks = []

    def faulty(self, timeout=None):
        tasks.extend(asyncio.all_tasks())
        raise MemoryError("injected")

    with run.server() as server:
        waiting = connect(server, raw_command("/checkpoint?wait=3600"))
        eventually(run.requests.intents)
        monkeypatch.setattr(pacing.PacedSelector, "select", faulty)
        eventually(lambda: not server_threads())
        assert refuses_connections(server)
        read_to_end(waiting)
        server.linger()
    assert {inspect.getcoroutinestate(task.get_coro()) for task in tasks} == {inspect.CORO_CLOSED}
    caplog.set_level(logging.DEBUG, "trainmon")
    tasks.clear()
    gc.collect()
    (record,) = caplog.records
    assert (record.name, record.levelno) == ("trainmon", logging.WARNING)
    assert "injected" in record.getMessage()


def test_the_users_own_uvicorn_and_asyncio_are_still_heard(server, caplog):
    read_to_end(connect(server, b"nonsense\r\n\r\n"))
    for name in ("uvicorn.error", "asyncio"):
        logging.getLogger(name).warning("mine")
    assert caplog.messages == ["mine", "mine"]


def test_it_is_silent_and_leaves_the_process_as_it_found_it():
    result = run_script("""
        import asyncio, logging, random, signal, sys, threading, psutil, prometheus_client

        def state():
            names = ("", "asyncio", "uvicorn", "uvicorn.error", "uvicorn.access", "fastapi")
            loggers = [logging.getLogger(name) for name in names]
            return (
                [(x.level, x.propagate, x.disabled, x.handlers[:], x.filters[:]) for x in loggers],
                logging.getLevelName(5),
                [signal.getsignal(number) for number in signal.valid_signals()],
                signal.pthread_sigmask(signal.SIG_BLOCK, []),
                asyncio.get_event_loop_policy(),
                random.getstate(),
                [family.name for family in prometheus_client.REGISTRY.collect()],
                threading.enumerate(),
                psutil.Process().num_fds(),
                sys.getswitchinterval(),
            )

        logging.basicConfig(level=logging.NOTSET)
        before = state()
        with FakeRun().server() as server:
            for line in ("GET /metrics", "GET /nowhere", "POST /stop", "nonsense"):
                read_to_end(connect(server, raw_request(line, "Connection: close")))
            connect(server, raw_command("/checkpoint?wait=60")).close()
        assert state() == before
    """)
    assert result == (0, "", "")


def test_a_forked_child_keeps_no_socket_and_its_exit_stops_nothing():
    result = run_script("""
        import os, signal, sys, warnings
        from tests.support import eventually

        warnings.simplefilter("ignore")
        run = FakeRun()
        with run.server() as server:
            waiting = connect(server, raw_command("/checkpoint?wait=60"))
            ids = eventually(lambda: run.requests.start("save:request", 7))
            if not (leaver := os.fork()):
                sys.exit()
            assert os.waitpid(leaver, 0)[1] == 0
            if not (worker := os.fork()):
                signal.alarm(100)
                signal.pause()
            run.requests.finish(ids)
            assert read_to_end(waiting).startswith(b"HTTP/1.1 200")
        with run.server(port=server.port) as second:
            os.kill(worker, signal.SIGKILL)
            assert second.port == server.port
    """)
    assert result == (0, "", "")


def test_neither_sigpipe_nor_a_server_left_running_decides_the_exit():
    result = run_script("""
        import signal

        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        server = FakeRun().server().__enter__()
        for _ in range(10):
            connect(server, raw_request("GET /healthz") * 5).close()
        read_to_end(connect(server, raw_request("GET /healthz", "Connection: close")))
    """)
    assert result == (0, "", "")


def test_a_connection_that_arrives_with_the_exit_is_closed(run, loops, caplog, recwarn):
    gc.collect()
    recwarn.clear()
    caplog.set_level(logging.DEBUG, "trainmon")
    late = []

    def arrive_and(stop):
        late.append(connect(server))
        loop.call_soon(stop)  # in the same turn of the loop as the accept

    with run.server() as server:
        [loop] = loops
        loop.call_soon_threadsafe = partial(loop.call_soon_threadsafe, arrive_and)
    assert read_to_end(late[0]) == b""
    gc.collect()  # a transport that was never closed would warn
    assert (caplog.messages, recwarn.list) == ([], [])
