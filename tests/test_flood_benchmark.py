"""The arithmetic and the stopped clock of benchmarks/flood.py, on invented times."""

import importlib
import random
from types import SimpleNamespace

import pytest

from benchmarks.turns import STEPS_IN_A_TURN, Turn, speed
from tests.support import ROOT, FakeClock
from trainmon.server import pacing, thread


def pairs_on_a_moody_machine(seed, cost):
    """Its speed wanders by a factor of two, and each turn has noise of its own."""
    chance, loaded, quiet, mood = random.Random(seed), [], [], 1.5
    for index in range(750):
        mood = min(max(mood + chance.gauss(0, 0.05), 1), 2)
        loaded.append(Turn(20, 0.02 * mood * chance.lognormvariate(0, 0.08) * cost(index), 0))
        quiet.append(Turn(20, 0.02 * mood * chance.lognormvariate(0, 0.08), 0))
    return loaded, quiet


@pytest.mark.parametrize("truth", [1, 0.98])
def test_the_interval_covers_the_truth_about_95_times_in_100(truth):
    ratios = [speed(*pairs_on_a_moody_machine(seed, lambda _: 1 / truth)) for seed in range(200)]
    assert 180 <= sum(ratio.low < truth < ratio.high for ratio in ratios) <= 198


def test_a_cost_that_falls_on_few_turns_counts_in_full():
    ratio = speed(*pairs_on_a_moody_machine(0, lambda index: 1 if index % 25 else 2))
    assert ratio.low < 25 / 26 < ratio.high < 1


def test_the_servers_budget_earns_only_in_loaded_turns(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    server_time, clock, cpu = importlib.import_module("server_time"), FakeClock(), FakeClock()
    monkeypatch.setattr(server_time, "time", SimpleNamespace(monotonic=clock))
    servers = server_time.ServerTime()
    with servers.installed():
        budget = thread.Budget(cpu_clock=cpu, savings=0)
    budget.applies = True
    cpu.advance(0.01)
    assert budget.pause_seconds() == pytest.approx(0.01 / pacing.SHARE)
    with servers.stopped():
        for _ in range(3):
            clock.advance(60)
            servers.turn(lambda: clock.advance(0.001))
    rested = 3 * STEPS_IN_A_TURN * 0.001
    assert budget.pause_seconds() == pytest.approx(0.01 / pacing.SHARE - rested)
