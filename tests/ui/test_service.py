"""`trainmon ui` and `trainmon open` as people run them."""

import json
import re
import shutil
import signal
import socket
import stat
import subprocess
import sys
import threading
import webbrowser
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import url2pathname

import httpx
import pytest

from tests.runs import change_owner
from tests.support import ROOT, eventually
from tests.ui.support import Published
from trainmon.cli.ui import introduction
from trainmon.runs.errors import CommandError
from trainmon.runtime.directory import files
from trainmon.ui import service
from trainmon.ui.presence import running_here
from trainmon.ui.service import serving

pytestmark = pytest.mark.slow


@contextmanager
def command(*arguments):
    """Yields the process, once it serves, and what it has printed."""
    line = [sys.executable, "-m", "trainmon", *arguments]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "cwd": ROOT}
    with subprocess.Popen(line, **options) as process:
        try:
            yield process, "".join(process.stdout.readline() for _ in range(4))
        finally:
            process.kill()


@pytest.fixture
def no_browser(monkeypatch):
    if sys.platform != "linux":
        pytest.skip("elsewhere there is always a browser")
    for variable in ("DISPLAY", "WAYLAND_DISPLAY", "BROWSER"):
        monkeypatch.delenv(variable, raising=False)


@pytest.fixture
def opened(monkeypatch):
    """Where the private file that the browser gets redirects to."""
    targets = []

    def follow(url):
        path = Path(url2pathname(urlsplit(url).path))
        assert stat.S_IMODE(path.stat().st_mode) == 0o600
        targets.append(re.search(r'url=(.*?)"', path.read_text())[1])
        return True

    monkeypatch.setenv("DISPLAY", ":0")
    monkeypatch.setattr(webbrowser, "open", follow)
    return targets


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM"])
def test_it_says_where_it_serves_and_leaves_nothing_behind(run_dir, monkeypatch, name):
    monkeypatch.setenv("TRAINMON_HOST", "meant.for.runs")
    monkeypatch.setenv("TRAINMON_PORT", "meant for runs")
    with command("ui", "--port", "0") as (process, printed):
        [ui] = running_here()
        port = urlsplit(ui.url).port
        assert printed.splitlines() == [
            f"trainmon ui serves the runs in {run_dir}",
            f"  http://127.0.0.1:{port}/",
            f"From your own machine: ssh -N -L {port}:127.0.0.1:{port} {socket.gethostname()}",
            f"The buttons ask for the token in {ui.folder}/token",
        ]
        assert stat.S_IMODE((ui.folder / "token").stat().st_mode) == 0o600
        process.send_signal(getattr(signal, name))
        assert (process.stdout.read(), process.wait()) == ("", 0)
    assert list((run_dir / "ui").iterdir()) == []


def test_one_that_was_killed_is_forgotten(run_dir):
    with command("ui", "--port", "0"):
        assert len(running_here()) == 1
    assert running_here() == list((run_dir / "ui").iterdir()) == []


def test_a_second_one_points_to_the_first(trainmon, ui):
    for arguments in ([], ["--port", str(urlsplit(ui.url).port)]):
        result = trainmon("ui", *arguments)
        assert (result.code, "already serves" in result.out) == (0, True)
        assert f"{ui.url}/\n" in result.out
        assert ui.token not in result.out


def test_it_says_so_when_it_is_open_to_others(ui):
    lines = introduction(replace(ui, public_url="http://login1:18660", token=None)).splitlines()
    assert lines[2] == "Open to the network, in plain HTTP, at http://login1:18660/"
    assert lines[4].startswith("The token is off")


def test_a_port_in_use_is_an_error_only_if_it_was_asked_for(refusal, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert refusal("ui", "--port", str(port)).startswith(f"port {port} is in use")
        monkeypatch.setattr(service, "DEFAULT_PORT", port)
        with serving() as ui:
            assert urlsplit(ui.url).port != port


def test_a_host_or_token_that_cannot_be_is_named(refusal, monkeypatch):
    assert refusal("ui", "--host", "a..b") == "--host: 'a..b' is no address of this machine"
    monkeypatch.setenv("TRAINMON_TOKEN", "two words")
    line = refusal("ui")
    assert (line.startswith("TRAINMON_TOKEN: "), "two words" in line) == (True, False)


@pytest.mark.parametrize(("given", "is_kept"), [("sesame", True), ('""', False), ("null", False)])
def test_the_token_is_the_variables_or_a_random_one(monkeypatch, given, is_kept):
    monkeypatch.setenv("TRAINMON_TOKEN", given)
    with serving(port=0) as ui:
        assert ui.token == given if is_kept else len(ui.token) == 32
        assert running_here() == [ui]


def test_starting_reads_no_run(monkeypatch):
    Published("gpt")
    monkeypatch.setattr(files, "read", pytest.fail)
    with serving(port=0) as ui:
        assert httpx.get(ui.url, trust_env=False).is_success


def test_it_is_found_again_after_the_run_directory_was_deleted(ui, run_dir):
    shutil.rmtree(run_dir)
    assert eventually(running_here) == [ui]


def test_it_serves_from_a_run_directory_that_takes_no_files(run_dir, caplog):
    (run_dir / "ui").write_text("in the way")
    with serving(port=0) as ui:
        assert httpx.get(f"{ui.url}/runs", trust_env=False).is_success
    assert "the buttons need TRAINMON_TOKEN" in caplog.text


def test_it_does_not_wait_for_a_run_directory_that_hangs(monkeypatch):
    is_back = threading.Event()

    def hang(path):
        is_back.wait()
        raise OSError

    monkeypatch.setattr(service, "HUNG_SECONDS", 0.1)
    monkeypatch.setattr(files, "make_public_folder", hang)
    with pytest.raises(CommandError, match="does not answer"), serving(port=0):
        pass
    is_back.set()


def test_open_signs_in_to_the_ui_for_a_run_that_serves_no_page(trainmon, ui, opened):
    runs = [Published("ended").end(), Published("killed").kill(), Published("closed")]
    runs.append(Published("elsewhere"))
    runs[-1].folder.publish(runs[-1].status, url="http://127.0.0.1:1")
    change_owner(runs[-1].folder.path, host="node7")
    for run in runs:
        page = f"{ui.url}/runs/{run.key}/"
        assert trainmon("open", run.status.name).out == f"opened {page}\n"
        assert opened.pop() == f"{page}#token={ui.token}"


def test_open_alone_takes_the_latest_run_the_live_one_or_the_table(trainmon, refusal, ui, opened):
    def page():
        return json.loads(trainmon("open", "--json").out)["url"].removeprefix(ui.url)

    assert "there is no" in refusal("open")
    ended = Published("ended").end()
    assert page() == f"/runs/{ended.key}/"
    live = Published("live")
    Published("later").end()
    assert page() == f"/runs/{live.key}/"
    Published("also")
    assert page() == "/"


def test_open_without_a_browser_explains_the_tunnel_to_the_ui(refusal, ui, no_browser):
    run, port = Published("gpt").end(), urlsplit(ui.url).port
    advice = refusal("open")
    assert f"ssh -N -L {port}:127.0.0.1:{port} " in advice
    assert f"http://localhost:{port}/runs/{run.key}/;" in advice
    assert ui.token not in advice


def test_open_serves_a_ui_itself_where_none_runs(no_browser):
    run = Published("gpt").end(step=7)
    with command("open", "gpt") as (process, printed):
        [page] = re.findall(r"http://\S+", printed)
        assert page.endswith(f"/runs/{run.key}/")
        assert httpx.get(f"{page}status", trust_env=False).json()["step"] == 7
        process.terminate()
        assert process.wait() == 0
