"""The manual's examples run as they are printed, its links lead somewhere, and it is complete."""

import json
import os
import re
import signal
import subprocess
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

import httpx
import numpy as np
import pytest

import trainmon
from tests.demo_support import command, latest, status, steps_in, weights_in
from tests.notifying.inbox import Inbox
from tests.prometheus import running_prometheus
from tests.support import ROOT, eventually, free_port, program
from trainmon.cli.commands import create_app
from trainmon.loop.settings import Settings

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
slow = pytest.mark.slow


def blocks(page, language):
    text = (ROOT / "docs" / page).read_text()
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


def block_with(words, page, language="sh"):
    return next(block for block in blocks(page, language) if words in block)


def session(page):
    """The commands of the page's first console block."""
    return re.findall(r"^\$ (.*)", blocks(page, "console")[0], re.MULTILINE)


def save_example(page, index=0):
    Path("train.py").write_text(blocks(page, "python")[index])


def shell(script, exit_code=0):
    """Returns what the script printed, on either stream."""
    ended = subprocess.run(
        ["bash", "-ec", script], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )
    assert ended.returncode == exit_code, ended.stdout
    return ended.stdout


def run_in_order(page):
    """Yields the names after each Python block, as a page's later blocks continue its first."""
    names = {}
    for block in blocks(page, "python"):
        exec(block, names)
        yield names


def ending(recorder):
    final = recorder.status()
    return final.stop_reason, final.step, final.unsaved_steps


def wait_for_steps():
    eventually(lambda: any(run["step"] for run in json.loads(command("list", "--json"))), 150)


@pytest.fixture(autouse=True)
def readers_shell(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)


@pytest.fixture
def other_terminal():
    """Starts a script, and ends all that it has started after the test."""

    def end(process):
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()

    def start(script):
        endless = os.environ | {"TRAINMON_TOTAL_STEPS": "1000000"}
        process = subprocess.Popen(["bash", "-ec", script], env=endless, start_new_session=True)
        stack.callback(end, process)
        return process

    with ExitStack() as stack:
        yield start


@pytest.fixture
def demo(other_terminal):
    process = other_terminal(blocks("watch.md", "sh")[0])
    wait_for_steps()
    return process


@slow
def test_the_readme_example_saves_at_ctrl_c_and_continues():
    save_example("../README.md")
    with subprocess.Popen([sys.executable, "train.py"], stderr=subprocess.DEVNULL) as process:
        wait_for_steps()
        process.send_signal(signal.SIGINT)
    stopped = status()
    assert 0 < stopped["step"] == stopped["last_checkpoint"]["step"]
    assert f"resumed at step {stopped['step']}" in shell("python train.py")
    assert (status()["stop_reason"], status()["step"]) == ("completed", 30_000)


@slow
def test_loops_of_each_shape():
    recorders = [names["rec"] for names in run_in_order("loop.md")]
    plain, without_loader, accumulating, stopping_early, without_callbacks = recorders
    assert ending(plain) == ending(without_callbacks) == ("completed", 300, 0)
    assert plain.status().counters.evaluations == 3
    assert without_callbacks.status().counters.evaluations == 3
    assert ending(without_loader) == ("completed", 600, 0)
    assert ending(accumulating) == ("completed", 75, 0)
    assert ending(stopping_early) == ("completed", 400, 0)  # one record, and three bad epochs


@slow
def test_a_run_in_two_parts_ends_with_the_weights_of_a_whole_one(monkeypatch):
    save_example("checkpoints.md")
    _, second_part, listing = map(shell, session("checkpoints.md"))
    assert "resumed at step 130" in second_part
    assert re.findall(r"^ *(\d+) ", listing, re.MULTILINE) == ["130", "300"]
    in_parts = weights_in(latest("out"))

    Path("whole").mkdir()
    monkeypatch.chdir("whole")
    exec(blocks("checkpoints.md", "python")[0], {})
    assert weights_in(latest("out")) == in_parts


@slow
@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_the_other_ways_to_save():
    endings = [ending(names["rec"]) for names in run_in_order("checkpoints.md")]
    assert endings == [("completed", steps, 0) for steps in (300, 300, 500, 300, 100)]
    assert trainmon.Checkpoints("out-best").best()
    assert latest("out-own")["state"]["recorder"]["place"]["step"] == 300
    assert (trainmon.Checkpoints("out-async").latest() / ".metadata").exists()


