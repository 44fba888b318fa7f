"""The page's charts, in a real browser, on the history of a real recorder."""

import math
import re
from urllib.parse import parse_qs, urlsplit

import pytest
from playwright.sync_api import expect

import trainmon
from tests.server.pages import card, click, open_live
from tests.support import eventually
from trainmon.server import reader

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("browser")]

SPIKES = {700: 5.0, 1501: 6.0, 2222: 7.0, 3001: 8.0, 4999: 9.0}
NAN_STEP = 4000


@pytest.fixture(autouse=True)
def unhurried(unpaced, monkeypatch):
    monkeypatch.setattr(reader, "SAVINGS_SECONDS", 3600)


@pytest.fixture
def spiky():
    """A live run of 5,000 quick steps, with five spikes and one NaN."""
    with trainmon.Recorder("run") as rec:
        for step in range(1, 5001):
            rec.step(loss=math.nan if step == NAN_STEP else SPIKES.get(step, 1.0))
        yield rec


def train(rec, steps, **scalars):
    for _ in range(steps):
        rec.step(**scalars)


def expect_range(page, title, low, high, axis="step"):
    name = f"{title} by {axis}: from {low} to {high}"
    expect(page.get_by_role("img", name=name, exact=True)).to_be_visible()


def open_spiky(page, url):
    open_live(page, url)
    expect_range(page, "loss", 1, 9)
    return card(page, "loss")


def place(chart, across, up=0.5):
    """A point of the chart on the screen, by its shares of the width and the height."""
    canvas = chart.locator(".canvas")
    canvas.scroll_into_view_if_needed()
    box = canvas.bounding_box()
    return box["x"] + across * box["width"], box["y"] + (1 - up) * box["height"]


def corners(shape):
    """Those of an SVG path, in percent of the plot."""
    pairs = re.findall(r"[ML](-?[\d.]+),(-?[\d.]+)", shape.get_attribute("d"))
    return [(float(x), float(y)) for x, y in pairs]


def peaks(chart):
    return sorted({round(x * 50) for x, y in corners(chart.locator(".band")) if y > 30})


def expect_reading(chart, value, step):
    expect(chart.locator(".readout strong")).to_have_text(value)
    expect(chart.locator(".readout small")).to_have_text(re.compile(rf"step {step:,}( ·|$)"))


def view_of(page):
    page.evaluate("0")  # lets Playwright hear of the new address
    return parse_qs(urlsplit(page.url).query)


def touch(page, *frames):
    """Each frame lists the places of the fingers."""
    session = page.context.new_cdp_session(page)
    for index, fingers in enumerate([*frames, []]):
        kind = "touchEnd" if not fingers else "touchMove" if index else "touchStart"
        points = [{"x": x, "y": y, "id": n} for n, (x, y) in enumerate(fingers)]
        session.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": points})


def test_five_spikes_and_a_nan_show_at_their_steps_however_smooth_the_line(page, spiky):
    chart = open_spiky(page, spiky.url)
    expect(chart).to_contain_text("not finite at step 4,000")
    assert corners(chart.locator(".fault")) == [(80, 0)]
    assert peaks(chart) == list(SPIKES)
    rough = max(y for _, y in corners(chart.locator(".line")))
    page.get_by_label("Smoothing").fill("1")
    assert max(y for _, y in corners(chart.locator(".line"))) < rough
    assert peaks(chart) == list(SPIKES)
    for step, value in SPIKES.items():
        page.mouse.move(*place(chart, (step - 10) / 5000, value / 10))  # near is enough
        expect_reading(chart, f"{value:g}", step)
    page.mouse.move(*place(chart, NAN_STEP / 5000))
    expect_reading(chart, "not finite", NAN_STEP)


