import pytest

from tests.loop.conftest import recorder, warnings

__all__ = ["recorder", "warnings"]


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
