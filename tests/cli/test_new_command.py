"""One more row in the table of commands, and no other edit, reaches every way in."""

import httpx
import pytest
from pydantic import Field

from tests.runs import a_status
from tests.server.fake_run import SIGNED, TOKEN, FakeRun
from trainmon.core.commands import COMMANDS, Command, Parameters
from trainmon.core.requests import Requests
from trainmon.runtime.directory.rundir import RunFolder
from trainmon.runtime.ticker import Ticker


class Trace(Parameters):
    steps: int = Field(default=5, ge=1, description="How many steps to trace.")


@pytest.fixture(autouse=True)
def _row(monkeypatch):
    row = Command("Trace the next steps.", lambda _: frozenset({"trace"}), Trace, done="traced")
    monkeypatch.setitem(COMMANDS, "trace", row)


@pytest.fixture
def run():
    """Answers at once, with the number of steps in the path."""

    def answer():
        ids = run.requests.start("trace", 7)
        run.requests.finish(ids, path=repr(run.requests.parameters(ids)))

    run = FakeRun()
    run.requests = Requests(answer)
    return run


def test_over_http(run):
    with (
        run.server() as server,
        httpx.Client(base_url=server.url, headers=SIGNED, timeout=60) as client,
    ):
        assert client.post("/trace?steps=3&wait=60").json()["path"] == "{'steps': 3}"
        assert client.post("/trace?wait=60", json={"steps": 4}).json()["path"] == "{'steps': 4}"
        assert client.post("/trace?wait=60").json()["path"] == "{'steps': 5}"
        assert client.post("/trace?steps=0").status_code == 422
        assert httpx.post(f"{server.url}/trace", timeout=60).status_code == 401
        schema = client.get("/openapi.json").json()
    operation = schema["paths"]["/trace"]["post"]
    assert [parameter["name"] for parameter in operation["parameters"]] == ["wait", "steps"]
    assert "trace" in schema["components"]["schemas"]["Request"]["properties"]["action"]["enum"]


def test_from_the_command_line(run, trainmon, refusal, monkeypatch):
    monkeypatch.setenv("TRAINMON_TOKEN", TOKEN)
    with run.server() as server:
        result = trainmon("trace", server.url, "--steps", "3")
    assert result.out == "traced at step 7: {'steps': 3}\n"
    assert "How many steps to trace." in trainmon("trace", "--help").out
    assert refusal("trace", "--steps", "0").startswith("--steps: Input should be greater")


def test_through_the_mailbox(run, trainmon):
    folder = RunFolder.claim("gpt")
    folder.publish(a_status())
    with Ticker("mailbox", 0.01, lambda: folder.serve_mailbox(run.requests)):
        assert trainmon("trace", "--steps", "3").out == "traced at step 7: {'steps': 3}\n"
        assert trainmon("trace").out == "traced at step 7: {'steps': 5}\n"