def test_the_mouse_zooms_to_single_steps_and_the_address_keeps_the_view(page, spiky):
    chart = open_spiky(page, spiky.url)
    page.mouse.move(*place(chart, 0.43))
    page.mouse.down()
    page.mouse.move(*place(chart, 0.45))
    page.mouse.up()
    expect_range(page, "loss", 1, 7)
    click(page, "Log scale for loss")
    page.get_by_label("Smoothing").fill("0.5")
    view = eventually(lambda: "smoothing" in (view := view_of(page)) and view)
    first, last = int(view["from"][0]), int(view["to"][0])
    assert (first, last) == pytest.approx((2150, 2250), abs=8)

    page.reload()
    eventually(lambda: len(corners(chart.locator(".line"))) == last - first + 1)
    expect(chart.locator(".y")).to_have_text(["1", "1.6", "2.5", "4", "6.3"])
    expect(page.get_by_label("Smoothing")).to_have_value("0.5")
    page.mouse.move(*place(chart, 0.5))
    page.keyboard.down("Control")
    page.mouse.wheel(0, -2000)
    page.keyboard.up("Control")
    eventually(lambda: len(corners(chart.locator(".line"))) == 5)
    page.mouse.dblclick(*place(chart, 0.5))
    expect_range(page, "loss", 1, 9)
    eventually(lambda: view_of(page) == {"smoothing": ["0.5"], "log": ["scalars/loss"]})


def test_the_keyboard_finds_a_spike_and_the_steps_beside_it(page, spiky):
    chart = open_spiky(page, spiky.url)
    chart.locator(".canvas").focus()
    page.keyboard.press("ArrowUp")
    expect_reading(chart, "9", 4999)
    for _ in range(8):
        page.keyboard.press("+")
    eventually(lambda: len(corners(chart.locator(".line"))) >= 15)
    page.keyboard.press("ArrowLeft")
    expect_reading(chart, "1", 4998)
    expect(card(page, "Step time").locator(".readout")).to_contain_text("step 4,998")
    page.keyboard.press("Shift+ArrowLeft")
    expect_range(page, "loss", 1, 1)
    page.keyboard.press("0")
    expect_range(page, "loss", 1, 9)


def test_a_finger_reads_a_value_and_zooms(phone, spiky):
    chart = open_spiky(phone, spiky.url)
    phone.touchscreen.tap(*place(chart, 3001 / 5000, 0.8))
    expect_reading(chart, "8", 3001)
    touch(phone, *([place(chart, across)] for across in (0.1, 0.2, 0.3, 0.4, 0.5)))
    expect_range(phone, "loss", 1, 7)
    spreads = (0.05, 0.1, 0.15, 0.2)
    touch(phone, *([place(chart, 0.5 - by), place(chart, 0.5 + by)] for by in spreads))
    expect_range(phone, "loss", 1, 6)


def test_a_view_that_makes_no_sense_shows_the_whole_run(page, spiky):
    open_spiky(page, f"{spiky.url}/?axis=up&from=9e9&to=x&smoothing=7&log=&open=%00")
    expect(page.get_by_role("button", name="Step axis")).to_have_attribute("aria-pressed", "true")


def test_the_time_axis_gives_slow_steps_their_room(page, clock):
    with trainmon.Recorder("run", clock=clock, stall_after="1d") as rec:
        for step in range(1, 2001):
            clock.advance(1 if step <= 1000 else 3)
            rec.step(loss=5.0 if step == 1000 else 1.0)
        open_live(page, rec.url)
        expect_range(page, "loss", 1, 5)
        click(page, "Time axis")
        chart = card(page, "loss")
        expect(chart.locator(".x")).to_contain_text(["0s", "10m", "1h"])
        [spike] = {x for x, y in corners(chart.locator(".band")) if y > 50}
        assert spike == pytest.approx(25, abs=0.1)
        page.goto(f"{rec.url}/?axis=time&from=990&to=1010")
        eventually(lambda: len(corners(chart.locator(".line"))) == 13)


