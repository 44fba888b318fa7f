import gc
import os
import signal

import pytest
from hypothesis import settings

from tests.support import FakeClock, tries
from trainmon.runtime.history.origin import Origin

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=tries(100)
)
settings.load_profile("seeded")

# A shell starts a background job with SIGINT ignored. The tests, and every process that they start,
# would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """What is imported here lives to the end, so the garbage collector need never search it."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.fixture(autouse=True)
def _no_idle_waits(monkeypatch):
    """For git at each start, and for the disk at each save. Tests' own processes still do both."""
    monkeypatch.setattr(Origin, "git_commit", lambda _: None)
    monkeypatch.setattr(os, "fsync", lambda _: None)


@pytest.fixture(autouse=True)
def run_dir(tmp_path_factory, monkeypatch):
    """Gives each test its own run directory, and hides the settings of the user's shell."""
    for name in list(os.environ):
        if name.startswith(("TRAINMON_", "SLURM_")):
            monkeypatch.delenv(name)
    folder = tmp_path_factory.mktemp("run-dir")
    monkeypatch.setenv("TRAINMON_DIR", str(folder))
    monkeypatch.setenv("TRAINMON_PORT", "0")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    return folder


@pytest.fixture
def clock():
    return FakeClock()
