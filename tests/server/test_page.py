"""The live page, in a real browser, on a real recorder whose steps the test takes."""

import contextlib
import math
import signal
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import pytest
from playwright.sync_api import expect

import trainmon
from tests.server.findings import STALL
from tests.server.pages import card, click, open_live, serving
from tests.support import eventually, free_port
from trainmon.core.requests import Requests
from trainmon.core.status import Checkpoint, Event, Finding

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("browser")]

MARKUP = "<img src=x onerror=alert(1)>"
OVERDUE = Finding("save_failing", 8, "A save is late.")
PLANNED = {"step": 50, "total_steps": 100, "eta_seconds": 600.0}
ENDLESS_RUN = """
import time, trainmon
with trainmon.Recorder("run", total_steps=10**9) as rec:
    print(rec.url, flush=True)
    while True:
        time.sleep(0.01)
        rec.step(loss=1.0)
"""
HIDE_TAB = """hidden => {
    Object.defineProperty(document, "hidden", {value: hidden, configurable: true});
    document.dispatchEvent(new Event("visibilitychange"));
}"""


@pytest.fixture
def save(tmp_path):
    def write(step):
        path = tmp_path / f"step-{step}.pt"
        path.write_text("weights")
        return path

    return write


@contextlib.contextmanager
def proxy(prefix, target):
    """Serves `target` under `prefix`. Yields its own URL, and the paths asked for outside that."""
    strays = []

    class Forward(BaseHTTPRequestHandler):
        def forward(self):
            if not self.path.startswith(prefix):
                strays.append(self.path)
                return self.send_error(404)
            url = target + self.path.removeprefix(prefix)
            with contextlib.suppress(httpx.TransportError, ConnectionError):
                answer = client.request(self.command, url, headers=dict(self.headers))
                self.send_response_only(answer.status_code)
                for header in answer.headers.items():
                    self.send_header(*header)
                self.end_headers()
                self.wfile.write(answer.content)
            return None

        do_GET = do_POST = forward

    client = httpx.Client(timeout=60, trust_env=False)
    with client, ThreadingHTTPServer(("127.0.0.1", 0), Forward) as server:
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}{prefix}", strays
        finally:
            server.shutdown()


def train_until(rec, condition):
    def step_and_look():
        rec.step(loss=1.0)
        return condition()

    eventually(step_and_look)


def train_until_page_says(rec, page, text):
    train_until(rec, lambda: text in page.inner_text("#outcomes"))


def figure(page, label):
    return page.locator("#figures > div", has_text=label)


def test_checkpoint_writes_a_file_and_the_page_names_it(page, save, tmp_path):
    with trainmon.Recorder("run", save=save) as rec:
        open_live(page, f"{rec.url}/#token={rec.token}")
        assert page.url == f"{rec.url}/"
        page.reload()  # the tab keeps the token
        click(page, "Checkpoint")
        train_until_page_says(rec, page, "Saved")
        [path] = tmp_path.iterdir()
        step = rec.status().last_checkpoint.step
        expect(page.locator("#outcomes")).to_have_text(f"Saved at step {step}: {path}")
        expect(figure(page, "A crash would cost")).to_contain_text(f"saved at step {step}")


def test_a_failed_save_says_why(page):
    disk_full = True

    def save(step):
        if disk_full:
            raise OSError(f"no room for {MARKUP}")

    with trainmon.Recorder("run", save=save) as rec:
        open_live(page, f"{rec.url}/#token={rec.token}")
        click(page, "Checkpoint")
        train_until_page_says(rec, page, "The checkpoint failed")
        expect(page.locator("#outcomes")).to_contain_text(f"no room for {MARKUP}")
        expect(figure(page, "A crash would cost")).to_contain_text("failed save")
        disk_full = False  # for the last save


