import sys

import pytest

from trainmon.core.requests import MAX_OPEN, Requests, RunEndedError, TooManyRequestsError


@pytest.mark.parametrize(
    ("command", "parameters", "intents"),
    [
        ("checkpoint", {}, {"save:request"}),
        ("evaluate", {}, {"evaluate:request"}),
        ("stop", {}, {"stop:requested"}),
        ("stop", {"save": False}, {"stop:unsaved"}),
        ("schedule", {"log_every": "1m"}, {"schedule"}),
    ],
)
def test_a_request_has_its_intents_until_any_of_them_starts_it(command, parameters, intents):
    requests = Requests()
    for intent in intents:
        request = requests.submit(command, parameters)
        assert requests.intents() == intents
        assert (requests.start("log", 3), requests.start(intent, 3)) == ([], [request.id])
        assert (requests.get(request.id).state, requests.intents()) == ("running", set())


def test_parameters_merge_and_the_latest_wins():
    requests = Requests()
    requests.submit("schedule", {"save_every": "1 h", "log_every": None})
    requests.submit("schedule", {"save_every": ["10 sec", "1 epoch"]})
    merged = requests.parameters(requests.start("schedule", 1))
    assert merged == {"save_every": "10s, 1 epoch", "log_every": "off"}


def test_asking_again_joins_a_pending_request_but_not_a_running_one():
    requests = Requests()
    for _ in range(2):
        for save in [True, False] * MAX_OPEN:
            requests.ask("checkpoint")
            requests.ask("stop", save=save)
        assert len(requests.start("save:request", 1)) == 1
        assert len(requests.start("stop:requested", 1)) == 1
        assert len(requests.start("stop:unsaved", 1)) == 1


def test_a_full_queue_lets_in_a_first_stop_and_whatever_the_loop_asks():
    requests = Requests()
    for _ in range(MAX_OPEN):
        requests.submit("evaluate")
    requests.submit("stop", {"save": False})
    requests.submit("stop")
    with pytest.raises(TooManyRequestsError):
        requests.submit("stop")
    requests.ask("checkpoint")
    assert requests.intents() >= {"save:request", "stop:requested"}


def test_after_the_end_nothing_is_taken():
    requests = Requests()
    request = requests.submit("checkpoint")
    requests.close("over")
    requests.ask("stop")
    with pytest.raises(RunEndedError):
        requests.submit("stop")
    assert (requests.intents(), requests.get(request.id).error) == (set(), "over")


def test_a_signal_handler_may_ask_between_any_two_bytecodes():
    requests = Requests()

    def handler(frame, event, argument):
        if frame.f_globals["__name__"] != Requests.__module__:
            return None
        frame.f_trace_opcodes = True
        requests.ask("checkpoint")
        return handler

    def work():
        request = requests.submit("checkpoint")
        requests.ask("evaluate")
        intents = requests.intents()
        requests.finish(requests.start("save:request", 1))
        requests.close("over")
        return requests.get(request.id).state, intents

    tracer = sys.gettrace()
    sys.settrace(handler)
    try:
        outcome = work()
    finally:
        sys.settrace(tracer)
    assert outcome == ("done", {"save:request", "evaluate:request"})
    assert requests.intents() == set()
