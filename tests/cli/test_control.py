"""The command against real recorders, over HTTP and through files."""

import json
import os
import re
import stat
import subprocess
import sys
import threading
import time
import webbrowser
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import urlsplit
from urllib.request import url2pathname

import httpx
import pytest

from tests.runs import a_status, change_owner
from tests.support import eventually, free_port
from tests.training import Training
from trainmon import Recorder
from trainmon.cli import commands
from trainmon.runs.delivery import deliver
from trainmon.runs.errors import CommandError
from trainmon.runs.find import find_run
from trainmon.runtime.directory.rundir import RunFolder

pytestmark = pytest.mark.slow


@pytest.fixture
def train():
    with ExitStack() as stack:
        yield lambda name="gpt", **settings: stack.enter_context(Training(name, **settings))


@pytest.fixture(params=["http", "files"])
def run(request, train):
    return train(serve=request.param == "http")


@pytest.fixture
def calls(monkeypatch):
    """The method, path and Authorization of each request that the command sends."""
    seen, send = [], httpx.Client.send

    def note(self, request, **options):
        seen.append((request.method, request.url.path, request.headers.get("authorization")))
        return send(self, request, **options)

    monkeypatch.setattr(httpx.Client, "send", note)
    return seen


def test_checkpoint_evaluate_schedule_and_stop(trainmon, run):
    assert trainmon("checkpoint").out == "saved at step {0}: /ckpt/{0}\n".format(*run.saved)
    request = json.loads(trainmon("evaluate", "gpt", "--json").out)
    assert (request["state"], [request["step"]]) == ("done", run.evaluated)
    changed = trainmon("schedule", "--save-every", "90 Min", "--log-every", "off")
    assert changed.out.startswith("save_every is 1h30m, log_every is off")
    eventually(lambda: "save_every: 1h30m\n" in trainmon("schedule").out)
    stopped = trainmon("stop")
    run.join()
    assert stopped.out.startswith(f"stopped at step {run.saved[1]}")
    assert trainmon("status").out.startswith("gpt  stopped\n")


def test_an_evaluation_gives_its_scores(trainmon, run):
    assert json.loads(trainmon("evaluate", "--json").out)["scores"] is None
    run.scores = {"eval_loss": 1.23456789, "odd\n": float("nan")}
    shown = trainmon("evaluate").out
    assert shown == f"evaluated at step {run.evaluated[-1]}: eval_loss 1.235, odd\\n nan\n"
    request = json.loads(trainmon("evaluate", "--json").out, parse_constant=pytest.fail)
    assert request["scores"] == {"eval_loss": 1.23456789, "odd\n": "NaN"}
    assert run.recorder.status().events[-1].text.endswith(": eval_loss 1.235, odd\\n nan")


def test_scores_that_the_loop_records_itself_reach_the_command(trainmon):
    def loop():
        with Recorder("gpt", serve=False) as rec:
            while not (due := rec.step()).stop:
                if due.evaluate:
                    with rec.evaluating():
                        rec.record(accuracy=0.75)
                time.sleep(0.01)

    thread = threading.Thread(target=loop, daemon=True)
    thread.start()
    eventually(lambda: trainmon("status").code == 0)
    shown = trainmon("evaluate").out
    trainmon("stop", "--no-save")
    thread.join()
    assert shown.endswith(": accuracy 0.75\n")


def test_stop_without_saving(trainmon, run):
    assert trainmon("stop", "--no-save").code == 0
    run.join()
    assert (run.saved, run.recorder.status().stop_reason) == ([], "requested")


def test_of_two_stops_the_one_that_saves_counts(trainmon, run):
    run.may_step.clear()
    eventually(lambda: run.is_held)
    for option in ("--no-save", "--save"):
        assert trainmon("stop", option, "--no-wait").out == "stop requested\n"
    run.may_step.set()
    run.join()
    assert run.saved == [run.recorder.status().step]


def test_a_failed_evaluation_fails_the_command_and_training_goes_on(trainmon, refusal, run):
    run.fault = RuntimeError("out of memory")
    assert refusal("evaluate") == "evaluate failed: RuntimeError: out of memory"
    run.fault = None
    assert trainmon("evaluate").code == 0


