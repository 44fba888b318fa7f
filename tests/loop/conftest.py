import logging

import pytest

import trainmon


@pytest.fixture
def recorder(clock):
    """Makes recorders on the fake clock, with no server and nothing to say about grace."""

    def make(name="test", **settings):
        defaults = {"serve": False, "progress": False, "clock": clock, "grace_period": "1d"}
        return trainmon.Recorder(name, **defaults | settings)

    return make


@pytest.fixture
def train(clock):
    """Takes steps of a given length, up to a stop. Returns the last `Due`."""

    def take(rec, steps, seconds=1, **values):
        for _ in range(steps):
            clock.advance(seconds)
            due = rec.step(**values)
            if due.stop:
                break
        return due

    return take


@pytest.fixture
def action(clock):
    """Makes callbacks that take time and remember their steps."""

    def make(seconds=0, result=None):
        def callback(step):
            callback.steps.append(step)
            clock.advance(seconds)
            return result

        callback.steps = []
        return callback

    return make


@pytest.fixture
def warnings(caplog):
    return lambda: [
        record.getMessage()
        for record in caplog.records
        if record.name == "trainmon" and record.levelno >= logging.WARNING
    ]
