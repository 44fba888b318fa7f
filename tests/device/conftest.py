import pytest

from tests.device.simulation import Gpu
from tests.loop.conftest import recorder, warnings  # noqa: F401


@pytest.fixture
def gpu(clock, monkeypatch):
    return Gpu(clock, monkeypatch.setattr)