def test_a_failed_save_fails_the_command(refusal, run):
    run.fault = OSError("disk\nfull")
    assert re.fullmatch("checkpoint failed: .*disk.*full.*", refusal("checkpoint"))


def test_not_waiting_and_waiting_in_vain(trainmon, refusal, run):
    run.may_step.clear()
    eventually(lambda: run.is_held)
    assert trainmon("checkpoint", "--no-wait").out == "checkpoint requested\n"
    assert re.search("timed out|did not answer", refusal("evaluate", "--timeout", "0.2s"))
    run.may_step.set()
    assert len(eventually(lambda: run.saved)) == 1


def test_watch_follows_a_run_to_its_end(trainmon, run, monkeypatch):
    def stop(seconds):
        run.recorder.request_stop()
        run.join()

    monkeypatch.setattr(commands, "time", SimpleNamespace(sleep=stop))
    result = trainmon("watch", "--json")
    first, *_, last = map(json.loads, result.out.splitlines())
    assert (result.code, first["state"], last["state"]) == (0, "live", "ended")


def test_status_straight_after_a_save_shows_it(trainmon, train):
    run = train()
    trainmon("checkpoint")
    assert [json.loads(trainmon("status", "--json").out)["last_checkpoint"]["step"]] == run.saved


def test_stacks_and_proxy_variables(trainmon, train, monkeypatch):
    train()
    for variable in ("http_proxy", "ALL_PROXY"):
        monkeypatch.setenv(variable, f"http://127.0.0.1:{free_port()}")
    for variable in ("no_proxy", "NO_PROXY"):
        monkeypatch.setenv(variable, "")
    assert "test_control.py" in trainmon("stacks").out


def test_by_address_with_the_directorys_token_or_the_variable(
    trainmon, refusal, train, monkeypatch, tmp_path
):
    run = train()
    url = run.recorder.url
    assert trainmon("checkpoint", f"localhost:{urlsplit(url).port}").code == 0
    monkeypatch.setenv("TRAINMON_DIR", str(tmp_path))
    assert trainmon("status", f"{url}/metrics").out.startswith("gpt  ")
    assert trainmon("status", f"{urlsplit(url).netloc}/status").out.startswith("gpt  ")
    assert "needs a token: set TRAINMON_TOKEN" in refusal("checkpoint", url)
    monkeypatch.setenv("TRAINMON_TOKEN", "wrong")
    assert "refused the token" in refusal("stacks", url)
    assert "not a trainmon run" in refusal("checkpoint", f"{url}/elsewhere")
    monkeypatch.setenv("TRAINMON_TOKEN", f" {run.recorder.token}\n")
    assert trainmon("stop", url).code == 0
    run.join()
    assert len(run.saved) == 2
    assert refusal("status", url).startswith(f"no answer from {url}")


@pytest.mark.parametrize("blank", ["", " ", '""', "''"])
def test_a_blank_token_variable_is_unset_for_the_run_and_for_the_command(
    refusal, train, monkeypatch, tmp_path, blank
):
    monkeypatch.setenv("TRAINMON_TOKEN", blank)
    recorder = train().recorder
    assert re.fullmatch(r"[\w-]{32}", recorder.token)
    monkeypatch.setenv("TRAINMON_DIR", str(tmp_path))
    assert "needs a token: set TRAINMON_TOKEN" in refusal("checkpoint", recorder.url)


def test_a_quoted_token_means_the_same_to_the_run_and_to_the_command(
    trainmon, train, monkeypatch, tmp_path
):
    monkeypatch.setenv("TRAINMON_TOKEN", '"open-sesame"')
    recorder = train().recorder
    assert recorder.token == "open-sesame"
    monkeypatch.setenv("TRAINMON_DIR", str(tmp_path))
    assert trainmon("checkpoint", recorder.url).out.startswith("saved at step")


@pytest.mark.parametrize(("body", "saves"), [('{"save": false}', 0), ("save=no", 0), ("{}", 1)])
def test_a_stop_over_http_saves_as_its_body_says(train, body, saves):
    run = train()
    url, signed = run.recorder.url, {"Authorization": f"Bearer {run.recorder.token}"}
    answer = httpx.post(f"{url}/stop?wait=60", content=body, headers=signed, timeout=90)
    run.join()
    assert (answer.json()["state"], len(run.saved)) == ("done", saves)


