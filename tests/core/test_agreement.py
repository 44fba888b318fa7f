"""One rank's side of an agreement. `test_control.py` joins many of them."""

from trainmon.core.agreement import Agreement, combine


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
