"""The live page, in a real browser, on a real recorder whose steps the test takes."""

import contextlib
import math
import threading
from concurrent.futures import ThreadPoolExecutor, as_completed
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import pytest
from playwright.sync_api import expect, sync_playwright

import trainmon
from tests.support import eventually, free_port, program
from trainmon.core.requests import Requests
from trainmon.core.status import Checkpoint, Status
from trainmon.server import live as page_module
from trainmon.server.thread import Server

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("browser")]

CHROMIUM_FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-gpu",
    "--disable-quic",
    "--disable-sync",
]
MARKUP = "<img src=x onerror=alert(1)>"
HIDE_TAB = """hidden => {
    Object.defineProperty(document, "hidden", {value: hidden, configurable: true});
    document.dispatchEvent(new Event("visibilitychange"));
}"""

expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program("chromium"), args=CHROMIUM_FLAGS)


@pytest.fixture
def page(browser, monkeypatch):
    """Fails the test on an uncaught error, or on anything that the page's policy blocked."""
    monkeypatch.setattr(page_module, "READING_SECONDS", 0.05)
    errors, messages = [], []
    with browser.new_context() as context:
        page = context.new_page()
        page.set_default_timeout(60_000)
        page.on("pageerror", lambda error: errors.append(error))
        page.on("console", lambda message: messages.append(message.text))
        yield page
    assert errors == []
    assert [text for text in messages if not text.startswith("Failed to load resource")] == []


@pytest.fixture
def save(tmp_path):
    def write(step):
        path = tmp_path / f"step-{step}.pt"
        path.write_text("weights")
        return path

    return write


@contextlib.contextmanager
def serving(port=0, requests=None, **fields):
    """The real server on a status of the test's choosing. It goes without a word, as in a crash."""
    known = {"name": "run", "run_id": "1", "host": "node", "timestamp_seconds": 0.0}
    status = Status(**{**known, "phase": "compute", **fields})
    address = {"host": "127.0.0.1", "port": port}
    with Server(lambda: status, requests or Requests(), **address, token=None) as server:
        yield server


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


def open_live(page, url):
    """Returns once the page is waiting for the run's end, which is the last thing it sets up."""
    with page.expect_request("**/ending/*"):
        page.goto(url)


def click(page, label):
    page.get_by_role("button", name=label, exact=True).click()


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


def test_without_a_token_it_shows_the_run_and_asks_until_the_token_is_right(page):
    with trainmon.Recorder("run", evaluate=lambda step: {"accuracy": 0.75}) as rec:
        open_live(page, rec.url)
        click(page, "Evaluate")
        for complaint, token in [("missing", "a guess"), ("wrong", f" {rec.token} ")]:
            expect(page.get_by_role("dialog")).to_contain_text(f"token is {complaint}")
            page.get_by_label("Token", exact=True).fill(token)
            page.keyboard.press("Enter")
        train_until_page_says(rec, page, "Evaluated at step")
        expect(page.locator("article", has_text="accuracy").locator("strong")).to_have_text("0.75")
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
        assert set(page.locator("[data-kind=scalar] h2").all_inner_texts()) == set(names)
        assert page.title() == f"{MARKUP} · trainmon"
        click(page, "Stop…")
        expect(page.get_by_role("dialog")).to_contain_text(MARKUP)
        assert page.locator("img").count() == 0


def test_a_chart_remembers_a_spike_and_a_nan(page):
    with trainmon.Recorder("run") as rec:
        open_live(page, rec.url)
        for loss in (2.0, 900.0, math.nan, 1.0):
            rec.step(loss=loss)
            eventually(lambda: last_point(rec.url)["step"] == rec.status().step)
        expect(page.get_by_role("img", name="loss by step: from 1 to 900")).to_be_visible()
        chart = page.locator("article", has_text="loss")
        expect(chart).to_contain_text("not finite at step 3")
        click(page, "Log scale for loss")
        expect(chart.locator(".y")).to_have_text(["1", "10", "100", "1,000"])
        chart.locator(".canvas").hover(position={"x": 1, "y": 1})
        expect(chart.locator(".readout > *")).to_have_text(["2", "step 1"])


def last_point(url):
    return httpx.get(f"{url}/history", timeout=60).json()["points"][-1]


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
    assert strays == []


def test_a_hidden_tab_stops_polling_and_still_learns_how_the_run_ended(page):
    polls = []
    with pytest.raises(MemoryError), trainmon.Recorder("run") as rec:  # noqa: PT012
        page.clock.install(time=0)
        page.clock.pause_at(60)
        open_live(page, rec.url)
        page.evaluate(HIDE_TAB, True)
        page.on("request", lambda request: "/history" in request.url and polls.append(request))
        page.clock.run_for(10_000)
        rec.step(loss=0.5)
        raise MemoryError("out of memory")
    expect(page).to_have_title("Failed · run · trainmon")
    expect(page.get_by_role("alert")).to_contain_text("failed at step 1")
    expect(page.get_by_role("alert")).to_contain_text("out of memory")
    expect(page.get_by_role("button", name="Checkpoint")).to_be_disabled()
    assert polls == []


def test_a_run_that_cannot_be_reached_says_so_and_comes_back(page):
    with serving(step=7) as server:
        open_live(page, server.url)
        page.context.set_offline(True)
        expect(page.locator("#health")).to_contain_text("be reached")
        expect(page.get_by_role("button", name="Checkpoint")).to_be_disabled()
        expect(figure(page, "Progress")).to_contain_text("7 steps")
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
        ({"stalled": True}, "Stalled"),
        ({"scalars": {"loss": math.nan}}, "Not finite"),
        ({"save_interval_seconds": 600.0, "unsaved_seconds": 1300.0}, "Checkpoint overdue"),
        ({"phase": "ended", "stop_reason": "completed"}, "Completed"),
    ],
)
def test_the_badge_gives_the_verdict(page, fields, label):
    with serving(**fields) as server:
        page.goto(server.url)
        expect(page.locator("#health")).to_have_text(label)
        page.close()


def test_only_a_few_may_wait_for_the_end_and_only_of_their_own_process(monkeypatch):
    monkeypatch.setattr(page_module, "MAX_ENDING_WAITS", 1)
    with ThreadPoolExecutor() as pool, trainmon.Recorder("run") as rec:
        assert httpx.get(f"{rec.url}/ending/another", timeout=60).status_code == 404
        own = httpx.get(f"{rec.url}/history", timeout=60).json()["history_id"]
        url = f"{rec.url}/ending/{own}"
        answers = as_completed([pool.submit(httpx.get, url, timeout=60) for _ in range(2)])
        assert next(answers).result().status_code == 429
        rec.step()
    final = next(answers).result().json()
    assert (final["status"]["phase"], final["history"]["points"][-1]["step"]) == ("ended", 1)


def test_the_charts_go_on_after_a_fault_and_warn_once(monkeypatch, caplog):
    monkeypatch.setattr(page_module, "READING_SECONDS", 0.01)
    good = Status(name="run", run_id="1", host="node", timestamp_seconds=0.0, phase="data")
    readings = iter([None, None])
    address = {"host": "127.0.0.1", "port": 0}
    with Server(lambda: next(readings, good), Requests(), **address, token=None) as server:
        eventually(lambda: httpx.get(f"{server.url}/history", timeout=60).json()["points"])
    assert caplog.text.count("charts have a gap") == 1
