import pytest

import trainmon


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def recorder(clock):
    def make(**settings):
        defaults = {"serve": False, "progress": False, "clock": clock, "grace_period": "1d"}
        return trainmon.Recorder("test", **defaults | settings)

    return make


def steps_in(folder):
    return sorted(int(path.name[5:13]) for path in folder.glob("step-*"))


def onset(rec):
    return next((f.since_step for f in rec.status().findings if f.kind == "diverged"), None)


def kinds(rec, *wanted):
    return [event.kind for event in rec.status().events if event.kind in wanted]
