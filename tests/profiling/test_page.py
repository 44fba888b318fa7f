"""The Profile button in a real browser."""

from pathlib import Path

import pytest

from tests.profiling.test_surfaces import NAME, site  # noqa: F401
from trainmon.runtime.directory.layout import RunDirectory

expect = pytest.importorskip("playwright.sync_api").expect
pytestmark = pytest.mark.slow


def test_the_button_shows_the_operators_and_hands_out_the_trace(page, site):  # noqa: F811
    url, token = site
    page.goto(f"{url}/#token={token}")
    page.get_by_role("button", name="Profile…").click()
    expect(page.get_by_label("Rank", exact=True)).to_be_hidden()
    page.get_by_label("Steps", exact=True).fill("3")
    page.get_by_role("button", name="Start").click()

    result = page.locator("#profile-result")
    expect(result).to_contain_text("Profile of 3 steps after step")
    assert result.locator("th").all_inner_texts() == ["Operator", "Self time", "Share", "Calls"]
    assert NAME in result.locator("td").all_text_contents()
    assert result.locator("img").count() == 0
    with page.expect_download() as download:
        page.get_by_role("button", name="Download trace").click()
    trace = RunDirectory().folder("gpt") / download.value.suggested_filename
    assert Path(download.value.path()).read_bytes() == trace.read_bytes()

    trace.unlink()
    page.get_by_role("button", name="Download trace").click()
    expect(result).to_contain_text("could not be downloaded: no such trace")
    page.get_by_role("button", name="Close").click()
    expect(result).to_be_hidden()
