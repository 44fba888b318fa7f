import pytest

import trainmon
from tests.loop.conftest import warnings  # noqa: F401


@pytest.fixture
def recorder(clock):
    def make(name="test", **settings):
        defaults = {"serve": False, "progress": False, "clock": clock, "grace_period": "1d"}
        return trainmon.Recorder(name, **defaults | settings)

    return make


@pytest.fixture
def attempt(recorder, clock):
    """One process of a run, whose `mark` is in every step. Returns its state at each step."""

    def run(mark, last_step, state=None, name="test", **settings):
        rec = recorder(name, **settings)
        if state:
            rec.load_state_dict(state)
        with rec:
            states = {rec.status().step: rec.state_dict()}
            while max(states) < last_step:
                clock.advance(1)
                rec.step(mark=mark)
                states[max(states) + 1] = rec.state_dict()
        return states

    return run