@slow
def test_a_preempted_run_asks_to_be_run_again_and_loses_no_step():
    """The page's batch scripts run on a real Slurm in test_slurm_scripts.py."""
    save_example("preemption.md")
    first, second = (shell(f"set +e; {line}") for line in session("preemption.md"))
    assert first.endswith("exit code 75\n")
    assert second.endswith("exit code 0\n")
    assert [status()[name] for name in ("step", "restarts", "redone_steps")] == [1000, 1, 0]


@slow
def test_two_ranks(monkeypatch):
    monkeypatch.setenv("PET_MASTER_PORT", str(free_port()))
    save_example("distributed.md")
    _, shown = map(shell, session("distributed.md"))
    assert "150/150" in shown
    assert [status()[name] for name in ("world_size", "samples", "unsaved_steps")] == [2, 9600, 0]


@slow
@pytest.mark.parametrize(
    ("index", "steps"), [(0, 300), (1, 120)], ids=["lightning", "transformers"]
)
def test_a_frameworks_script_saves_and_resumes(index, steps):
    save_example("frameworks.md", index)
    shell("TRAINMON_TOTAL_STEPS=50 python train.py; python train.py")
    final = status()
    assert (final["step"], final["last_checkpoint"]["step"]) == (steps, steps)
    assert (final["restarts"], final["counters"]["steps"]) == (1, steps - 50)


@slow
def test_commands_to_a_live_run(demo):
    profile = shell(block_with("trainmon profile", "slow.md", "console").split("\n")[0][2:])
    assert "aten::" in profile
    shown, saved, evaluated, scheduled, _ = map(shell, session("watch.md"))
    assert shown.startswith("demo ")
    assert saved.startswith("saved at step")
    assert "eval_loss" in evaluated
    assert "save_every is 5m, eval_every is off" in scheduled
    assert demo.wait() == 0
    assert steps_in(latest("trainmon-demo")) == status()["step"]


@slow
def test_a_script_saves_and_stops_a_run(demo, capsys):
    (names,) = run_in_order("scripting.md")
    assert f"saved to {names['saved']['path']}" in capsys.readouterr().out
    assert demo.wait() == 0
    assert status()["stop_reason"] == "requested"


@slow
def test_curl_saves_reschedules_and_stops_a_run(demo, run_dir, monkeypatch):
    program("curl")
    monkeypatch.setenv("URL", status()["url"])
    monkeypatch.setenv("TOKEN", (run_dir / "runs/demo/token").read_text().strip())
    answers = shell(block_with("curl", "scripting.md"))
    assert len(re.findall(r'"state": ?"done"', answers)) == 3
    assert demo.wait() == 0
    assert status()["schedule"]["save_every"] == "5m"


@slow
def test_a_crash_is_listed_notified_and_kept_in_the_history(capsys):
    save_example("overnight.md")
    train, *looks = session("overnight.md")
    with Inbox() as inbox:
        notifying = block_with("TRAINMON_NOTIFY", "overnight.md")
        assert train in notifying
        shell(re.sub(r"https://\S+", inbox.url, notifying), exit_code=1)
        eventually(lambda: len(inbox.received) == 2)
    assert inbox.titles[1] == blocks("overnight.md", "text")[0].splitlines()[0]

    listing, story = map(shell, looks)
    assert re.search(r"baseline +failed +700/1000 .*step-00000600", listing)
    assert "OSError: the data server went away" in story
    exec(blocks("overnight.md", "python")[1], {})
    assert capsys.readouterr().out == "the loss peaked at step 420\n"

    shell(block_with("trainmon export", "overnight.md"))
    assert len(Path("steps.csv").read_text().splitlines()) == 1 + 700
    assert json.loads(Path("events.jsonl").read_text().splitlines()[-1])["stop_reason"] == "error"
    assert list(Path("tb").iterdir())
    shell(block_with("trainmon rm", "overnight.md"))
    with pytest.raises(LookupError):
        trainmon.history("baseline")


