import asyncio
import itertools
import time
from functools import partial
from types import SimpleNamespace

import pytest

from tests.server.fake_run import SIGNED, connect, raw_request, read_to_end
from tests.support import FakeClock
from trainmon.server import limits, pacing, reader
from trainmon.server.pacing import SAVINGS_SECONDS, SHARE, Budget, PacedSelector, SharedRender


@pytest.fixture
def cpu():
    return FakeClock()


@pytest.fixture
def budget(clock, cpu):
    budget = Budget(clock, cpu)
    budget.applies = True
    return budget


def test_steady_work_gets_its_share_and_the_savings_however_long_the_rest(budget, clock, cpu):
    clock.advance(86400)
    for _ in range(1000):
        cpu.advance(0.002)
        clock.advance(budget.pause_seconds())
    assert cpu.now == pytest.approx((clock.now - 86400) * SHARE + SAVINGS_SECONDS)


def test_two_pages_and_a_scrape_each_second_never_wait(budget, clock, cpu):
    """A page asks three times in two seconds. With cold caches, an answer takes up to 3 ms."""
    for _ in range(100):
        clock.advance(1)
        for _ in range(4):
            cpu.advance(0.003)
            assert budget.pause_seconds() == 0


def test_a_flood_of_readers_leaves_the_overdraft_to_commands(budget, clock, cpu, monkeypatch):
    async def sleep(seconds):
        clock.advance(seconds)

    async def flood():
        for _ in range(1000):
            await budget.turn()
            cpu.advance(0.006)  # twice the usual
            assert budget.pause_seconds(pacing.OVERDRAFT_SECONDS) == 0

    monkeypatch.setattr(asyncio, "sleep", sleep)
    asyncio.run(flood())
    assert cpu.now == pytest.approx(clock.now * SHARE + SAVINGS_SECONDS, abs=0.01)


def test_a_full_garbage_collection_delays_no_reader(budget, cpu):
    cpu.advance(0.5)
    assert budget.pause_seconds() == 0


def test_the_loop_sleeps_only_past_the_overdraft(budget, clock, cpu, monkeypatch):
    monkeypatch.setattr(pacing, "time", SimpleNamespace(sleep=clock.advance))
    with PacedSelector(budget) as selector:
        for _ in range(1000):
            cpu.advance(0.002)
            selector.select(0)
    allowance = SAVINGS_SECONDS + pacing.OVERDRAFT_SECONDS
    assert cpu.now == pytest.approx(clock.now * SHARE + allowance)


def test_readers_share_only_a_render_that_began_after_they_asked():
    shared, renders = SharedRender(), iter(range(9))
    early = time.perf_counter()
    assert [shared.get(early, renders.__next__) for _ in range(3)] == [0, 0, 0]
    assert shared.get(time.perf_counter(), renders.__next__) == 1
    assert shared.get(early, renders.__next__, "another format") == 2


def test_commands_and_a_scrape_pass_the_queue_and_nothing_else_does(client, monkeypatch):
    queued = []

    async def turn(self):
        queued.append(True)
        await asyncio.sleep(0)

    def queues(method, path, headers=None):
        queued.clear()
        client.request(method, path, headers=headers)
        return bool(queued)

    monkeypatch.setattr(Budget, "turn", turn)
    monkeypatch.setattr(limits, "SCRAPE_GAP_SECONDS", 3600)
    prometheus = {"User-Agent": "Prometheus/2.42.0"}
    assert not queues("POST", "/checkpoint", SIGNED)
    assert not queues("GET", "/metrics", prometheus)
    assert queues("GET", "/metrics", prometheus)
    assert queues("POST", "/checkpoint")
    assert queues("GET", "/stacks", SIGNED)
    assert queues("GET", "/nowhere")


@pytest.mark.parametrize("line", ["GET /metrics", "nonsense"])
def test_a_real_server_rests_for_requests_and_for_nonsense(run, clock, cpu, monkeypatch, line):
    """The clock moves only while the server rests."""
    fake_time = SimpleNamespace(sleep=clock.advance, perf_counter=time.perf_counter)
    monkeypatch.setattr(pacing, "time", fake_time)
    monkeypatch.setattr(pacing, "MAX_TURN_SECONDS", 0)
    monkeypatch.setattr("trainmon.server.thread.Budget", lambda: Budget(clock, cpu))
    data = raw_request(line, "Connection: close")
    with run.server() as server:
        read_to_end(connect(server, data))  # the budget applies from here on
        for _ in range(50):
            cpu.advance(0.01)
            assert read_to_end(connect(server, data)).startswith(b"HTTP/1.1")
        allowance = SAVINGS_SECONDS + pacing.OVERDRAFT_SECONDS
        assert cpu.now == pytest.approx(clock.now * SHARE + allowance)


def test_reads_of_the_history_get_their_share_however_long_each_takes(clock, monkeypatch):
    """Each read costs 0.4 s of CPU time, and the clock moves only while the reader rests."""

    async def sleep(seconds):
        clock.advance(seconds)

    async def read_ten_times():
        paced = reader.Reader()
        times = [await paced.read(clock) for _ in range(10)]
        await paced.close()
        return times

    used = partial(next, itertools.count(0.4, 0.4))
    monkeypatch.setattr(reader, "time", SimpleNamespace(thread_time=used, monotonic=clock))
    monkeypatch.setattr(reader, "Budget", partial(Budget, clock))
    monkeypatch.setattr(asyncio, "sleep", sleep)
    times = asyncio.run(read_ten_times())
    assert times[:3] == [0, 0, 0]
    assert times[-1] == pytest.approx((9 * 0.4 - reader.SAVINGS_SECONDS) / SHARE)
