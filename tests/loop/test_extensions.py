"""A new extension needs a row in the table of intents and a line of wiring, and no other edit."""

import json

import pytest

from trainmon.core.intents import TABLE, Row


class Patience:
    """Asks for a save and for itself after some bad losses in a row, as a guard would."""

    name = "patience"

    def __init__(self):
        self.bad_steps, self.called_back_at = set(), []

    def __call__(self, run, intents):
        step = run.position.step
        if "patience" in intents:
            self.called_back_at.append(step)
        if run.scalars.numbers().get("loss", 0) > 1 and step not in self.bad_steps:
            self.bad_steps.add(step)
            return {"patience", "save:request"} if len(self.bad_steps) == 3 else None
        return None

    def state_dict(self):
        return {"bad_steps": sorted(self.bad_steps)}

    def load_state_dict(self, state):
        self.bad_steps = set(state["bad_steps"])


@pytest.fixture
def extended(recorder, monkeypatch):
    monkeypatch.setitem(TABLE, "patience", Row("extension"))

    def make(**settings):
        rec, extension = recorder(log_every="1 steps", **settings), Patience()
        rec._dispatcher.extensions = (*rec._dispatcher.extensions, extension)
        return rec, extension

    return make


def test_its_intents_are_carried_out_at_the_next_step(extended, train, action):
    save = action()
    rec, patience = extended(save=save)
    with rec:
        train(rec, 4, loss=0.5)
        train(rec, 6, loss=2.0)
    assert (patience.called_back_at, save.steps) == ([8], [8, 10])


def test_its_data_crosses_a_resume_and_adds_no_key_to_the_state(extended, recorder, train):
    rec, _ = extended()
    with rec:
        train(rec, 2, loss=2.0)
    state = json.loads(json.dumps(rec.state_dict()))
    plain = recorder().state_dict()
    assert (state.keys(), state["history"].keys()) == (plain.keys(), plain["history"].keys())

    rec, patience = extended()
    rec.load_state_dict(state)
    with rec:
        train(rec, 3, loss=2.0)
    assert patience.called_back_at == [4]


def test_states_with_and_without_it_open_either_way(extended, recorder, train):
    with recorder() as plain:
        train(plain, 2)
    rec, patience = extended()
    rec.load_state_dict(plain.state_dict())
    with rec:
        train(rec, 1, loss=2.0)
    assert patience.bad_steps == {3}

    plain = recorder()
    plain.load_state_dict(rec.state_dict())
    assert plain.status().step == 3
