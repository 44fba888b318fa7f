import os
import threading

import pytest

from tests.loop.conftest import warnings  # noqa: F401
from tests.pushing.support import FakeReceiver, finish_requests


@pytest.fixture(autouse=True)
def no_proxies(monkeypatch):
    for name in list(os.environ):
        if name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)


@pytest.fixture
def receiver():
    with FakeReceiver() as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.released.set()
        finish_requests()
        server.shutdown()