def test_a_resumed_run_shows_its_whole_life(page):
    states = {}

    def save(step):
        states[step] = rec.state_dict()
        return f"/checkpoints/{step}"

    options = {"total_steps": 1000, "save": save, "save_every": "200 steps"}
    with pytest.raises(MemoryError), trainmon.Recorder("run", **options) as rec:  # noqa: PT012
        train(rec, 400, loss=3.0)
        train(rec, 50, loss=99.0)
        raise MemoryError
    rec = trainmon.Recorder("run", **options)
    rec.load_state_dict(states[400])
    with rec:
        train(rec, 99, loss=2.0)
        rec.step(loss=1.0)
        open_live(page, rec.url)
        expect_range(page, "loss", 1, 3)  # the steps that were redone are gone
        chart = card(page, "loss")
        assert corners(chart.locator(".restart")) == [(80, 0)]
        assert corners(chart.locator(".saved")) == [(40, 0), (80, 0)]
        expect(page.locator("#events")).to_contain_text("Saved step 200")
        expect(page.locator("#details")).to_contain_text("/checkpoints/400")
        expect(page.locator(".key li")).to_have_text(["Save", "Restart"])
        train(rec, 500, loss=0.5)
    expect(page.locator("#health")).to_have_text("Completed")
    expect_range(page, "loss", 0.5, 3)
    expect(page.locator("#events [data-kind=save]")).to_have_count(5)


def test_a_score_is_a_point_at_its_step(page):
    options = {"evaluate": lambda step: {"accuracy": step / 1000}, "eval_every": "400 steps"}
    with trainmon.Recorder("run", **options) as rec:
        train(rec, 1000, loss=1.0)
        open_live(page, f"{rec.url}/?smoothing=0.5")
        chart = card(page, "accuracy")
        expect(chart.locator(".readout p > *")).to_have_text(["0.8", "at step 800"])
        assert {x for x, _ in corners(chart.locator(".values"))} == {40, 80}
        assert {x for x, _ in corners(chart.locator(".line"))} == {40, 80}


def test_a_best_value_that_starts_infinite_raises_no_alarm(page):
    with trainmon.Recorder("run") as rec:
        train(rec, 600, loss=1.0, best_val=math.inf, rate=2.0)
        open_live(page, rec.url)
        expect_range(page, "rate", 2, 2)  # the history has come, and the next chart is drawn
        chart = card(page, "best_val")
        expect(chart.locator(".placeholder")).to_be_attached()
        expect(chart.locator("strong")).to_have_text("Infinity")
        expect(page.locator("#health")).to_have_text("Training")
        train(rec, 600, loss=1.0, best_val=0.5)
        expect(chart.locator(".x").last).to_have_text(re.compile(r"1(\.2)?K"))
        expect(chart.locator(".fault")).to_have_count(0)
        expect(chart).not_to_contain_text("not finite")


def test_a_loss_that_grows_to_the_largest_number_and_past_it_keeps_its_curve(page):
    with trainmon.Recorder("run") as rec:
        for loss in (1.0, -1.7e308, 1.7e308, *[math.inf] * 97):
            rec.step(loss=loss)
        open_live(page, rec.url)
        chart = card(page, "loss")
        expect(chart.locator(".readout p > *")).to_have_text(["Infinity", "not finite at step 4"])
        assert [round(y / 50) for _, y in corners(chart.locator(".line"))] == [1, 0, 2]


def test_a_live_page_asks_only_for_the_tail(page, clock):
    with trainmon.Recorder("run", clock=clock) as rec:
        for _ in range(5000):
            clock.advance(1)
            rec.step(loss=1.0)
        rec.step(loss=2.0)
        open_live(page, rec.url)
        expect_range(page, "loss", 1, 2)
        asked = []
        page.on("request", lambda request: asked.append(urlsplit(request.url)))
        rec.step(loss=3.0)
        expect_range(page, "loss", 1, 3)
        queries = {url.query for url in asked if url.path in ("/curves", "/events")}
        assert queries == {"first=4992&width=16&points=500"}


