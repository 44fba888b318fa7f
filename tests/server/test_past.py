"""The routes that tell a run's past, and how they stay harmless in the training process."""

import math
import threading
from concurrent.futures import ThreadPoolExecutor, as_completed

import httpx
import pytest

import trainmon
from tests.server.fake_run import SIGNED
from tests.support import eventually
from trainmon.core.requests import Requests
from trainmon.core.status import Status
from trainmon.runtime.history.attempts import RunHistory
from trainmon.server import live, page, reader
from trainmon.server.models import Curves
from trainmon.server.thread import Server

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("unpaced")]


def get(rec, path, **query):
    return httpx.get(f"{rec.url}/{path}", params=query, timeout=60).json()


def wait_until_written(rec):
    def is_written():
        curves = get(rec, "curves", points=2)
        return not curves["is_coarse"] and curves["last_step"] == rec.status().step

    eventually(is_written)


@pytest.fixture
def hung_disk(monkeypatch):
    """Looking for a history blocks until the test is over. Gives the threads that have tried."""
    threads, release = [], threading.Event()

    def hang(*args):
        threads.append(threading.current_thread())
        release.wait()

    monkeypatch.setattr(live, "_stored", hang)
    yield threads
    release.set()


def test_curves_come_from_the_history_in_the_shape_of_the_schema():
    with trainmon.Recorder("run") as rec:
        for step in range(1, 1001):
            rec.step(loss={77: 9.0, 500: math.nan}.get(step, 1.0), lr=0.1)
        wait_until_written(rec)
        whole = Curves.model_validate(get(rec, "curves", points=2, name="scalars/loss"))
        detail = get(rec, "curves", first=76, last=78)["series"]["scalars/loss"]
        clipped = get(rec, "curves", first=9, width=4, points=2)["series"]["scalars/lr"]
    [(name, loss)] = whole.series.items()
    assert (name, whole.width, loss.high) == ("scalars/loss", 512, [9.0, 1.0])
    assert (loss.high_step[0], loss.not_finite) == (77, [(500, 1)])
    assert (detail["step"], detail["mean"]) == ([76, 77, 78], [1.0, 9.0, 1.0])
    assert (clipped["step"], clipped["last_step"]) == ([8, 12], [11, 15])


@pytest.mark.parametrize(
    "query",
    [
        "curves?points=2001",
        "curves?points=1",
        "curves?width=3",
        "curves?first=-1",
        "curves?first=5&last=4",
        f"curves?last={2**53 + 1}",
        "curves?name=" + "a" * 301,
        "events?after=nan",
    ],
    ids=lambda query: query[:30],
)
def test_a_parameter_past_its_limit_is_refused_by_name(client, query):
    answer = client.get(query)
    assert answer.status_code == 422
    assert answer.json()["detail"].split(":")[0] in query


def test_events_are_the_latest_of_those_after_a_time(monkeypatch):
    monkeypatch.setattr(page, "MAX_EVENTS", 3)
    with trainmon.Recorder("run", save=lambda step: None, save_every="1 step") as rec:
        for _ in range(30):
            rec.step()
        wait_until_written(rec)
        eventually(lambda: get(rec, "events")[-1]["step"] == 30)
        events = get(rec, "events")
        assert [event["step"] for event in events] == [28, 29, 30]
        assert get(rec, "events", after=events[1]["timestamp_seconds"]) == events[2:]


def test_without_a_history_the_points_in_memory_stand_in(run, client):
    curves = Curves.model_validate(client.get("curves").json())
    assert (curves.is_coarse, curves.last_step) == (True, 1200)
    assert curves.series["scalars/loss"].mean == [2.5]
    assert curves.series["scalars/val/loss"].not_finite[0][0] == 1200
    assert curves.series["step_seconds"].high_step == [1200]
    assert [event["text"] for event in client.get("events").json()] == ["saved step 1120"]
    assert client.get("origin", headers=SIGNED).json()["host"] == "node1"


def test_a_history_that_only_an_earlier_process_wrote_is_passed_over():
    with trainmon.Recorder("run") as first:
        first.step(loss=1.0)
    rec = trainmon.Recorder("run", history=False)
    rec.load_state_dict(first.state_dict())
    with rec:
        assert RunHistory.of(rec.status().run_id, "run")
        assert get(rec, "curves")["is_coarse"]


def test_a_hung_disk_costs_one_thread_and_one_warning(client, hung_disk, monkeypatch, caplog):
    monkeypatch.setattr(reader, "HUNG_SECONDS", 0.05)
    assert [client.get("curves").json()["is_coarse"] for _ in range(3)] == [True] * 3
    assert [thread.daemon for thread in hung_disk] == [True]
    assert caplog.text.count("can't read the history") == 1


def test_a_read_holds_up_no_command_no_scrape_and_no_exit(run, hung_disk, monkeypatch):
    monkeypatch.setattr(reader, "HUNG_SECONDS", 3600)
    with ThreadPoolExecutor() as pool, run.server() as server:
        waiting = pool.submit(httpx.get, f"{server.url}/curves", timeout=60)
        eventually(lambda: hung_disk)
        assert httpx.post(f"{server.url}/checkpoint", headers=SIGNED).status_code == 202
        assert httpx.get(f"{server.url}/metrics").status_code == 200
        assert not waiting.done()
    assert waiting.result().status_code == 503


def test_with_a_hung_disk_a_page_still_learns_the_final_status(run, hung_disk, monkeypatch):
    monkeypatch.setattr(live, "READING_SECONDS", 0.01)
    monkeypatch.setattr(live, "LAST_READ_SECONDS", 0.01)
    run.change(phase="ended")
    with run.server() as server:
        process = httpx.get(f"{server.url}/healthz").headers["Trainmon-Process"]
        final = httpx.get(f"{server.url}/ending/{process}", timeout=60).json()
    assert (final["status"]["phase"], final["past"]) == ("ended", None)


def test_only_a_few_may_wait_for_the_end_and_only_of_their_own_process(monkeypatch):
    monkeypatch.setattr(live, "MAX_ENDING_WAITS", 1)
    with ThreadPoolExecutor() as pool, trainmon.Recorder("run") as rec:
        assert httpx.get(f"{rec.url}/ending/another", timeout=60).status_code == 404
        own = httpx.get(f"{rec.url}/history", timeout=60).json()["history_id"]
        url = f"{rec.url}/ending/{own}"
        answers = as_completed([pool.submit(httpx.get, url, timeout=60) for _ in range(2)])
        assert next(answers).result().status_code == 429
        rec.step()
    final = next(answers).result().json()
    assert (final["status"]["phase"], final["history"]["points"][-1]["step"]) == ("ended", 1)
    assert (final["past"]["curves"]["last_step"], final["past"]["events"][-1]["kind"]) == (1, "end")


def test_the_charts_go_on_after_a_fault_and_warn_once(monkeypatch, caplog):
    monkeypatch.setattr(live, "READING_SECONDS", 0.01)
    good = Status(name="run", run_id="1", host="node", timestamp_seconds=0.0, phase="data")
    readings = iter([None, None])
    address = {"host": "127.0.0.1", "port": 0}
    with Server(lambda: next(readings, good), Requests(), **address, token=None) as server:
        eventually(lambda: httpx.get(f"{server.url}/history", timeout=60).json()["points"])
    assert caplog.text.count("charts have a gap") == 1
