"""The ui's pages in a real browser."""

import re
import shutil
import time
from dataclasses import replace

import pytest
from playwright.sync_api import expect

import trainmon
from tests.server.findings import DIVERGED
from tests.server.pages import card, click
from tests.server.test_charts import corners, expect_range
from tests.server.test_page import HIDE_TAB, proxy
from tests.ui.support import Published
from trainmon.core.status import Checkpoint, Finding
from trainmon.runs.find import find_history
from trainmon.runtime.history.event_log import EVENTS, append_events
from trainmon.server.sources import StoredSource
from trainmon.ui import table
from trainmon.ui.service import serving

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("browser")]

MARKUP = "<img src=x onerror=alert(1)>"


def names(page):
    return page.locator("#rows a")


def row(page, name):
    return page.locator("#rows tr", has=page.get_by_role("link", name=name, exact=True))


def wait_for_two_polls(page):
    """By then the page has acted on the first."""
    for _ in range(2):
        page.wait_for_event("response", lambda response: re.search(r"status|runs\?", response.url))


def record(name, level, spike=None):
    with trainmon.Recorder(name, serve=False, save=str, save_every="1000 steps") as recorder:
        for step in range(1, 3001):
            recorder.step(loss=99.0 if step == spike else level)


def test_the_table_follows_a_run_from_before_its_start_to_its_end(page, ui, run_dir):
    page.goto(ui.url)
    expect(page.get_by_role("heading", name="No runs yet")).to_be_visible()
    expect(page.locator("#directory")).to_have_text(str(run_dir))
    plan = {"step": 30, "total_steps": 120, "progress_ratio": 0.25, "eta_seconds": 90.0}
    run = Published("gpt", scalars={"train/loss": 2.5}, **plan)
    for text in ("Training", "25%", "step 30 of 120", "2.5", "in 1m 30s", "no checkpoint yet"):
        expect(row(page, "gpt")).to_contain_text(text)
    run.end("error", error=MARKUP, last_checkpoint=Checkpoint(20, MARKUP), unsaved_steps=10)
    for text in (f"Failed{MARKUP}", "just now", f"{MARKUP}step 20 · 10 steps unsaved"):
        expect(row(page, "gpt")).to_contain_text(text)
    assert page.locator("img").count() == 0


def test_the_table_says_where_a_run_diverged_and_what_to_go_on_from(page, ui):
    Published("gpt").end(**DIVERGED)
    Published("bert", findings=(Finding("will_not_fit", 5, MARKUP),))
    page.goto(ui.url)
    expect(row(page, "gpt").locator(".state")).to_have_text("Diverged at step 310")
    expect(row(page, "gpt").locator(".badge")).to_have_attribute("data-tone", "bad")
    expect(row(page, "gpt").locator(".checkpoint")).to_have_text(
        "/ckpt/300step 300 · the last good one"
    )
    expect(row(page, "bert").locator(".state > *")).to_have_text(["Training", "Will not fit"])


def test_an_open_page_drops_what_a_rollback_undid_and_marks_it(page, ui, clock):
    """A resume leaves the same attempts in the history, and the test adds the events."""

    def train(rec, steps, loss):
        for _ in range(steps):
            clock.advance(1)
            rec.step(loss=loss)

    with trainmon.Recorder("gpt", serve=False, clock=clock) as first:
        train(first, 300, 2.0)
        checkpoint = first.state_dict()
        train(first, 60, 50.0)
    page.goto(f"{ui.url}/runs/{find_history('gpt').key}/")
    expect_range(page, "loss", 2, 50)

    second = trainmon.Recorder("gpt", serve=False, clock=clock)
    second.load_state_dict(checkpoint)
    with second:
        common = {"step": 300, "timestamp_seconds": time.time(), "text": "Something happened"}
        records = [
            common | {"kind": "finding", "finding": "diverged", "since_step": 100},
            common | {"kind": "rollback", "from_step": 360, "onset_step": 310},
        ]
        append_events(find_history("gpt").latest.path / EVENTS, records)
        train(second, 20, 1.0)
        expect_range(page, "loss", 1, 2)
        undone = card(page, "loss").locator(".undone")
        expect(undone).to_have_attribute("d", "M93.75,0H100V100H93.75Z")
        train(second, 80, 1.0)
    expect(undone).to_have_attribute("d", "M75,0H90V100H75Z")
    assert corners(card(page, "loss").locator(".onset")) == [(25, 0), (77.5, 0)]
    expect(page.locator(".key")).to_contain_text("DivergedRolled back")
    click(page, "Time axis")
    assert len(corners(card(page, "loss").locator(".onset"))) == 1


