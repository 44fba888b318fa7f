import json
import logging
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from tests.server.fake_run import FULL, SIGNED, TOKEN
from tests.support import eventually
from trainmon.core.requests import MAX_OPEN
from trainmon.runtime.stacks import format_stacks

pytestmark = pytest.mark.slow

GUARDED = ["POST /checkpoint", "POST /evaluate", "POST /stop", "PATCH /schedule", "GET /stacks"]
GUARDED += ["POST /profile"]


def answered(run, client, action, intent, **outcome):
    """Posts `action` with a wait, and plays the training thread."""
    with ThreadPoolExecutor() as pool:
        response = pool.submit(client.post, f"/{action}?wait=60", headers=SIGNED)
        run.requests.finish(eventually(lambda: run.requests.start(intent, 7)), **outcome)
        return response.result()


def test_status_is_strict_json_with_the_fields_of_a_status(run, client):
    run.change(error='line\n"\udc80')
    status = json.loads(client.get("/status").text, parse_constant=pytest.fail)
    assert status.keys() == vars(FULL).keys()
    assert status["error"] == 'line\n"\udc80'
    assert list(status["scalars"].values()) == [2.5, "Infinity", "NaN", "-Infinity"]


def test_a_reader_never_gets_the_step_before(run, client):
    for step in range(20):
        run.change(step=step)
        assert client.get("/status").json()["step"] == step
        assert f'trainmon_global_step{{run="tiny-gpt"}} {step}.0\n' in client.get("/metrics").text


def test_a_command_is_taken_and_can_be_followed(run, client):
    response = client.post("/checkpoint", headers=SIGNED)
    request = response.json()
    assert (response.status_code, request["state"]) == (202, "pending")
    run.requests.finish(run.requests.start("save:request", 7), path="/runs/\udc80")
    done = request | {"state": "done", "step": 7, "path": "/runs/\udc80"}
    assert client.get(f"/requests/{request['id']}").json() == done
    assert client.get("/requests/0123").status_code == 404


def test_wait_gives_the_outcome(run, client):
    done = answered(run, client, "checkpoint", "save:request", path="/runs/7")
    assert (done.status_code, done.json()["step"], done.json()["path"]) == (200, 7, "/runs/7")
    failed = answered(run, client, "evaluate", "evaluate:request", error="out of memory")
    assert (failed.status_code, failed.json()["error"]) == (500, "out of memory")
    still_open = client.post("/checkpoint?wait=0.05", headers=SIGNED)
    assert (still_open.status_code, still_open.json()["state"]) == (202, "pending")


def test_a_bad_parameter_is_named_and_commands_nothing(run, client):
    for query in ("wait=-1", "wait=nan", "wait=inf", "wait=3601", "wait=soon", "save=perhaps"):
        response = client.post(f"/stop?{query}", headers=SIGNED)
        assert (response.status_code, response.json()["detail"][:4]) == (422, query[:4])
    assert not run.requests.intents()


@pytest.mark.parametrize(
    ("query", "body", "saves"),
    [
        ("", "", True),
        ("", "{}", True),
        ("?save=False", "", False),
        ("", '{"save": false}', False),
        ("", '\ufeff{"save": "no"}\n', False),
        ("", "save=false", False),
        ("?save=0", '{"save": false, "wait": 0}', False),
    ],
)
def test_a_stop_saves_unless_told_not_to(run, client, query, body, saves):
    assert client.post(f"/stop{query}", content=body, headers=SIGNED).status_code == 202
    assert run.requests.intents() == {"stop:requested" if saves else "stop:unsaved"}


