import pytest

from tests.browser import browser, page, phone  # noqa: F401
from tests.cli.conftest import refusal, trainmon  # noqa: F401
from tests.integrations.conftest import hf, pl  # noqa: F401
from tests.loop.conftest import action, recorder  # noqa: F401
from tests.profiling.support import assert_torch_is_as_it_was


@pytest.fixture(autouse=True)
def _nothing_is_left_running():
    yield
    assert_torch_is_as_it_was()