def test_the_search_and_the_page_live_in_the_address(page, ui, monkeypatch):
    monkeypatch.setattr(table, "ROWS", 2)
    for name in ("bert", "gpt-a", "gpt-b", "gpt-c"):
        Published(name)
    page.goto(ui.url)
    expect(names(page)).to_have_text(["bert", "gpt-a"])
    page.keyboard.type("/gpt")
    expect(page.locator("#about")).to_have_text("3 of 4 runs · 4 live")
    click(page, "Older")
    expect(names(page)).to_have_text(["gpt-c"])
    page.reload()
    expect(names(page)).to_have_text(["gpt-c"])
    page.get_by_role("searchbox").fill("none such")
    expect(page.get_by_text("No run matches")).to_be_visible()


def test_the_focus_stays_with_its_run_when_the_rows_change_places(page, ui):
    first, second = Published("first"), Published("second")
    page.goto(ui.url)
    page.get_by_label("Compare second").focus()
    first.end()
    expect(names(page)).to_have_text(["second", "first"])
    page.keyboard.press("Space")
    page.keyboard.press("c")
    page.wait_for_url(f"{ui.url}/compare?run={second.key}")


def test_runs_share_a_chart_whose_view_lives_in_the_address(page, ui):
    record("gpt", 1.0, spike=1234)
    record("gpt", 2.0)
    record(MARKUP, 3.0)
    page.goto(ui.url)
    expect(names(page)).to_have_count(3)
    for box in page.get_by_label("Compare gpt").all():
        box.check()
    click(page, "Compare")
    loss = card(page, "loss")
    expect(loss.locator(".run")).to_have_text([re.compile(r"gpt \(\w{8}\)")] * 2)
    expect(loss.get_by_role("img", name="from 1 to 99")).to_be_visible()
    expect(loss.locator("path.saved")).to_have_count(2)

    page.goto(f"{page.url}&from=1230&to=1240")
    expect(loss.locator("path.values")).to_have_count(2)  # a dot for each step
    page.get_by_role("link", name="All runs").click()
    page.get_by_label(f"Compare {MARKUP}").check()
    click(page, "Compare")
    expect(loss.locator("path.values")).to_have_count(3)
    expect(loss.get_by_role("img", name="from 1 to 99")).to_be_visible()
    click(page, f"Remove {MARKUP}")
    expect(loss.locator(".run")).to_have_count(2)
    assert page.url.count("run=") == 2


def test_a_chart_has_the_marks_of_only_those_runs_that_have_its_series(page, ui, client):
    record("gpt", 1.0)
    with trainmon.Recorder("bert", serve=False, save=str) as rec:
        rec.step(loss=1.0, accuracy=0.5)
    chosen = "&".join(f"run={run['key']}" for run in client.get("/runs").json()["runs"])
    page.goto(f"{ui.url}/compare?{chosen}")
    expect(card(page, "loss").locator("path.line")).to_have_count(2)
    expect(card(page, "accuracy").locator("path.line")).to_have_count(1)
    expect(card(page, "accuracy").locator("path.saved")).to_have_count(1)


def test_a_comparison_says_which_of_its_runs_are_gone(page, ui):
    run = Published("gpt")
    page.goto(f"{ui.url}/compare?run={run.key}&run=../../elsewhere")
    expect(page.get_by_role("alert")).to_have_text("The run directory lacks 1 chosen run.")
    expect(page.locator("#compared")).to_contain_text("no history to draw")
    shutil.rmtree(run.folder.path)
    expect(page.get_by_role("link", name="table of runs")).to_be_visible()


def test_a_run_with_no_port_obeys_its_buttons_behind_a_proxy(page, ui, train):
    run = train(serve=False)
    with proxy("/node/ui", ui.url) as (url, strays):
        page.goto(f"{url}#token={ui.token}")
        names(page).click()
        expect(card(page, "loss").locator("path.line")).to_be_attached()
        click(page, "Checkpoint")
        expect(page.locator("#outcomes")).to_contain_text("Saved at step")
        assert len(run.saved) == 1
        page.goto(page.url.removesuffix("/"))
        click(page, "Stop…")
        click(page, "Save and stop")
        expect(page.locator("#health")).to_have_text("Stopped")
        page.get_by_role("link", name="All runs").click()
        expect(row(page, "gpt")).to_contain_text(f"/ckpt/{run.saved[-1]}")
        page.get_by_label("Compare gpt").check()
        click(page, "Compare")
        expect(card(page, "loss")).to_be_visible()
    assert set(strays) <= {"/favicon.ico"}


