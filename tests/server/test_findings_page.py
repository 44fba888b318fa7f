"""Findings and rollbacks on the page, in a real browser."""

import math

import pytest
from playwright.sync_api import expect

import trainmon
from tests.server.fake_run import NEW, FakeRun
from tests.server.findings import DIVERGED, NAN_SINCE_310
from tests.server.pages import card, open_live, serving
from tests.server.test_charts import corners, expect_range, unhurried  # noqa: F401
from tests.server.test_page import MARKUP, figure, train_until
from trainmon.core.status import Event, Finding

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("browser")]


def banners(page):
    return page.get_by_role("list", name="Findings").get_by_role("listitem")


def expect_badge(page, label, tone):
    expect(page.locator("#health")).to_have_text(label)
    expect(page.locator("#health")).to_have_attribute("data-tone", tone)


def test_failing_saves_show_at_the_top_at_once_and_go_after_a_good_one(page, clock):
    is_full = True

    def save(step):
        if is_full:
            raise OSError(f"no room for {MARKUP}")

    with trainmon.Recorder("run", save=save, save_every="1 steps", clock=clock) as rec:
        rec.step(loss=1.0)
        open_live(page, rec.url)
        expect_badge(page, "Save failing", "bad")
        expect(banners(page)).to_contain_text(f"since step 1 (OSError: no room for {MARKUP})")
        expect(banners(page).locator("code")).to_have_text("trainmon checkpoint")
        expect(banners(page)).to_be_in_viewport()
        assert page.locator("img").count() == 0
        is_full = False
        clock.advance(20)  # until the retry
        train_until(rec, lambda: rec.status().last_checkpoint)
        expect_badge(page, "Training", "good")
        expect(banners(page)).to_have_count(0)
        expect(figure(page, "A crash would cost")).to_have_attribute("data-tone", "")


def test_a_run_that_is_nan_from_step_310_does_not_end_green(page):
    with trainmon.Recorder("run", total_steps=900) as rec:
        open_live(page, rec.url)
        for step in range(1, 901):
            rec.step(loss=1.0 if step < 310 else math.nan)
        with rec._run.lock:
            rec._run.findings.report("diverged", NAN_SINCE_310.message, 310, 0.0)
    expect(page.get_by_role("alert")).to_contain_text("The run completed at step 900, and")
    expect_badge(page, "Diverged at step 310", "bad")
    expect(page).to_have_title("Diverged at step 310 · run · trainmon")
    expect(banners(page)).to_contain_text("No checkpoint from before the divergence is known.")
    expect(card(page, "loss").locator(".onset")).to_have_attribute("d", "M34.44,0V100")


@pytest.mark.parametrize("stop_reason", [None, "completed", "diverged"])
def test_a_divergence_names_the_checkpoint_to_go_on_from(page, stop_reason):
    phase = "ended" if stop_reason else "compute"
    with serving(**DIVERGED, phase=phase, stop_reason=stop_reason) as server:
        page.goto(server.url)
        expect_badge(page, "Diverged at step 310", "bad")
        expect(banners(page)).to_contain_text("last good checkpoint is of step 300: /ckpt/300")
        expect(figure(page, "Go on from").locator(".value")).to_have_text("step 300")
        page.close()


def test_advice_and_a_kind_of_a_later_release_leave_the_activity_in_the_badge(page):
    findings = Finding("straggler", 5, "Rank 3 is behind."), Finding("input_bound", 5, MARKUP)
    with serving(findings=findings) as server:
        page.goto(server.url)
        expect_badge(page, "Training", "warn")
        expect(banners(page)).to_have_text(["StragglerRank 3 is behind.", f"Input bound{MARKUP}"])
        page.close()


def test_without_a_history_the_undone_readings_go(page):
    run = FakeRun(NEW)
    with run.server() as server:
        open_live(page, server.url)
        for step, loss in ((100, 2.0), (200, 50.0)):
            run.change(phase="compute", step=step, scalars={"loss": loss})
            expect_range(page, "loss", 2, f"{loss:g}")
        rollback = Event("rollback", 150, NEW.timestamp_seconds, "Rolled back")
        run.change(step=180, scalars={"loss": 1.0}, events=(rollback,))
        expect_range(page, "loss", 1, 2)
        assert {round(x) for x, _ in corners(card(page, "loss").locator(".undone"))} == {83}
        page.close()