def test_a_port_taken_by_another_run_is_sent_nothing(refusal, train, calls):
    other = train("other", token=False)
    RunFolder.claim("gpt").publish(a_status(), url=other.recorder.url, token="secret")
    assert "did not answer" in refusal("stop", "gpt", "--timeout", "0.1s")
    assert "another run than gpt answers" in refusal("stacks", "gpt")
    assert set(calls) == {("GET", "/status", None)}
    assert other.is_alive()


def test_another_hosts_loopback_is_not_even_tried(trainmon, refusal, train, calls, monkeypatch):
    run = train()
    monkeypatch.setattr("trainmon.runtime.directory.owner.Owner.is_on_this_host", False)
    assert trainmon("status").out.startswith("gpt  ")
    assert trainmon("checkpoint").code == 0
    assert "listens only on the loopback of" in refusal("stacks")
    assert (calls, len(run.saved)) == ([], 1)


def test_a_stop_meant_for_one_process_spares_the_next(train):
    old = RunFolder.claim("gpt")
    old.publish(a_status())
    found = find_run("gpt")
    change_owner(old.path, started_seconds=-100.0)
    new = train()
    with pytest.raises(CommandError, match="restarted as another process"):
        deliver(found, "stop", {}, timeout=60)
    assert new.is_alive()


def test_open_hands_the_token_over_in_a_private_file(trainmon, train, monkeypatch):
    run, opened = train(), []
    monkeypatch.setenv("DISPLAY", ":0")
    monkeypatch.setattr(webbrowser, "open", lambda url: opened.append(url) or True)
    result = trainmon("open")
    assert (result.out, result.err) == (f"opened {run.recorder.url}/\n", "")
    page = Path(url2pathname(urlsplit(*opened).path))
    assert f"url={run.recorder.url}/#token={run.recorder.token}" in page.read_text()
    assert stat.S_IMODE(page.stat().st_mode) == 0o600
    trainmon("stop")
    run.join()
    assert not page.exists()


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere there is always a browser")
def test_open_without_a_browser_explains_the_tunnel(refusal, train, monkeypatch):
    recorder = train().recorder
    for variable in ("DISPLAY", "WAYLAND_DISPLAY", "BROWSER"):
        monkeypatch.delenv(variable, raising=False)
    advice, port = refusal("open"), urlsplit(recorder.url).port
    assert f"ssh -N -L {port}:127.0.0.1:{port} " in advice
    assert recorder.token not in advice


@pytest.mark.parametrize("name", ["it's $(a) run", "-x\ty"])
def test_the_announced_command_runs_as_printed(monkeypatch, tmp_path, caplog, name):
    monkeypatch.setenv("TRAINMON_DIR", str(tmp_path / "a dir's name"))
    monkeypatch.setenv("PATH", os.defpath)
    with Recorder(name) as rec:
        rec.step()
        (announcement,) = (line for line in caplog.messages if "to follow it" in line)
        assert rec.token not in announcement
        command = ["sh", "-c", f"{announcement.partition('to follow it: ')[2]} --json"]
        watching = subprocess.Popen(command, env={"PATH": os.defpath}, stdout=subprocess.PIPE)
        first = json.loads(watching.stdout.readline())
    last = json.loads(watching.communicate()[0].splitlines()[-1])
    assert (first["name"], first["state"], last["state"]) == (name, "live", "ended")
    assert watching.returncode == 0


@pytest.mark.parametrize(
    ("command", "also_unused"), [("status", {"typer", "pydantic"}), ("checkpoint", set())]
)
def test_the_command_imports_neither_torch_nor_fastapi(train, command, also_unused):
    train()
    python = [sys.executable, "-X", "importtime", "-m", "trainmon"]
    done = subprocess.run([*python, command], capture_output=True, text=True, check=True)
    imported = set(re.findall(r"\| +(\w+)$", done.stderr, re.MULTILINE))
    assert "httpx" in imported
    assert not imported & {"torch", "fastapi", "numpy", "pyarrow", *also_unused}
