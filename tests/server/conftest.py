import asyncio

import httpx
import pytest

from tests.browser import browser, page, phone  # noqa: F401
from tests.server.fake_run import FakeRun
from trainmon.server import pacing


@pytest.fixture
def run():
    return FakeRun()


@pytest.fixture
def unpaced(monkeypatch):
    monkeypatch.setattr(pacing, "SHARE", 100)


@pytest.fixture
def server(run, unpaced):
    with run.server() as server:
        yield server


@pytest.fixture
def client(server):
    with httpx.Client(base_url=server.url, timeout=60, trust_env=False) as client:
        yield client


@pytest.fixture
def loops(monkeypatch):
    """The event loops of the servers that start from here on."""
    found = []

    class Loop(asyncio.SelectorEventLoop):
        def __init__(self, selector):
            super().__init__(selector)
            found.append(self)

    monkeypatch.setattr(asyncio, "SelectorEventLoop", Loop)
    return found
