"""Enough real ranks that two of them reach rank 0 only through rank 1."""

import json
import os
import signal

import pytest

from tests.ranks.launch import forked_ranks, logs, results
from tests.support import eventually
from trainmon.runtime.distributed.tree import FAN_OUT

pytestmark = pytest.mark.slow

SIZE = FAN_OUT + 3


def exit_codes(folder, parent):
    assert parent.wait(200) == 0, logs(folder)
    return json.loads((folder / "exit-codes.json").read_text())


def test_what_the_furthest_rank_sees_moves_all_at_one_step(tmp_path):
    signals, tokens = "signals" + ":0" * (SIZE - 1) + ":5", "tokens:100:60:distinct"
    with forked_ranks(tmp_path, signals, tokens, "sockets", size=SIZE) as parent:
        assert exit_codes(tmp_path, parent) == [0] * SIZE, logs(tmp_path)
    stopped = results(tmp_path, signals, SIZE)
    assert [rank["actions"] for rank in stopped] == [
        [[stopped[0]["status"]["step"], "save"]]
    ] * SIZE
    assert {rank["status"]["stop_reason"] for rank in stopped} == {"signal"}
    assert {rank["stored"] for rank in results(tmp_path, tokens, SIZE)} == {100 + 60 * (SIZE - 1)}
    assert results(tmp_path, "sockets", SIZE) == [2 * FAN_OUT, 6, *[2] * (SIZE - 2)]


def test_all_learn_that_an_inner_rank_died_though_its_forked_worker_lives(tmp_path):
    with forked_ranks(tmp_path, "rank_dies", size=SIZE) as parent:
        eventually(lambda: logs(tmp_path).count("lost touch") >= SIZE - 1, seconds=200)
        os.killpg(parent.pid, signal.SIGTERM)
        assert exit_codes(tmp_path, parent) == [1, -signal.SIGKILL, *[1] * (SIZE - 2)]
