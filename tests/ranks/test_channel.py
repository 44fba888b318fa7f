"""The tree of connections, with a thread for each rank."""

import json
import operator
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
import torch.distributed as dist

from tests.ranks.launch import connections
from tests.support import eventually
from trainmon.runtime.distributed.channel import Channel
from trainmon.runtime.distributed.peers import RanksLostError
from trainmon.runtime.distributed.tree import FAN_OUT, Tree


class Job:
    def __init__(self, size, stack, give_up):
        self.store, self.size = dist.HashStore(), size
        self.pool = stack.enter_context(ThreadPoolExecutor(size))
        self.channels = [Channel(rank, give_up) for rank in range(size)]
        for channel in self.channels:
            stack.callback(channel.close)

    def join(self, rank):
        return self.pool.submit(Tree(self.store, rank, self.size).connect, self.channels[rank])

    def joined(self):
        for joining in [self.join(rank) for rank in range(self.size)]:
            joining.result()
        return self

    def everywhere(self, call):
        return list(self.pool.map(call, range(self.size), self.channels))


@pytest.fixture
def job():
    with ExitStack() as stack:
        yield lambda size, give_up=lambda: None: Job(size, stack, give_up)


@pytest.mark.parametrize("size", [2, FAN_OUT + 1, FAN_OUT + 2, FAN_OUT**2 + FAN_OUT + 3])
def test_collectives_reach_every_rank_with_few_connections_and_no_listener(job, size):
    before, ranks = connections(), job(size).joined()
    assert [link.status for link in connections() - before] == ["ESTABLISHED"] * 2 * (size - 1)
    assert max(len(channel.children) for channel in ranks.channels) <= FAN_OUT
    sums = ranks.everywhere(lambda rank, channel: channel.all_reduce(rank, operator.add))
    assert sums == [sum(range(size))] * size
    assert ranks.everywhere(lambda rank, channel: channel.gather(rank))[0] == list(range(size))


def test_a_message_may_be_large_and_hold_any_text(job):
    text = "line\né\ud800" * 500_000
    echoes = job(2).joined().everywhere(lambda _, channel: channel.all_reduce(text, operator.add))
    assert [echo == text * 2 for echo in echoes] == [True, True]


def test_a_slow_rank_does_not_hide_the_death_of_another(job):
    first, _, last = job(3).joined().channels
    last.close()
    for _ in range(2):
        with pytest.raises(RanksLostError, match="lost touch"):
            first.reduce(0, max)


@pytest.mark.parametrize("message", ["small", "large"])
def test_a_wait_to_receive_or_to_send_can_be_given_up(job, message):
    _, second = job(2, give_up=lambda: "enough").joined().channels
    with pytest.raises(RanksLostError, match="enough"):
        second.all_reduce("x" * (1 if message == "small" else 10**8), max)


def test_no_wait_lasts_for_ever(job, monkeypatch):
    monkeypatch.setattr("trainmon.runtime.distributed.channel.PATIENCE_SECONDS", 0.3)
    with pytest.raises(RanksLostError, match="no answer"):
        job(2).joined().channels[1].broadcast(0)


def test_ctrl_c_ends_a_wait_and_the_other_rank_learns_of_it(job):
    def press_ctrl_c():
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    first, second = job(2, give_up=press_ctrl_c).joined().channels
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            first.reduce(0, max)
    finally:
        signal.signal(signal.SIGINT, before)
    with pytest.raises(RanksLostError):
        second.broadcast(0)


def test_writing_to_a_rank_that_has_left_raises_no_sigpipe(job):
    first, second = job(2).joined().channels
    second.close()
    signals = []
    before = signal.signal(signal.SIGPIPE, lambda number, frame: signals.append(number))
    try:
        with pytest.raises(RanksLostError, match="Broken pipe"):
            eventually(lambda: first.broadcast(False))
    finally:
        signal.signal(signal.SIGPIPE, before)
    assert signals == []


def test_strangers_neither_get_in_nor_hold_the_ranks_up(job):
    ranks, held_back = job(2), threading.Event()

    class Late:
        """Rank 1's view of the store, in which rank 0's address shows only after the strangers."""

        def __getattr__(self, name):
            return getattr(ranks.store, name)

        def get(self, key):
            held_back.wait(60)
            return ranks.store.get(key)

    joining = [ranks.join(0), ranks.pool.submit(Tree(Late(), 1, 2).connect, ranks.channels[1])]
    eventually(lambda: ranks.store.check(["0/0"]))
    address, port, secret = json.loads(ranks.store.get("0/0"))
    with ExitStack() as stack:
        for greeting in [b"", b"GET / HTTP/1.1\r\n\r\n", b"0" * 99, secret[:-1].encode()] * 25:
            stack.enter_context(socket.create_connection((address, port))).sendall(greeting)
        socket.create_connection((address, port)).close()
        held_back.set()
        assert [rank.result() for rank in joining] == [None, None]
        assert ranks.everywhere(lambda rank, channel: channel.all_reduce(rank, max)) == [1, 1]


def test_a_rank_with_no_such_interface_ends_the_wait_of_all(job, monkeypatch):
    ranks = job(2)
    first = ranks.join(0)
    eventually(lambda: ranks.store.check(["entered"]))
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "absent0,lo")
    for joining in (ranks.join(1), first):
        with pytest.raises(RanksLostError, match=r"rank 1 .* 'absent0' .* GLOO_SOCKET_IFNAME"):
            joining.result()
