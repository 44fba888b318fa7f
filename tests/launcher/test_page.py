"""The live page of a plain loop under `trainmon run`, in a real browser."""

import json

import pytest

from tests.browser import browser, page  # noqa: F401
from tests.launcher.support import SCRIPTS, status_of, watching
from tests.support import eventually

expect = pytest.importorskip("playwright.sync_api").expect
pytestmark = pytest.mark.slow


def test_a_save_is_refused_and_stop_anyway_stops(page, run_dir):  # noqa: F811
    with watching(SCRIPTS / "train.py", "--epochs", 0, TRAINMON_TOKEN="off") as job:
        eventually(lambda: status_of("train").get("step"))
        page.goto(json.loads((run_dir / "runs/train/address.json").read_text())["url"])
        page.locator("#checkpoint").click()
        expect(page.locator("#outcomes")).to_contain_text("with trainmon.Recorder(state=")
        page.locator("#stop").click()
        page.get_by_role("button", name="Stop anyway").click()
        assert job.wait(60) == 0
    assert status_of("train")["stop_reason"] == "requested"
