"""Commands through the ui, to real recorders and to folders whose mailbox the test serves."""

import httpx
import pytest

from tests.support import eventually
from tests.ui.support import Published
from trainmon.core.requests import Requests
from trainmon.ui import relay
from trainmon.ui.service import serving

pytestmark = pytest.mark.slow


@pytest.fixture
def signed(client, ui):
    client.headers["Authorization"] = f"Bearer {ui.token}"
    return client


def letters(run):
    return list(run.folder.path.glob("commands/*.json"))


@pytest.mark.parametrize("serve", [True, False], ids=["http", "files"])
def test_every_command_reaches_a_run(signed, train, serve):
    run = train(serve=serve)
    [row] = signed.get("/runs").json()["runs"]
    page = f"/runs/{row['key']}"
    signed.headers["Trainmon-Process"] = row["process_id"]

    saved = signed.post(f"{page}/checkpoint?wait=60")
    assert (saved.status_code, saved.json()["path"]) == (200, f"/ckpt/{run.saved[0]}")
    run.scores = {"accuracy": 0.5}
    taken = signed.post(f"{page}/evaluate").json()
    eventually(lambda: signed.get(f"{page}/requests/{taken['id']}").json()["state"] == "done")
    assert signed.get(f"{page}/requests/{taken['id']}").json()["scores"] == run.scores
    assert len(run.evaluated) == 1
    assert signed.patch(f"{page}/schedule?wait=60", json={"save_every": "5m"}).status_code == 200
    assert run.recorder.status().schedule["save_every"] == "5m"
    assert signed.post(f"{page}/stop", json={"save": False, "wait": 60}).json()["state"] == "done"
    run.join()
    assert len(run.saved) == 1
    late = signed.post(f"{page}/stop")
    assert (late.status_code, late.json()) == (409, {"detail": "the run stopped on request"})


def test_a_command_for_one_process_never_reaches_the_next(signed):
    old = Published("gpt")
    shown = signed.get(f"/runs/{old.key}/status").json()["process_id"]
    old.kill()
    new = Published("gpt", run_id=old.status.run_id)
    refused = signed.post(f"/runs/{new.key}/stop", headers={"Trainmon-Process": shown})
    assert (refused.status_code, "restarted" in refused.json()["detail"]) == (409, True)
    assert letters(new) == []


def test_a_letter_that_waits_through_a_restart_is_not_obeyed(signed):
    old = Published("gpt")
    request = signed.post(f"/runs/{old.key}/stop").json()
    eventually(lambda: letters(old))
    old.kill()
    new, requests = Published("gpt", run_id=old.status.run_id), Requests(pytest.fail)
    new.folder.serve_mailbox(requests)
    route = f"/runs/{old.key}/requests/{request['id']}"
    assert "gave no answer" in eventually(lambda: signed.get(route).json()["error"])


def test_a_letter_that_is_not_taken_in_time_is_withdrawn(signed, monkeypatch):
    monkeypatch.setattr(relay, "PICKUP_SECONDS", 0.1)
    run = Published("gpt")
    answer = signed.post(f"/runs/{run.key}/stop?wait=60")
    assert (answer.status_code, "withdrawn" in answer.json()["error"]) == (500, True)
    assert letters(run) == []


def test_a_ui_that_ends_takes_its_letters_back():
    run = Published("gpt")
    with serving(port=0) as ui:
        headers = {"Authorization": f"Bearer {ui.token}"}
        httpx.post(f"{ui.url}/runs/{run.key}/stop", headers=headers, trust_env=False)
        eventually(lambda: letters(run))
    eventually(lambda: not letters(run))


def test_open_commands_and_bodies_are_bounded(signed, monkeypatch):
    monkeypatch.setattr(relay, "MAX_OPEN", 2)
    stop = f"/runs/{Published('gpt').key}/stop"
    assert signed.post(stop, content=b"x" * 70_000).status_code == 413
    assert signed.post(f"{stop}?save=perhaps").status_code == 422
    assert [signed.post(stop).status_code for _ in range(3)] == [202, 202, 429]


@pytest.mark.parametrize("headers", [{}, {"Authorization": "Bearer wrong"}])
def test_a_command_needs_the_token(client, ui, headers):
    run = Published("gpt")
    refused = client.post(f"/runs/{run.key}/stop", headers=headers)
    assert refused.status_code == 401
    assert str(ui.folder / "token") in refused.text
    assert ui.token not in refused.text
    assert letters(run) == []


def test_the_command_line_is_shown_only_with_the_token(client, ui, train):
    run = train()
    origin = f"/runs/{client.get('/runs').json()['runs'][0]['key']}/origin"
    assert client.get(origin).json()["command"] is None
    assert client.get(origin, headers={"Authorization": f"Bearer {ui.token}"}).json()["command"]
    for route in ("/runs", "/metrics", origin.replace("origin", "status")):
        assert run.recorder.token not in client.get(route).text


@pytest.mark.parametrize("word", ["off", "False", "0"])
def test_with_the_token_off_only_other_sites_are_refused(monkeypatch, word):
    monkeypatch.setenv("TRAINMON_TOKEN", word)
    with serving(port=0) as ui, httpx.Client(base_url=ui.url, trust_env=False) as client:
        stop = f"/runs/{Published('gpt').key}/stop"
        assert client.post(stop, headers={"Sec-Fetch-Site": "cross-site"}).status_code == 403
        assert client.post(stop, headers={"Origin": "http://example.com"}).status_code == 403
        assert client.post(stop, headers={"Origin": ui.url}).status_code == 202
