import asyncio

import psutil
import pytest

from tests.server.fake_run import SIGNED, TOKEN, connect, raw_command, raw_request, read_to_end
from tests.support import eventually
from trainmon.server import limits

pytestmark = pytest.mark.slow

AUTHORIZATION = f"Authorization: Bearer {TOKEN}"


def test_a_large_body_is_refused_before_it_is_sent(run, server):
    length = f"Content-Length: {limits.MAX_BODY_BYTES + 1}"
    answer = read_to_end(connect(server, raw_request("POST /stop", AUTHORIZATION, length)))
    assert answer.startswith(b"HTTP/1.1 413")
    assert not run.requests.intents()


def test_a_chunked_body_is_refused_as_it_passes_the_limit(run, server):
    head = raw_request("POST /stop", AUTHORIZATION, "Transfer-Encoding: chunked")
    start_of_a_huge_chunk = b"ffffff\r\n" + b" " * (limits.MAX_BODY_BYTES + 1)
    assert read_to_end(connect(server, head + start_of_a_huge_chunk)).startswith(b"HTTP/1.1 413")
    assert not run.requests.intents()


def test_a_body_at_the_limit_and_many_cookies_are_taken(client):
    body = '{"log_every": "1m"}'.ljust(limits.MAX_BODY_BYTES)
    headers = SIGNED | {"Cookie": "a=" + "b" * 30_000}
    assert client.patch("/schedule", content=body, headers=headers).status_code == 202


@pytest.mark.parametrize("length", ["", "ten", "-1", "1, 2"])
def test_a_malformed_length_is_refused(run, server, length):
    request = raw_request("POST /stop", AUTHORIZATION, f"Content-Length: {length}")
    assert read_to_end(connect(server, request)).startswith(b"HTTP/1.1 400")
    assert not run.requests.intents()


def test_endless_headers_are_refused(server):
    head = b"GET / HTTP/1.1\r\nCookie: ".ljust(limits.MAX_HEADER_BYTES + 1, b"a")
    assert read_to_end(connect(server, head)).startswith(b"HTTP/1.1 400")


def test_silent_and_slow_clients_are_dropped_but_one_that_waits_is_not(run, server, monkeypatch):
    waiting = connect(server, raw_command("/checkpoint?wait=60"))
    ids = eventually(lambda: run.requests.start("save:request", 7))
    monkeypatch.setattr(limits, "CLIENT_SECONDS", 0.2)
    half_a_body = raw_request("POST /stop", AUTHORIZATION, "Content-Length: 9") + b"{"
    slow = [connect(server, data) for data in (b"", b"GET /sta", half_a_body)]
    assert [read_to_end(connection) for connection in slow] == [b""] * 3
    outlasts_the_timer = connect(server, raw_command("/evaluate?wait=0.5"))
    assert read_to_end(outlasts_the_timer).startswith(b"HTTP/1.1 202")
    run.requests.finish(ids)
    assert read_to_end(waiting).startswith(b"HTTP/1.1 200")
    assert run.requests.intents() == {"evaluate:request"}


@pytest.fixture
def three_connections(monkeypatch):
    monkeypatch.setattr(limits, "MAX_CONNECTIONS", 3)


def test_idle_connections_make_room_for_a_command(server, three_connections):
    oldest, *others = [connect(server) for _ in range(3)]
    assert read_to_end(connect(server, raw_command("/stop"))).startswith(b"HTTP/1.1 202")
    assert read_to_end(oldest).startswith(b"HTTP/1.1 503")
    for connection in others:
        connection.sendall(raw_request("GET /healthz", "Connection: close"))
        assert read_to_end(connection).startswith(b"HTTP/1.1 200")


def test_when_all_connections_are_busy_a_new_one_is_refused(run, server, three_connections):
    busy, ids = [], []
    for _ in range(3):
        busy.append(connect(server, raw_command("/checkpoint?wait=60")))
        ids += eventually(lambda: run.requests.start("save:request", 7))
    assert read_to_end(connect(server)).startswith(b"HTTP/1.1 503")
    run.requests.finish(ids)
    assert [read_to_end(connection)[:12] for connection in busy] == [b"HTTP/1.1 200"] * 3


def test_a_caller_that_hangs_up_leaves_its_command_but_no_task(run, loops, server):
    with connect(server, raw_command("/checkpoint?wait=3600")):
        eventually(run.requests.intents)
        while_waiting = asyncio.all_tasks(loops[0])
    eventually(lambda: sum(task.done() for task in while_waiting) == 2)  # the wait and its watcher
    assert run.requests.intents() == {"save:request"}


def test_a_caller_need_not_stay_for_the_answer(run, server):
    connect(server, raw_command("/checkpoint?wait=3600")).close()
    assert eventually(run.requests.intents) == {"save:request"}


def test_a_client_that_takes_no_answer_is_dropped(run, server, monkeypatch):
    monkeypatch.setattr(limits, "CLIENT_SECONDS", 0.5)
    run.change(name="n" * 2**25)  # more than the kernel buffers
    descriptors = psutil.Process().num_fds()
    connection = connect(server, raw_request("GET /status"))
    assert connection.recv(12) == b"HTTP/1.1 200"
    eventually(lambda: psutil.Process().num_fds() <= descriptors + 1)  # only the client's end
    assert len(read_to_end(connection)) < 2**25
