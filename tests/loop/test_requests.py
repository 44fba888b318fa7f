"""Requests over real HTTP, to a recorder whose steps the test takes by hand."""

import httpx
import pytest

pytestmark = pytest.mark.slow


class Remote:
    def __init__(self, rec):
        self.url, self.headers = rec.url, {"Authorization": f"Bearer {rec.token}"}

    def ask(self, route, method="POST", **options):
        reply = httpx.request(method, self.url + route, headers=self.headers, **options)
        assert reply.status_code == 202
        return reply.json()["id"]

    def outcome(self, request):
        reply = httpx.get(f"{self.url}/requests/{request}").json()
        return reply["state"], reply["step"], reply["error"] or reply["path"]


def test_five_requests_amid_accumulation_make_one_save(recorder, action):
    save = action(result="/checkpoints/1")
    with recorder(serve=True, save=save) as rec:
        remote = Remote(rec)
        for batch in rec.batches(range(1, 5)):
            if batch == 2:
                requests = [remote.ask("/checkpoint") for _ in range(5)]
        assert save.steps == []
        rec.step()
        assert {remote.outcome(request) for request in requests} == {("done", 1, "/checkpoints/1")}
    assert save.steps == [1]


@pytest.mark.parametrize(
    ("route", "cure"), [("/checkpoint", "saving"), ("/evaluate", "evaluating")]
)
def test_a_request_that_the_loop_ignores_fails(recorder, train, route, cure):
    with recorder(serve=True) as rec:
        remote = Remote(rec)
        request = remote.ask(route)
        assert train(rec, 1)
        assert not train(rec, 1)
        state, _, error = remote.outcome(request)
    assert state == "failed"
    assert f"rec.{cure}()" in error


def test_the_loop_can_answer_a_request_itself(recorder, train):
    with recorder(serve=True) as rec:
        remote = Remote(rec)
        request = remote.ask("/checkpoint")
        train(rec, 1)
        with rec.saving() as saving:
            assert remote.outcome(request) == ("running", 1, None)
            saving.path = "here"
        assert remote.outcome(request) == ("done", 1, "here")


def test_a_failed_save_fails_its_request(recorder, train):
    def save(step):
        if step == 1:
            raise OSError("disk full")

    with recorder(serve=True, save=save) as rec:
        request = Remote(rec).ask("/checkpoint")
        train(rec, 2)
        assert Remote(rec).outcome(request) == ("failed", 1, "OSError: disk full")


@pytest.mark.parametrize(("query", "saves"), [("", [4]), ("?save=false", [])])
def test_a_stop_saves_unless_told_not_to(recorder, train, action, query, saves):
    save = action()
    with recorder(serve=True, save=save, save_every="4 steps") as rec:
        train(rec, 3)
        request = Remote(rec).ask(f"/stop{query}")
        assert train(rec, 9).stop
        assert Remote(rec).outcome(request) == ("done", 4, None)
    assert (save.steps, rec.status().stop_reason, rec.exit_code) == (saves, "requested", 0)


def test_the_schedule_changes_in_a_live_run(recorder, train, action):
    save, evaluate = action(), action()
    settings = {"save": save, "evaluate": evaluate, "save_every": "1h", "eval_every": "8 steps"}
    with recorder(serve=True, total_steps=25, **settings) as rec:
        train(rec, 12)
        Remote(rec).ask("/schedule", "PATCH", json={"save_every": "10s", "eval_every": "off"})
        train(rec, 13)
    assert (save.steps, evaluate.steps) == ([13, 23, 25], [8])
    assert rec.status().schedule == {"save_every": "10s", "eval_every": None, "log_every": "1m"}


def test_two_runs_that_ask_for_one_port_stay_apart(recorder, train):
    with recorder(serve=True) as first:
        with recorder(serve=True, port=httpx.URL(first.url).port) as second:
            assert first.url != second.url
            assert (first.status().name, second.status().name) == ("test", "test-2")
            misdirected = httpx.post(f"{first.url}/stop", headers=Remote(second).headers)
            Remote(second).ask("/stop")
            assert (misdirected.status_code, train(second, 1).stop) == (401, True)
        assert not train(first, 1).stop


def test_a_request_after_the_end_is_harmless(recorder, train):
    with recorder() as rec:
        train(rec, 1)
    rec.request_stop()
    assert rec.status().stop_reason == "completed"