def test_without_a_token_it_shows_the_run_and_asks_until_the_token_is_right(page, run_dir):
    with trainmon.Recorder("run", evaluate=lambda step: {"accuracy": 0.75}) as rec:
        open_live(page, rec.url)
        click(page, "Evaluate")
        dialog = page.get_by_role("dialog")
        expect(dialog).to_contain_text(f"You can find it in {run_dir}/runs/run/token on")
        expect(dialog).to_contain_text("trainmon open")
        expect(dialog).not_to_contain_text("Bearer")
        for was_wrong, token in [(False, "a guess"), (True, f" {rec.token} ")]:
            expect(dialog.get_by_text("not accepted")).to_be_visible(visible=was_wrong)
            page.get_by_label("Token", exact=True).fill(token)
            page.keyboard.press("Enter")
        train_until_page_says(rec, page, "Evaluated at step")
        expect(page.locator("#outcomes")).to_contain_text(": accuracy 0.75")
        expect(page.locator("#events li").first).to_contain_text("accuracy 0.75")
        expect(card(page, "accuracy").locator("strong")).to_have_text("0.75")
        assert rec.status().counters.evaluations == 1


def test_stop_asks_first(page, save, tmp_path):
    posts = []
    page.on("request", lambda request: request.method == "POST" and posts.append(request.url))
    with trainmon.Recorder("run", save=save) as rec:
        open_live(page, f"{rec.url}/#token={rec.token}")
        for key in ("Enter", "Escape"):
            click(page, "Stop…")
            page.keyboard.press(key)
        click(page, "Checkpoint")
        train_until_page_says(rec, page, "Saved")
        assert [url.split("?")[0] for url in posts] == [f"{rec.url}/checkpoint"]
        click(page, "Stop…")
        click(page, "Save and stop")
        train_until(rec, lambda: rec.due.stop)
    step = rec.status().step
    assert rec.status().stop_reason == "requested"
    assert (tmp_path / f"step-{step}.pt").exists()
    expect(page.locator("#health")).to_have_text("Stopped")
    expect(page.locator("#outcomes")).to_contain_text(f"Stopped at step {step}")


def test_names_like_markup_stay_text(page):
    names = ["loss", MARKUP, "__proto__", "constructor", "Step time"]
    with trainmon.Recorder(MARKUP) as rec:
        rec.step()
        rec.record(**dict.fromkeys(reversed(names), 1.0))
        open_live(page, rec.url)
        expect(page.get_by_role("heading", level=1)).to_have_text(MARKUP)
        expect(page.locator("[data-kind=scalar] h2")).to_have_text(["loss", *names[:0:-1]])
        assert page.title() == f"{MARKUP} · trainmon"
        click(page, "Stop…")
        expect(page.get_by_role("dialog")).to_contain_text(MARKUP)
        assert page.locator("img").count() == 0


@pytest.mark.parametrize("slash", ["", "/"])
def test_it_works_under_a_path_prefix(page, save, slash):
    with (
        trainmon.Recorder("run", save=save) as rec,
        proxy("/user/proxy/18666", rec.url) as (url, strays),
    ):
        open_live(page, f"{url}{slash}#token={rec.token}")
        click(page, "Checkpoint")
        train_until_page_says(rec, page, "Saved")
        assert page.url == f"{url}/"
        expect(page.locator("header")).to_have_css("display", "flex")
        expect(card(page, "loss").locator(".line")).to_be_attached()
    assert strays == []


def test_a_hidden_tab_stops_polling_and_still_learns_how_the_run_ended(page):
    polls = []
    with pytest.raises(MemoryError), trainmon.Recorder("run") as rec:  # noqa: PT012
        page.clock.install(time=0)
        page.clock.pause_at(60)
        open_live(page, rec.url)
        page.evaluate(HIDE_TAB, True)
        page.on("request", lambda request: "/status" in request.url and polls.append(request))
        page.clock.run_for(10_000)
        rec.step(loss=0.5)
        raise MemoryError("out of memory")
    expect(page).to_have_title("Failed · run · trainmon")
    expect(page.get_by_role("alert")).to_contain_text("failed at step 1")
    expect(page.get_by_role("alert")).to_contain_text("out of memory")
    expect(page.get_by_role("button", name="Checkpoint")).to_be_disabled()
    expect(page.get_by_role("img", name="loss by step: from 0.5 to 0.5")).to_be_visible()
    expect(page.locator("#events li").first).to_contain_text("out of memory")
    assert polls == []


