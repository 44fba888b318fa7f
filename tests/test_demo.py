import json
import math
import os
import subprocess
import sys

import httpx
import pytest

import trainmon
from tests.demo_support import (
    DEMO,
    ENDLESS,
    command,
    latest,
    load,
    running,
    status,
    steps_in,
    weights_in,
)
from tests.prometheus import prometheus  # noqa: F401
from tests.support import ROOT, eventually, free_port
from trainmon import Checkpoints
from trainmon.runs.errors import CommandError

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def on_the_cpu(monkeypatch, tmp_path):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def data(tmp_path):
    """Enough for four batches an epoch, and no valid UTF-8."""
    path = tmp_path / "my data.bin"
    path.write_bytes(bytes(range(256)) * 20)
    return path


def test_prometheus_watches_the_demo_while_http_saves_and_stops_it(prometheus, run_dir):  # noqa: F811
    def scraped_step():
        return prometheus.value('trainmon_global_step{run="demo"}') or 0

    with running(*DEMO, ENDLESS, "--save-every=1h") as demo:
        first = eventually(scraped_step, seconds=120)
        eventually(lambda: scraped_step() > first)
        assert prometheus.value('trainmon_scalar{name="learning_rate"}') > 0

        [target] = prometheus.api("targets")["activeTargets"]
        url = target["scrapeUrl"].removesuffix("/metrics")
        token = (run_dir / "runs/demo/token").read_text().strip()
        options = {"headers": {"Authorization": f"Bearer {token}"}, "timeout": 90}
        saved = httpx.post(f"{url}/checkpoint?wait=60", **options).json()
        assert saved["state"] == "done"
        assert steps_in(load(saved["path"])) == saved["step"] > first

        stopped = httpx.post(f"{url}/stop?wait=60", **options).json()
        assert demo.wait(60) == 0
    assert steps_in(latest("trainmon-demo")) == stopped["step"]
    ending = 'max_over_time(trainmon_stop_reason{trainmon_stop_reason="requested"}[5m])'
    eventually(lambda: prometheus.value(ending) == 1)
    assert list((run_dir / "targets").iterdir()) == []

    command("demo", "--steps", stopped["step"] + 3)
    assert (status()["step"], status()["counters"]["steps"]) == (stopped["step"] + 3, 3)


def test_it_learns_and_resumes_to_the_same_weights(data, caplog):
    command("demo", "--data", data, "--steps=30", "--eval-every=30 steps", "--output=straight")
    ended = status()
    assert (ended["samples"], ended["tokens"]) == (30 * 16, 30 * 16 * 64)
    assert ended["scalars"]["eval_loss"] < math.log(256) - 1

    for steps in (6, 12, 30, 30):  # amid an epoch, at its end, and with nothing left to do
        command("demo", "--data", data, "--steps", steps, "--output=in parts")
    assert weights_in(latest("in parts")) == weights_in(latest("straight"))
    assert "bit for bit" not in caplog.text


def test_it_keeps_the_checkpoint_with_the_least_eval_loss(data):
    # The held-out end of the text runs backwards, so learning the rest soon makes its loss rise.
    data.write_bytes(bytes(range(256)) * 18 + bytes(range(255, -1, -1)) * 2)
    options, losses = ["--data", data, "--eval-every=10 steps", "--workers=0"], {}
    for steps in range(10, 70, 10):
        command("demo", *options, "--steps", steps)
        losses[steps] = status()["scalars"]["eval_loss"]
    best = min(losses, key=losses.get)
    assert best < 40  # or it would be among the newest three
    assert steps_in(load(Checkpoints("trainmon-demo").best())) == best


def test_an_option_beats_a_variable_which_beats_the_default(monkeypatch):
    monkeypatch.setenv("TRAINMON_TOTAL_STEPS", "2")
    monkeypatch.setenv("TRAINMON_NAME", "")
    monkeypatch.setenv("TRAINMON_SAVE_EVERY", "7 steps")
    monkeypatch.setenv("TRAINMON_EVAL_EVERY", "8 steps")
    command("demo", "--eval-every=9 steps", "--workers=0")
    ended = status()
    assert (ended["name"], ended["step"]) == ("demo", 2)
    assert (ended["schedule"]["save_every"], ended["schedule"]["eval_every"]) == (
        "7 steps",
        "9 steps",
    )


