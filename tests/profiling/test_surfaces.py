"""A real run's profile by HTTP, the command, the mailbox, `trainmon ui` and the page."""

import json
import re
from pathlib import Path

import httpx
import pytest
import torch

from tests.profiling.support import work
from tests.support import eventually
from tests.training import Training
from trainmon.cli.profile import profile_lines
from trainmon.core.requests import Operator, Profile, Request
from trainmon.ui.service import serving

pytestmark = pytest.mark.slow

NAME = "<img src=x> \x1b[31m[bold]"


class Working(Training):
    def run(self):
        with self.recorder as rec:
            for _ in rec.steps():
                with torch.profiler.record_function(NAME):
                    work()
                self.may_step.wait()
                rec.step(loss=2.0)


@pytest.fixture
def run():
    with Working("gpt") as run:
        yield run


@pytest.fixture(params=["own server", "ui", "ui and mailbox"])
def site(request):
    """The address of a run's page, and its token."""
    with Working("gpt", serve=request.param != "ui and mailbox") as run:
        if request.param == "own server":
            yield run.recorder.url, run.recorder.token
            return
        with serving(port=0) as ui:
            [row] = eventually(lambda: httpx.get(f"{ui.url}/runs", trust_env=False).json()["runs"])
            yield f"{ui.url}/runs/{row['key']}", ui.token


def test_over_http_with_the_trace_behind_the_token(site):
    url, token = site
    signed = {"Authorization": f"Bearer {token}"}
    with httpx.Client(base_url=url, timeout=99, trust_env=False) as client:
        assert client.post("/profile").status_code == 401
        for query in ("steps=0", "steps=101", "steps=1.5", "rank=-1", "step=3"):
            assert client.post(f"/profile?{query}", headers=signed).status_code == 422
        assert client.post("/profile?rank=3&wait=60", headers=signed).status_code == 500
        answer = client.post("/profile?steps=3&wait=60", headers=signed).json()
        calls = {row["name"]: row["calls"] for row in answer["profile"]["operators"]}
        assert (answer["state"], calls["aten::mm"], calls[NAME]) == ("done", 3, 3)

        path = Path(answer["path"])
        assert client.get(f"/traces/{path.name}").status_code == 401
        assert client.get(f"/traces/{path.name}", headers=signed).content == path.read_bytes()
        for other in ("status.json", "token", "..%2Fgpt%2Ftoken", path.name.replace("k-0", "k-1")):
            assert client.get(f"/traces/{other}", headers=signed).status_code == 404


@pytest.mark.parametrize("serve", [True, False], ids=["http", "files"])
def test_the_command(trainmon, refusal, serve):
    with Working("gpt", serve=serve):
        first, how, _, head, *rows = trainmon("profile", "--steps", "2").out.splitlines()
        as_json = json.loads(trainmon("profile", "gpt", "--json").out)
        assert "there is no rank 1" in refusal("profile", "--rank", "1")
    [path] = re.fullmatch(
        r"profiled 2 steps after step \d+, on rank 0 \(.+\): (.+)", first
    ).groups()
    assert (Path(path).exists(), "ui.perfetto.dev" in how) == (True, True)
    assert head.split() == ["SELF", "SHARE", "CALLS", "OPERATOR"]
    assert any(re.fullmatch(r" *[\d.]+ms +[\d.]+% +2  aten::mm", row) for row in rows)
    assert any(row.endswith(r"<img src=x> \x1b[31m[bold]") for row in rows)
    assert as_json["profile"]["steps"] == 5
    assert refusal("profile", "--steps", "101").startswith("--steps: Input should be less")


def test_the_commands_table_for_a_gpu():
    operators = Operator("aten::mm", 1200, 0.01, 0.75, 0.75), Operator("x" * 99, 3, 0.2, 0.25, 0.25)
    request = Request("id", "profile", "done", 7, "/trace", None, None)
    assert profile_lines(request, Profile(1, "node", 5, operators))[3:] == [
        "  DEVICE      SELF  SHARE  CALLS  OPERATOR",
        "750.00ms   10.00ms  75.0%   1200  aten::mm",
        "250.00ms  200.00ms  25.0%      3  " + "x" * 57 + "...",
    ]