def test_a_run_that_cannot_be_reached_says_so_and_comes_back(page):
    with serving(step=7) as server:
        open_live(page, server.url)
        page.context.set_offline(True)
        expect(page.locator("#health")).to_contain_text("be reached")
        expect(page.get_by_role("button", name="Checkpoint")).to_be_disabled()
        expect(figure(page, "Progress").locator(".value")).to_have_text("7")
        page.context.set_offline(False)
        expect(page.locator("#health")).to_have_text("Training")
        expect(page.get_by_role("button", name="Checkpoint")).to_be_enabled()


def test_a_stale_tab_cannot_stop_the_next_process_on_its_port(page):
    port, requests = free_port(), Requests()
    with serving(port) as server:
        open_live(page, server.url)
        click(page, "Stop…")
    with serving(port, requests) as successor:  # the same name and run id, and no token
        assert successor.port == port
        click(page, "Save and stop")
        expect(page.locator("#outcomes")).to_contain_text("The stop was not sent")
        expect(page.get_by_role("alert")).to_contain_text("Another run")
        expect(page.get_by_role("button", name="Stop…")).to_be_disabled()
        assert requests.intents() == set()


def test_the_top_row_fits_a_phone_and_says_when_it_ends_and_what_is_at_risk(page):
    page.set_viewport_size({"width": 320, "height": 640})
    with serving(
        name="n" * 200,
        scalars={"s" * 200: 1.0},
        progress_ratio=0.9999,
        eta_seconds=4320.0,
        eta_low_seconds=3900.0,
        eta_high_seconds=4800.0,
        deadline_seconds=4500.0,
        finishes_before_deadline=False,
        findings=(Finding("will_not_fit", 8, "m" * 200),),
        unsaved_steps=1200,
        unsaved_seconds=200.0,
        last_checkpoint=Checkpoint(5000, "/" + "p" * 200),
    ) as server:
        open_live(page, server.url)
        values = ["99.9%", "1h 12m", "3m 20s", "1h 15m", "\N{EN DASH}"]
        expect(page.locator("#figures .value")).to_have_text(values)
        expect(figure(page, "Finishes in")).to_contain_text("1h 05m to 1h 20m, 80% likely")
        expect(figure(page, "Deadline")).to_contain_text("may not finish in time")
        assert page.evaluate("document.documentElement.scrollWidth") == 320
        page.close()


@pytest.mark.parametrize(
    ("fields", "label"),
    [
        ({"phase": "startup"}, "Starting"),
        ({"findings": (STALL,)}, "Stalled"),
        ({"scalars": {"loss": 1.0, "best_val": math.inf, "norm": math.nan}}, "Training"),
        ({"scalars": {"best_val": math.inf}, "findings": (OVERDUE,)}, "Save failing"),
        ({"phase": "ended", "stop_reason": "requested"}, "Stopped"),
        ({"phase": "ended", "stop_reason": "completed"}, "Completed"),
    ],
)
def test_the_badge_gives_the_verdict(page, fields, label):
    with serving(**fields) as server:
        page.goto(server.url)
        expect(page.locator("#health")).to_have_text(label)
        page.close()


def test_the_details_give_what_the_gpu_says_and_no_more(page):
    figures = {
        "device_starved_ratio": 0.0,
        "device_power_watts": 312.4,
        "device_clock_ratio": 0.5,
        "device_throttle_reasons": ("sw_power_cap", "hw_slowdown"),
    }
    with serving(**figures) as server:
        page.goto(server.url)
        shown = ["0%", "312 W", "50% · sw_power_cap, hw_slowdown"]
        expect(page.locator("#details dd")).to_have_text(shown)
        page.close()