def test_a_contradiction_or_a_misspelt_parameter_commands_nothing(run, client):
    for target, body, advice in [
        ("/stop?save=true", '{"save": false}', "save: given as both 'true' and False"),
        ("/stop?save=0&save=1", "", "save: given as both"),
        ("/stop?wait=1", "wait=2", "wait: given as both"),
        ("/stop?no-save", "", "no-save: no such parameter. This command takes save"),
        ("/stop", '{"Save": false}', "Save: no such parameter"),
        ("/stop", '{"save": null}', "save: Input should be a valid boolean"),
        ("/stop?save=", "", "save is empty"),
        ("/stop", "{save: false}", "body: Invalid JSON"),
        ("/stop", '--x\r\nContent-Disposition: form-data; name="save"', "body: Invalid JSON"),
        ("/checkpoint?wiat=60", "", "wiat: no such parameter"),
        ("/checkpoint", '{"wait": -1}', "wait: "),
    ]:
        response = client.post(target, content=body, headers=SIGNED)
        assert (response.status_code, response.json()["detail"][: len(advice)]) == (422, advice)
    assert not run.requests.intents()


@pytest.mark.parametrize(
    ("target", "intent"),
    [
        ("/checkpoint?_=1700000000", "save:request"),
        ("/stop?reason=drain", "stop:requested"),
        ("/stop?save=false", "stop:unsaved"),
    ],
)
@pytest.mark.parametrize("body", ['{"status": "firing", "state": 1}', "the node drains", "null"])
def test_a_webhook_may_add_what_it_likes(run, client, target, intent, body):
    assert client.post(target, content=body, headers=SIGNED).status_code == 202
    assert run.requests.intents() == {intent}


def test_the_schedule_can_come_in_the_query(run, client):
    client.patch("/schedule?save_every=5+min", json={"log_every": "16.1k steps"}, headers=SIGNED)
    changes = run.requests.parameters(run.requests.start("schedule", 7))
    assert changes == {"save_every": "5m", "log_every": "16100 steps"}


def test_a_full_queue_and_an_ended_run_refuse(run, client):
    for _ in range(MAX_OPEN):
        run.requests.submit("evaluate")
    assert client.post("/checkpoint", headers=SIGNED).status_code == 429
    run.requests.close("the run has ended")
    assert client.post("/checkpoint", headers=SIGNED).status_code == 409


def test_the_schedule_takes_what_curl_sends(run, client):
    body = '{"save_every": "auto", "eval_every": ["15 Min", "500 steps"], "log_every": null}'
    form = {"Content-Type": "application/x-www-form-urlencoded"}
    assert client.patch("/schedule", content=body, headers=SIGNED | form).status_code == 202
    assert run.requests.parameters(run.requests.start("schedule", 7)) == {
        "save_every": "auto",
        "eval_every": "15m, 500 steps",
        "log_every": "off",
    }
    client.patch("/schedule", json={"eval_every": "off"}, headers=SIGNED)
    assert run.requests.parameters(run.requests.start("schedule", 8)) == {"eval_every": "off"}


def test_a_bad_schedule_says_why_and_changes_nothing(run, client):
    for body, advice in {
        '{"save_every": 500}': "save_every: 500 has no unit: write '500 steps'",
        '{"save_every": "5m", "eval_every": "auto"}': "only save_every can be 'auto'",
        '{"save_evry": "5m"}': "save_evry: ",
        '{"eval_steps": 500}': "takes save_every, eval_every, log_every",
        json.dumps({"log_every": ["1m"] * 21}): "at most 20 intervals",
        "{}": "at least one of save_every",
        "": "at least one of save_every",
        '{"save_every": " "}': "save_every is empty",
        '{"save_every": "\\udc80"}': "Invalid JSON",
        "[" * 10_000: "Invalid JSON",
    }.items():
        response = client.patch("/schedule", content=body, headers=SIGNED)
        assert response.status_code == 422
        assert advice in response.json()["detail"]
    assert not run.requests.intents()


def test_without_the_right_token_a_401_says_where_it_is(run, client):
    wrong = [b"Bearer", b"Bearer open", b"Bearer \xff", f"Basic {TOKEN}", f"Bearer {TOKEN}x"]
    for route in GUARDED:
        for headers in [{}, *({"Authorization": value} for value in wrong)]:
            response = client.request(*route.split(), headers=headers, params={"token": TOKEN})
            assert (response.status_code, response.headers["www-authenticate"]) == (401, "Bearer")
            assert "/runs/token" in response.text
            assert TOKEN not in response.text
    assert not run.requests.intents()