@slow
def test_a_rollback_and_a_restart_with_a_lower_rate():
    examples = run_in_order("divergence.md")
    rolled_back = next(examples)["rec"]
    assert ending(rolled_back) == ("completed", 400, 0)
    (event,) = (event for event in rolled_back.status().events if event.kind == "rollback")
    assert event.text.endswith("to step 200")
    assert np.isfinite(trainmon.history(rolled_back.status().run_id)["loss"]).all()

    assert ending(next(examples)["rec"]) == ("completed", 600, 0)
    assert latest("out")["optimizer"]["param_groups"][0]["lr"] == 1e-4


@slow
def test_a_slow_dataset_shows_in_the_status():
    save_example("slow.md")
    _, shown = map(shell, session("slow.md"))
    assert re.search(r"^time .* data \S+ \(\d+%\)", shown, re.MULTILINE)
    seconds = status()["phase_seconds"]
    assert seconds["data"] > max(3, seconds["compute"])


@slow
def test_a_slow_dataset_becomes_a_finding_in_a_longer_run():
    example = blocks("slow.md", "python")[0]
    Path("train.py").write_text(example.replace("total_steps=100)", "total_steps=1000)"))
    assert "the loader has no workers, so try num_workers=" in shell("python train.py")


def scraped_step(url):
    with suppress(httpx.TransportError):
        answer = httpx.get(f"{url}/api/v1/query", params={"query": "trainmon_global_step > 0"})
        return answer.is_success and answer.json()["data"]["result"]


@slow
def test_prometheus_finds_a_run(other_terminal):
    program("prometheus"), program("promtool")
    Path("deploy").symlink_to(ROOT / "deploy")
    port = str(free_port())
    other_terminal(blocks("prometheus.md", "sh")[0].replace("9090", port))
    eventually(lambda: scraped_step(f"http://127.0.0.1:{port}"), 150)
    (query,) = session("prometheus.md")
    assert re.search(r'run="demo"} => [1-9]', shell(query.replace("9090", port)))


@slow
def test_prometheus_scrapes_the_ui(other_terminal, demo):
    program("prometheus")
    port, ui_port = str(free_port()), str(free_port())
    Path("deploy").mkdir()
    for name in "prometheus-ui.yml", "alerts.yml":
        shipped = (ROOT / "deploy" / name).read_text()
        Path("deploy", name).write_text(shipped.replace("18660", ui_port))
    script = block_with("trainmon ui", "prometheus.md")
    other_terminal(re.sub("9090|18660", lambda m: port if m[0] == "9090" else ui_port, script))
    (series,) = eventually(lambda: scraped_step(f"http://127.0.0.1:{port}"), 150)
    assert series["metric"]["instance"] == f"127.0.0.1:{ui_port}"


@slow
def test_a_run_pushes_to_prometheus(other_terminal):
    Path("empty.yml").touch()
    with running_prometheus("empty.yml", "--web.enable-remote-write-receiver") as server:
        script = block_with("TRAINMON_PUSH", "prometheus.md")
        other_terminal(script.replace("http://127.0.0.1:9090", server.url))
        (query,) = blocks("prometheus.md", "promql")
        eventually(lambda: server.value(query.replace("$run", "demo")), 150)


def anchors(page):
    prose = re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)
    headings = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    broken = []
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(f"{path}#{anchor}")
    assert broken == []


def test_the_code_refers_only_to_pages_that_exist():
    files = [ROOT / "Dockerfile", ROOT / "Makefile"]
    for folder in "trainmon", "deploy", "grafana", "examples", "benchmarks":
        files += [p for p in (ROOT / folder).rglob("*") if p.suffix in (".py", ".yml", ".yaml")]
    named = {name for file in files for name in re.findall(r"docs/\w+\.md", file.read_text())}
    assert [name for name in sorted(named) if not (ROOT / name).exists()] == []


def test_every_page_setting_and_command_is_listed():
    readme = (ROOT / "README.md").read_text()
    loop, watch = ((ROOT / "docs" / name).read_text() for name in ("loop.md", "watch.md"))
    commands = [c.name or c.callback.__name__ for c in create_app().registered_commands]
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in readme] == []
    assert [name for name in Settings.model_fields if f"`{name}`" not in loop] == []
    assert [name for name in commands if not re.search(rf"`{name}[ `]", watch)] == []
