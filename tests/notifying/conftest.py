import pytest

from tests.cli.conftest import refusal, trainmon  # noqa: F401
from tests.notifying.inbox import Inbox


@pytest.fixture(autouse=True)
def outside_kubernetes_and_proxies(monkeypatch):
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
    monkeypatch.setenv("no_proxy", "127.0.0.1")


@pytest.fixture
def patient(monkeypatch):
    """On a busy machine, the sending process may take longer to start than an exit waits."""
    monkeypatch.setattr("trainmon.notifying.sender.EXIT_SECONDS", 60.0)
    monkeypatch.setattr("trainmon.loop.outputs.HUNG_SECONDS", 90.0)


@pytest.fixture
def inbox():
    with Inbox() as inbox:
        yield inbox