def test_a_stop_that_was_confirmed_after_a_restart_spares_the_new_process(page, ui):
    old = Published("gpt")
    page.goto(f"{ui.url}/runs/{old.key}/#token={ui.token}")
    click(page, "Stop…")
    old.kill()
    new = Published("gpt", run_id=old.status.run_id, host="node2")
    expect(page.locator("#about")).to_contain_text("node2")
    page.locator("#stop-dialog button[value=stop]").click()
    expect(page.locator("#outcomes")).to_contain_text("restarted")
    assert list(new.folder.path.glob("commands/*")) == []


def test_the_table_says_when_the_ui_has_gone(page):
    Published("gpt")
    with serving(port=0) as ui:
        page.goto(ui.url)
        expect(names(page)).to_have_text(["gpt"])
    expect(page.get_by_role("alert")).to_contain_text("trainmon ui does not answer")
    expect(names(page)).to_have_text(["gpt"])


def test_long_texts_fit_on_a_phone(phone, ui):
    long = {"error": "e" * 500, "last_checkpoint": Checkpoint(1, "/p" * 200)}
    Published("n" * 200, step=10**9, total_steps=10**10, progress_ratio=0.1).end("error", **long)
    phone.goto(ui.url)
    phone.get_by_role("checkbox").tap()
    assert phone.evaluate("document.documentElement.scrollWidth") == 390
    phone.get_by_role("button", name="Compare").tap()
    expect(phone.locator("#compared .badge")).to_have_text("Failed")
    assert phone.evaluate("document.documentElement.scrollWidth") == 390


def test_a_run_without_a_history_shows_its_values_and_no_empty_charts(page, ui):
    with trainmon.Recorder("run", serve=False, history=False) as rec:
        rec.step(loss=0.25)
    page.goto(ui.url)
    page.get_by_role("link", name="run", exact=True).click()
    expect(page.locator(".note")).to_contain_text("no curves")
    expect(card(page, "loss").locator("strong")).to_have_text("0.25")
    expect(card(page, "loss").locator(".canvas")).to_be_hidden()


def test_a_reload_after_the_end_shows_the_whole_run(page, ui):
    with trainmon.Recorder("run", serve=False, save=lambda step: f"/saved/{step}") as first:
        first.step(loss=3.0)
    rec = trainmon.Recorder("run", serve=False)
    rec.load_state_dict(first.state_dict())
    with rec:
        rec.step(loss=2.0)
    page.goto(ui.url)
    page.get_by_role("link", name="run", exact=True).click()
    expect(page.locator("#health")).to_have_text("Completed")
    page.reload()
    expect(page.get_by_role("img", name="loss by step: from 2 to 3")).to_be_visible()
    expect(page.locator("#events")).to_contain_text("Saved step 1")
    expect(page.locator("#details")).to_contain_text("/saved/1")
    expect(page.locator("#figures")).to_contain_text("after its last restart")


@pytest.mark.parametrize("path", ["runs/{}/", "compare?run={}"])
def test_a_tab_that_was_hidden_through_a_whole_restart_catches_up(page, ui, client, path):
    with trainmon.Recorder("run", serve=False) as first:
        first.step(loss=3.0)
    [run] = client.get("/runs").json()["runs"]
    page.clock.set_system_time(time.time() + 3600)
    page.goto(f"{ui.url}/{path.format(run['key'])}")
    expect(page.get_by_role("img", name="loss by step: from 3 to 3")).to_be_visible()
    wait_for_two_polls(page)
    page.evaluate(HIDE_TAB, True)
    rec = trainmon.Recorder("run", serve=False)
    rec.load_state_dict(first.state_dict())
    with rec:
        rec.step(loss=2.0)
    page.evaluate(HIDE_TAB, False)
    expect(page.get_by_role("img", name="loss by step: from 2 to 3")).to_be_visible()


def test_steps_that_reach_the_history_after_the_end_are_drawn(page, ui, monkeypatch):
    record("gpt", 1.0, spike=2999)
    curves = StoredSource.curves
    with monkeypatch.context() as slow:
        slow.setattr(StoredSource, "curves", lambda self, s: curves(self, replace(s, last=2900)))
        page.goto(ui.url)
        names(page).click()
        expect(page.get_by_role("img", name="loss by step: from 1 to 1")).to_be_visible()
        wait_for_two_polls(page)
    expect(page.get_by_role("img", name="loss by step: from 1 to 99")).to_be_visible()


def test_the_page_says_while_the_history_cannot_be_read(page, ui, monkeypatch):
    def hang(self, selection):
        raise TimeoutError

    record("gpt", 1.0)
    with monkeypatch.context() as broken:
        broken.setattr(StoredSource, "curves", hang)
        page.goto(ui.url)
        names(page).click()
        expect(page.locator(".note")).to_contain_text("be read just now")
    expect(page.get_by_role("img", name="loss by step: from 1 to 1")).to_be_visible()
    expect(page.locator(".note")).to_be_empty()