def test_a_token_may_be_any_text_and_the_scheme_any_case(run):
    with run.server(token="s\xe9same\n") as server:
        headers = {"Authorization": "bearer  s\xe9same".encode()}
        assert httpx.post(f"{server.url}/checkpoint", headers=headers).status_code == 202


def test_with_the_token_off_only_other_sites_are_refused(run, unpaced):
    def browser(origin, host, site=None):
        return {"Origin": origin, "Host": host} | ({"Sec-Fetch-Site": site} if site else {})

    cases = {
        "curl, through a service's name": (202, {"Host": "trainer.example:18666"}),
        "an SSH tunnel": (202, browser("http://localhost:9", "localhost:9", "same-origin")),
        "an HTTPS proxy": (202, browser("https://hub.example", "127.0.0.1:9", "same-origin")),
        "the node's address": (202, browser("http://192.0.2.1:9", "192.0.2.1:9")),
        "another site": (403, browser("https://other.example", "localhost:9", "cross-site")),
        "another local port": (403, browser("http://localhost:8", "localhost:9", "same-site")),
        "another site, by HTTP": (403, browser("http://192.0.2.2", "192.0.2.1:9")),
        "a rebound name": (403, browser("http://other.example:9", "other.example:9")),
        "a sandboxed frame": (403, browser("null", "192.0.2.1:9")),
        "a broken origin": (403, browser("http://[", "localhost:9")),
    }
    with run.server(token=None) as server, httpx.Client(base_url=server.url) as client:
        for case, (code, headers) in cases.items():
            assert client.post("/checkpoint", headers=headers).status_code == code, case
    assert len(run.requests.start("save:request", 7)) == 4


def test_stacks_name_each_thread_and_start_with_main(client):
    text = client.get("/stacks", headers=SIGNED).text
    assert text.startswith(f"Thread {threading.main_thread().name} ")
    assert "Thread trainmon-server " in text
    assert "in test_stacks_name_each_thread_and_start_with_main" in text
    assert "Thread trainmon-server " in format_stacks()


def test_a_fault_in_a_route_is_a_500_and_one_warning(run, client, caplog):
    run.change(scalars={"loss": "not a number"})
    assert [client.get(path).status_code for path in ("/metrics", "/status")] == [500, 500]
    assert client.get("/healthz").json() == {"status": "ok"}
    ours = [r for r in caplog.records if "failed to answer" in r.getMessage()]
    assert [(r.name, r.levelno) for r in ours] == [("trainmon", logging.WARNING)]


def test_the_page_is_served_and_no_page_loads_from_a_cdn(client):
    codes = [client.get(path).status_code for path in ("/", "/history", "/docs", "/redoc")]
    assert codes == [200, 200, 404, 404]


def test_head_answers_like_get_without_the_body(client):
    paths = "/ /healthz /status /metrics /openapi.json /static/main.js /requests/0 /stacks /stop"
    for path in paths.split():
        head, get = client.head(path), client.get(path)
        assert (head.status_code, head.content) == (get.status_code, b"")
        assert head.headers["content-type"] == get.headers["content-type"]
    assert client.head("/history").status_code == 200
    assert client.head("/stop", headers=SIGNED).status_code == 405


def test_no_answer_may_be_cached_or_sniffed_and_the_page_has_a_policy(client):
    for path in ["/", "/static/main.js", "/history", "/status", "/metrics", "/stacks", "/nowhere"]:
        headers = client.get(path).headers
        assert headers["cache-control"] == "no-store"
        assert headers["x-content-type-options"] == "nosniff"
    assert client.get("/").headers["content-security-policy"].startswith("default-src 'none'")


def test_the_schema_says_which_routes_need_the_token(client):
    paths = client.get("/openapi.json").json()["paths"]
    routes = {f"{m.upper()} {path}": paths[path][m] for path in paths for m in paths[path]}
    assert {name for name, route in routes.items() if "security" in route} == {
        *GUARDED,
        "GET /traces/{name}",
    }
