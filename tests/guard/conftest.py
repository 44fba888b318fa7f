import pytest

from tests.loop.conftest import recorder  # noqa: F401


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def steps_in(folder):
    return sorted(int(path.name[5:13]) for path in folder.glob("step-*"))


def onset(rec):
    return next((f.since_step for f in rec.status().findings if f.kind == "diverged"), None)


def kinds(rec, *wanted):
    return [event.kind for event in rec.status().events if event.kind in wanted]