def test_steps_are_read_like_the_setting_and_an_empty_option_is_not_given():
    command("demo", "--steps=2e+00", "--save-every=", "--workers=0")
    assert (status()["step"], status()["schedule"]["save_every"]) == (2, "30s")


def test_a_time_limit_asks_to_be_run_again():
    command("demo", ENDLESS, "--time-limit=2s", "--workers=0", exit_code=75)
    assert status()["stop_reason"] == "time_limit"


def test_bad_input_is_explained_and_loses_nothing(data):
    command("demo", "--data", data, "--steps=1", "--workers=0")
    with pytest.raises(CommandError, match="trained on other data"):
        command("demo")
    with pytest.raises(CommandError, match="15m"):
        command("demo", "--data", data, "--save-every=15")
    with pytest.raises(CommandError, match="total_steps"):
        command("demo", "--data", data, "--steps=0")
    with pytest.raises(CommandError, match="a folder is needed"):
        command("demo", "--data", data, "--output=s3://bucket/run")
    data.write_bytes(b"tiny")
    with pytest.raises(CommandError, match="too small: 4 bytes"):
        command("demo", "--data", data)
    assert steps_in(latest("trainmon-demo")) == 1


def test_it_resumes_on_two_ranks_and_then_on_one(data):
    command("demo", "--data", data, "--steps=2", "--workers=0")
    torchrun = [sys.executable, "-m", "torch.distributed.run", f"--master-port={free_port()}"]
    demo = ["-m", "trainmon", "demo", "--data", data, "--steps=6", "--eval-every=2 steps"]
    subprocess.run([*torchrun, "--nproc-per-node=2", *demo], check=True)
    assert (status()["world_size"], status()["samples"]) == (2, 2 * 16 + 4 * 32)

    command("demo", "--data", data, "--steps=8", "--workers=0")
    # 12 batches in all, and four make an epoch: none was repeated or left out.
    assert (status()["samples"], status()["epoch"]) == (12 * 16, 2)
    assert steps_in(latest("trainmon-demo")) == 8


def test_it_runs_from_a_wheel(tmp_path):
    site = tmp_path / "site"
    install = ["install", "--no-index", "--no-deps", "--no-compile", "--target", site]
    python = [sys.executable, "-m"]
    subprocess.run([*python, "build", "--wheel", "--no-isolation", "-o", ".", ROOT], check=True)
    subprocess.run([*python, "pip", *install, *tmp_path.glob("*.whl")], check=True)
    assert (site / "trainmon/py.typed").exists()

    environment = os.environ | {"PYTHONPATH": str(site)}
    where = [sys.executable, "-c", "import trainmon; print(trainmon.__file__)"]
    assert subprocess.check_output(where, env=environment, text=True).startswith(str(site))
    subprocess.run([site / "bin/trainmon", "demo", "--steps=3"], env=environment, check=True)
    assert steps_in(latest("trainmon-demo")) == 3


def test_a_few_rounds_of_chaos_lose_nothing():
    chaos = [sys.executable, ROOT / "benchmarks/chaos.py", "--rounds=5"]
    report = json.loads(subprocess.check_output(chaos))
    assert report.keys() == {"one_rank", "two_ranks"}
    for run in report.values():
        assert run["SIGTERM"]["steps_finished"] > 0
        assert run["SIGTERM"]["steps_lost"] == 0
        assert run["same_weights_as_without_trainmon"]


def test_the_demo_can_diverge_and_roll_back(data):
    arguments = [*DEMO, "--steps=40", "--diverge-at=20", "--workers=0", f"--data={data}"]
    log = subprocess.run(arguments, capture_output=True, text=True, check=True).stderr
    assert "has not been finite since step 20" in log
    assert "to step 15, and going on with the next batch" in log
    assert steps_in(latest("trainmon-demo")) == 40
    assert all(map(math.isfinite, trainmon.history("demo")["loss"]))