def test_stop_on_a_run_that_cannot_save_says_first_what_will_be_lost(page, clock):
    with trainmon.Recorder("run", clock=clock) as rec:
        for _ in range(12):
            clock.advance(10)
            rec.step()
        open_live(page, f"{rec.url}/#token={rec.token}")
        click(page, "Stop…")
        expect(page.get_by_role("dialog")).to_contain_text("has no save function")
        expect(page.get_by_role("dialog")).to_contain_text("stopping loses the 12 steps (")
        click(page, "Stop anyway")
        train_until(rec, lambda: rec.due.stop)
    lost = f"No checkpoint has its last {rec.status().step} steps."
    expect(page.get_by_role("alert")).to_contain_text(lost)
    expect(page.locator("#health")).to_have_attribute("data-tone", "warn")
    expect(page.locator("#outcomes [data-tone=good]")).to_have_count(0)


def test_a_run_can_save_if_it_has_a_function_or_its_loop_has_saved(save):
    with trainmon.Recorder(save=save, serve=False) as rec:
        assert rec.status().can_save is True
    with trainmon.Recorder(serve=False) as rec:
        rec.step()
        assert rec.status().can_save is False
        with rec.saving():
            pass
        assert rec.status().can_save is True


def expect_no_finish_time(page, badge, why):
    expect(page.locator("#health")).to_contain_text(badge)
    expect(figure(page, "Finishes in").locator(".value")).to_have_text("\N{EN DASH}")
    expect(figure(page, "Finishes in")).to_contain_text(why)


@pytest.mark.parametrize(
    ("fields", "badge", "why"),
    [
        ({"stop_reason": "signal", "phase": "save"}, "Last save", "the last save is under way"),
        ({"stop_reason": "signal", "save_in_flight": True}, "Last save", "the last save"),
        ({"stop_reason": "requested"}, "Stopping", "the run is stopping"),
        ({"findings": (STALL,)}, "Stalled", "stalled"),
    ],
)
def test_a_run_that_will_not_get_there_promises_no_finish_time(page, fields, badge, why):
    with serving(**PLANNED, **fields) as server:
        page.goto(server.url)
        expect_no_finish_time(page, badge, why)
        page.close()


@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP])
def test_a_killed_or_frozen_process_promises_no_finish_time(page, fate):
    with subprocess.Popen([sys.executable, "-c", ENDLESS_RUN], stdout=subprocess.PIPE) as process:
        try:
            open_live(page, process.stdout.readline().decode())
            expect(figure(page, "Finishes in")).to_contain_text("around")
            process.send_signal(fate)
            expect_no_finish_time(page, "be reached", "no word since")
        finally:
            process.kill()


def test_under_the_ui_the_state_says_what_the_status_cannot(page):
    state = {"state": "silent"}

    def add_state(route):
        answer = route.fetch()
        route.fulfill(response=answer, json=answer.json() | state)

    with serving(**PLANNED, unsaved_steps=20) as server:
        page.route("**/status", add_state)
        page.goto(server.url)
        expect_no_finish_time(page, "Silent", "no word since")
        expect(page.get_by_role("link", name="All runs")).to_be_visible()
        state["state"] = "killed"
        expect(page.locator("#health")).to_have_text("Killed")
        expect(page.get_by_role("alert")).to_contain_text("No checkpoint has its last 20 steps")
        expect(figure(page, "Finishes in")).to_have_count(0)
        expect(page.get_by_role("button", name="Stop…")).to_be_disabled()
        page.unroute_all(behavior="ignoreErrors")
        page.close()


def test_the_command_and_the_directory_show_only_with_the_token(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "orig_argv", ["python", "train.py", "--note", MARKUP])
    with trainmon.Recorder("run") as rec:
        open_live(page, rec.url)
        expect(page.locator("#origin dt").first).to_have_text("Host")
        page.goto(f"{rec.url}/#token={rec.token}")
        command = f"python train.py --note '{MARKUP}'"
        expect(page.locator("#origin dd")).to_contain_text([command, str(tmp_path)])


def test_earlier_events_are_a_click_away(page):
    events = tuple(Event("save", n, 1.0 + n, f"Saved step {n}") for n in range(150))
    with serving(events=events) as server:
        page.goto(server.url)
        expect(page.locator("#events .text").last).to_have_text("Saved step 50")
        click(page, "Show earlier events (50)")
        expect(page.locator("#events .text").last).to_have_text("Saved step 0")
        page.close()
