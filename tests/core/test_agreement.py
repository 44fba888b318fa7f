"""Many ranks in memory, each with a loop and a listener that a seeded scheduler interleaves."""

import functools
import random

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from trainmon.core.agreement import Agreement, combine

INTENTS = ["log", "evaluate", "save:time", "save:request", "stop:signal"]
LAPSING = "save:time"


class Rank:
    def __init__(self, rng, agreement):
        self.agreement = agreement
        self.pace, self.eagerness = rng.uniform(0.05, 1), rng.uniform(0.05, 1)
        self.now, self.step_seconds = rng.uniform(0, 1e6), 10 ** rng.uniform(-3, 1)
        self.step = 0
        self.stage = "computing"
        self.rung = False
        self.intents, self.acting_on, self.actions = set(), set(), []
        self.proposal = None

    def move_loop(self):
        """One indivisible move of the training thread, as in `step()` and `Group`."""
        if self.stage == "computing":
            self.step += 1
            self.now += self.step_seconds
            self.stage = "checking the alarm"
        elif self.stage == "checking the alarm":
            self.stage, self.rung = "agreeing" if self.rung else "computing", False
        elif self.stage == "agreeing":
            if not self.agreement.must_wait(self.step, self.intents, self.now):
                self.acting_on, self.stage = self.agreement.due(self.step), "acting"
        else:
            if self.acting_on:
                self.actions.append((self.step, self.acting_on))
            self.intents -= self.acting_on
            self.rung |= self.agreement.done(self.step, self.intents, self.now)
            self.stage = "computing"


def simulate(size, seed, agreement=Agreement, moves=250):
    rng = random.Random(seed)
    ranks = [Rank(rng, agreement()) for _ in range(size)]
    listening, decision, raised = [], None, set()
    for move in range(10_000):
        if move < moves and rng.random() < 0.1:
            rank, intent = rng.choice(ranks), rng.choice(INTENTS)
            rank.intents.add(intent)
            rank.rung = True
            raised.add(intent)
        if move < moves and rng.random() < 0.2:  # met in another way, as by an epoch's save
            rank = rng.choice(ranks)
            if rank.stage == "computing":
                rank.intents.discard(LAPSING)
        if not listening and any(r.agreement.unheard(r.intents) for r in ranks):
            listening, decision = list(ranks), None
        for rank in listening[:]:
            if rng.random() > max(rank.eagerness, 0.3):
                continue
            if rank.proposal is None:
                rank.rung = True
                rank.proposal = rank.agreement.propose(rank.step, rank.intents)
            elif decision:
                rank.agreement.decide(decision)
                rank.proposal = None
                listening.remove(rank)
        if listening and not decision and all(rank.proposal for rank in ranks):
            decision = functools.reduce(combine, (rank.proposal for rank in ranks))
        for rank in ranks:
            if rng.random() < rank.pace or move >= moves:
                rank.move_loop()
        is_quiet = not any(r.intents or r.rung or r.stage in ("agreeing", "acting") for r in ranks)
        if move >= moves and not listening and is_quiet:
            return ranks, raised
    pytest.fail("the ranks never came to rest")


def check_agreement(size, seed):
    ranks, raised = simulate(size, seed)
    assert all(rank.actions == ranks[0].actions for rank in ranks)
    assert set().union(*(intents for _, intents in ranks[0].actions)) | {LAPSING} == raised | {
        LAPSING
    }


@settings(max_examples=40)
@given(size=st.integers(2, 12), seed=st.integers(0, 2**32))
def test_every_rank_does_every_intent_at_the_same_step(size, seed):
    check_agreement(size, seed)


@pytest.mark.slow
@settings(max_examples=6)
@given(size=st.integers(13, 1024), seed=st.integers(0, 2**32))
@example(size=1024, seed=0)
def test_also_in_a_large_job(size, seed):
    check_agreement(size, seed)


def test_the_simulation_would_catch_a_missing_fence():
    class Fenceless(Agreement):
        def must_wait(self, step, intents, now):
            return False

    with pytest.raises(pytest.fail.Exception, match="never came to rest"):
        simulate(4, seed=1, agreement=Fenceless)


def test_an_intent_is_decided_once_while_it_waits_for_its_step():
    agreement = Agreement()
    agreement.decide(agreement.propose(7, {"save:request"}))
    assert agreement.unheard({"save:request", "log"}) == {"log"}
    assert (agreement.due(7), agreement.due(8)) == (set(), {"save:request"})


def test_a_rank_does_not_run_on_past_its_own_unheard_intent():
    agreement = Agreement()
    assert agreement.done(5, {"stop:signal"}, now=100.0)
    assert not agreement.must_wait(6, {"stop:signal"}, now=100.9)
    assert agreement.must_wait(7, {"stop:signal"}, now=101.0)
    assert not agreement.must_wait(7, set(), now=101.0)


def test_proposals_combine_to_the_latest_step_and_every_intent():
    assert combine((8, ["log"]), (7, ["evaluate", "log"])) == (8, ["evaluate", "log"])