def test_a_gap_is_marked_and_not_bridged(page, monkeypatch):
    def drop_the_middle(route):
        answer = route.fetch()
        route.fulfill(response=answer, json=answer.json() | {"gaps": [[41, 59]]})

    with trainmon.Recorder("run") as rec:
        for step in range(1, 101):
            rec.step(**({} if 40 < step < 60 else {"loss": step}))
        page.route("**/curves?*", drop_the_middle)
        open_live(page, rec.url)
        expect_range(page, "loss", 1, 100)
        chart = card(page, "loss")
        assert chart.locator(".gap").get_attribute("d") == "M40,0H60V100H40Z"
        assert chart.locator(".line").get_attribute("d").count("M") == 2
        expect(page.locator(".key")).to_have_text("Not recorded")
        page.unroute_all(behavior="ignoreErrors")


@pytest.mark.parametrize("cause", ["history=False", "a broken run directory"])
def test_without_a_history_the_charts_are_coarse_and_say_so(page, cause, tmp_path, monkeypatch):
    if cause != "history=False":
        (tmp_path / "file").touch()
        monkeypatch.setenv("TRAINMON_DIR", str(tmp_path / "file"))
    with trainmon.Recorder("run", history=cause != "history=False") as rec:
        open_live(page, rec.url)
        rec.step(loss=4.0)
        expect_range(page, "loss", 4, 4)
        expect(page.locator(".note")).to_contain_text("no history")
        rec.step(loss=2.0)
    expect_range(page, "loss", 2, 4)


def test_axis_labels_stay_distinct_past_a_million_steps(page):
    with trainmon.Recorder("run") as first:
        first.step()
    rec = trainmon.Recorder("run")
    state = first.state_dict()
    state["place"]["step"] = 1_200_000
    rec.load_state_dict(state)
    with rec:
        for step in range(40):
            rec.step(loss=1_200_000 + 1000 * step)
        open_live(page, f"{rec.url}/?from=1200000")
        chart = card(page, "loss")
        expect(chart.locator(".x")).to_contain_text(["1,200,010", "1,200,020", "1,200,040"])
        for axis in (".x", ".y"):
            labels = chart.locator(axis).all_inner_texts()
            assert len(set(labels)) == len(labels) > 1


def test_forty_scalars_on_a_phone_are_grouped_and_searchable(phone):
    scalars = {f"{kind}/layer{n}": 1.0 for kind in ("grad", "weight", "act") for n in range(13)}
    with trainmon.Recorder("run") as rec:
        train(rec, 10, loss=1.0, **scalars)
        open_live(phone, rec.url)
        expect(phone.locator("summary")).to_have_text(["grad13", "weight13", "act13"])
        size = phone.evaluate("[document.body.scrollWidth, document.body.scrollHeight]")
        assert size[0] == 390
        assert size[1] < 2000

        phone.get_by_role("link", name="All events").tap()
        expect(phone.locator("#events")).to_be_in_viewport()
        phone.locator("summary", has_text="weight").tap()
        focused = card(phone, "weight/layer3").locator(".canvas")
        focused.focus()
        rec.step(val_loss=1.0, **{"weight/new": 1.0})
        expect(card(phone, "weight/new")).to_be_visible()
        expect(focused).to_be_focused()
        rec.step(**{"act/layer5": math.nan})
        expect(phone.locator("summary", has_text="act")).to_contain_text("1 not always finite")

        phone.get_by_label("Find a chart").fill("Layer12")
        found = ["grad/layer12", "weight/layer12", "act/layer12"]
        expect(phone.locator("article h2")).to_have_text(found)
        eventually(lambda: view_of(phone) == {"find": ["Layer12"], "open": ["weight"]})


def test_a_chart_keeps_the_focus_when_it_moves_into_a_group(phone):
    with trainmon.Recorder("run") as rec:
        rec.step(loss=1.0, norm_0=1.0)
        open_live(phone, rec.url)
        focused = card(phone, "norm_0").locator(".canvas")
        focused.focus()
        rec.step(**{f"norm_{n}": 1.0 for n in range(20)})
        expect(phone.locator("summary")).to_have_text("norm20")
        expect(focused).to_be_focused()
