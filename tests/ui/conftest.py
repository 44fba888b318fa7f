from contextlib import ExitStack

import httpx
import pytest

from tests.browser import browser, page, phone  # noqa: F401
from tests.cli.conftest import refusal, trainmon  # noqa: F401
from tests.training import Training
from trainmon.ui.service import serving


@pytest.fixture
def ui(run_dir):
    with serving(port=0) as presence:
        yield presence


@pytest.fixture
def client(ui):
    with httpx.Client(base_url=ui.url, timeout=60, trust_env=False) as client:
        yield client


@pytest.fixture
def train():
    with ExitStack() as stack:
        yield lambda name="gpt", **settings: stack.enter_context(Training(name, **settings))
