import shutil
import threading

import pytest

import trainmon
from tests.runs import age
from tests.server.findings import DIVERGED, NAN_SINCE_310, STALL
from tests.support import ROOT, eventually
from tests.ui.support import Published
from trainmon.core.status import Checkpoint
from trainmon.runtime.directory import files
from trainmon.server import reader
from trainmon.ui import table

pytestmark = pytest.mark.slow


@pytest.fixture
def names(client):
    return lambda **query: [run["name"] for run in client.get("/runs", params=query).json()["runs"]]


def test_each_run_says_how_it_is_doing_or_how_it_ended(client):
    Published("done").end(timestamp_seconds=30.0, last_checkpoint=Checkpoint(9, "/ckpt/9"))
    Published("killed", timestamp_seconds=20.0, eta_seconds=5.0).kill()
    Published("live", timestamp_seconds=100.0, eta_seconds=5.0)
    age(Published("frozen", eta_seconds=5.0).folder.path, 61)
    listing = client.get("/runs").json()
    assert [(r["name"], r["state"], r["finish_timestamp_seconds"]) for r in listing["runs"]] == [
        ("frozen", "silent", None),
        ("live", "live", 105.0),
        ("done", "ended", None),
        ("killed", "killed", None),
    ]
    assert listing["runs"][2]["checkpoint"]["path"] == "/ckpt/9"
    assert (listing["total"], listing["live"]) == (4, 1)


def test_earlier_runs_of_a_name_have_rows_and_curves_of_their_own(client):
    for loss in (1.0, 2.0):
        with trainmon.Recorder("gpt", serve=False) as recorder:
            recorder.step(loss=loss)
    keys = [run["key"] for run in client.get("/runs").json()["runs"]]
    series = [client.get(f"/runs/{key}/curves").json()["series"] for key in keys]
    assert [each["scalars/loss"]["mean"] for each in series] == [[2.0], [1.0]]


def test_a_search_takes_every_word_from_name_host_job_state_or_id(names):
    Published("Train-A", host="node7", job_id="4711")
    bert = Published("bert")
    Published("t5").end("signal")
    Published("vit").end("error")
    assert names(search="train") == ["Train-A"]
    assert names(search=" NODE7  471 ") == ["Train-A"]
    assert names(search="training") == names(search="live") == ["Train-A", "bert"]
    assert names(search=bert.key[:8]) == names(search=bert.key) == ["bert"]
    assert (names(search="Interrupted"), names(search="failed")) == (["t5"], ["vit"])
    assert names(search="bert failed") == names(search=".*") == []


def test_a_search_finds_a_run_by_any_of_its_findings(names):
    Published("gpt").end(**DIVERGED)
    Published("bert", findings=(NAN_SINCE_310, STALL))
    Published("vit")
    assert (names(search="diverged"), names(search="stalled")) == (["bert", "gpt"], ["bert"])


def test_pages_have_every_run_once_and_the_chosen_from_any_page(client, names, monkeypatch):
    monkeypatch.setattr(table, "ROWS", 2)
    keys = [Published(name).key for name in "abcde"]
    assert [names(page=n) for n in (1, 2, 3, 99)] == [["a", "b"], ["c", "d"], ["e"], ["e"]]
    listing = client.get("/runs", params={"run": [keys[4], "unknown"], "search": "zzz"}).json()
    assert [run["name"] for run in listing["chosen"]] == ["e"]


@pytest.mark.parametrize("damage", [{"eta_seconds": float("nan")}, {"phase": []}, {"step": "x"}])
def test_a_damaged_status_costs_only_its_own_row(names, damage):
    Published("good")
    Published("torn", **damage)
    assert names() == names(search="live") == ["good"]


def test_the_routes_describe_themselves(client):
    assert "/runs/{key}/stop" in client.get("/openapi.json").json()["paths"]


def test_runs_of_the_released_version_have_rows_and_pages(client, run_dir):
    shutil.copytree(ROOT / "tests/compat/stored/0.1.0/run-directory", run_dir, dirs_exist_ok=True)
    runs = client.get("/runs").json()["runs"]
    assert len(runs) == 4
    for run in runs:
        page = f"/runs/{run['key']}"
        assert client.get(f"{page}/status").json()["step"] == run["step"]
        assert client.get(f"{page}/events").json()[0]["kind"] in ("start", "resume")
        assert client.get(f"{page}/curves").json()["is_coarse"]


@pytest.mark.parametrize("key", ["0" * 32 + ".1", "0" * 32 + "-00000000", "%2e%2e", "gpt", "%00"])
def test_an_unknown_key_is_not_found(client, key):
    Published("gpt")
    for route in ("status", "curves", "events", "origin"):
        assert client.get(f"/runs/{key}/{route}").status_code == 404


def test_a_run_directory_that_hangs_is_named_and_may_come_back(client, run_dir, monkeypatch):
    key, is_back, read = Published("gpt").key, threading.Event(), files.read
    monkeypatch.setattr(reader, "HUNG_SECONDS", 0.2)
    monkeypatch.setattr(files, "read", lambda path: is_back.wait() and read(path))
    routes = ["/runs", "/metrics", f"/runs/{key}/status", f"/runs/{key}/curves"]
    answers = [client.get(route) for route in routes * 2]
    assert client.get("/healthz").is_success
    is_back.set()
    assert {(answer.status_code, answer.json()["detail"]) for answer in answers} == {
        (503, f"the run directory {run_dir} does not answer")
    }
    eventually(lambda: all(client.get(route).is_success for route in routes))
