"""Fixtures for a real browser. A conftest.py imports them."""

import pytest

from tests.support import program

CHROMIUM_FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-gpu",
    "--disable-quic",
    "--disable-sync",
]


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import expect, sync_playwright  # `make test-lowest` lacks it

    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program("chromium"), args=CHROMIUM_FLAGS)


@pytest.fixture
def page(browser):
    yield from _watched_page(browser)


@pytest.fixture
def phone(browser):
    screen = {"width": 390, "height": 844}
    yield from _watched_page(browser, viewport=screen, is_mobile=True, has_touch=True)


def _watched_page(browser, **device):
    """Fails the test on an uncaught error, or on anything that the page's policy blocked."""
    errors, messages = [], []
    with browser.new_context(**device) as context:
        page = context.new_page()
        page.set_default_timeout(60_000)
        page.on("pageerror", lambda error: errors.append(error))
        page.on("console", lambda message: messages.append(message.text))
        yield page
    assert errors == []
    assert [text for text in messages if not text.startswith("Failed to load resource")] == []
