"""The shipped configuration in a real Prometheus and Alertmanager, over a real two-rank demo."""

import json
import math
import os
import re
import shutil
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from http.server import BaseHTTPRequestHandler, HTTPServer

import httpx
import psutil
import pytest

from tests.deploy.shipped import DEPLOY, annotations, interpolate, read_yaml, targets, variables
from tests.prometheus import Prometheus, running_prometheus
from tests.server.fake_run import FULL, FakeRun
from tests.support import eventually, free_port, program

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("live-stack")]

NEEDS_A_DIVERGENCE = {"Divergence"}  # test_through_ui.py has one
ALL_IS_KNOWN = """
    count_over_time(trainmon_last_evaluation_duration_seconds{run="demo"}[1m]) > 3
    and trainmon_last_checkpoint_duration_seconds and trainmon_eta_seconds
    and trainmon_slowest_rank_lag_seconds and trainmon_stalled == 0
    and on () count(trainmon_global_step{run="gpu"}) == 2
"""


@dataclass
class Stack:
    prometheus: Prometheus
    client: httpx.Client  # one for all, since making one takes longer than any query
    began: float
    healthy_at: float
    paged: list

    def series(self, query, run):
        """Runs a query as Grafana would, and returns each series' labels with its values."""
        expression = interpolate(query["expr"], run)
        if query.get("instant"):
            route, when = "query", {"time": self.healthy_at}
        else:
            route, when = "query_range", {"start": self.began, "end": time.time(), "step": 1}
        response = self.client.get(route, params={"query": expression, **when})
        assert response.is_success, response.text
        return [
            (each["metric"], [float(value) for _, value in each.get("values") or [each["value"]]])
            for each in response.json()["data"]["result"]
        ]


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    """The demo resumes on two ranks, trains, and hangs. Beside it is a made-up run on a GPU."""
    folder, began = tmp_path_factory.mktemp("stack"), time.time()
    with ExitStack() as stack:
        hook, paged = stack.enter_context(webhook())
        address = stack.enter_context(alertmanager(folder, hook))
        prometheus = stack.enter_context(running_prometheus(configure(folder, address)))
        stack.enter_context(restarted_gpu_run(folder))
        ranks = stack.enter_context(resumed_demo(folder))

        def healthy_moment():
            moment = time.time()
            time.sleep(1.5)  # until the scrapes that were under way have ended
            return prometheus.api("query", query=ALL_IS_KNOWN, time=moment)["result"] and moment

        healthy_at = eventually(healthy_moment, 150)
        [rank_1] = [rank for rank in ranks.children() if rank.environ().get("RANK") == "1"]
        paged.clear()  # on an overloaded machine, even the start-up may have stalled
        rank_1.suspend()
        eventually(lambda: paged, 120)
        with httpx.Client(base_url=f"{prometheus.url}/api/v1", timeout=30) as client:
            yield Stack(prometheus, client, began, healthy_at, paged)


@contextmanager
def webhook():
    alerts = []

    class Receiver(BaseHTTPRequestHandler):
        def do_POST(self):
            alerts.extend(
                json.loads(self.rfile.read(int(self.headers["Content-Length"])))["alerts"]
            )
            self.send_response(200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Receiver) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", alerts
        finally:
            server.shutdown()


@contextmanager
def alertmanager(folder, hook):
    config, address = read_yaml("deploy/alertmanager.yml"), f"127.0.0.1:{free_port()}"
    [page] = [receiver for receiver in config["receivers"] if receiver["name"] == "page"]
    page["webhook_configs"] = [{"url": hook, "send_resolved": False}]
    (folder / "alertmanager.yml").write_text(json.dumps(config))
    command = [program("prometheus-alertmanager"), "--config.file=alertmanager.yml"]
    command += ["--storage.path=silences", f"--web.listen-address={address}"]
    with started([*command, "--cluster.listen-address="], cwd=folder):
        yield address


def configure(folder, alertmanager_address):
    """As shipped, but for Alertmanager's port and a quicker pace."""
    config = read_yaml("deploy/prometheus.yml")
    config["global"] = {"scrape_interval": "1s", "evaluation_interval": "1s"}
    config["alerting"]["alertmanagers"][0]["static_configs"][0]["targets"] = [alertmanager_address]
    shutil.copy(DEPLOY / "alerts.yml", folder)
    (folder / "targets").mkdir()
    (folder / "prometheus.yml").write_text(json.dumps(config))
    return folder / "prometheus.yml"


@contextmanager
def restarted_gpu_run(folder):
    """The process from before the restart still answers, so its series never go stale."""
    new = replace(FULL, name="gpu", host="node2", scalars={"loss": 2.5, "lr": 0.1})
    old = replace(new, host="node1", elapsed_seconds=5000, step=9999, phase="save", stalled=True)
    with FakeRun(old).server() as first, FakeRun(new).server() as second:
        addresses = [f"127.0.0.1:{server.port}" for server in (first, second)]
        (folder / "targets/gpu.json").write_text(json.dumps([{"targets": addresses}]))
        yield


@contextmanager
def resumed_demo(folder):
    environment = {k: v for k, v in os.environ.items() if not k.startswith(("TRAINMON_", "SLURM_"))}
    environment |= {
        "CUDA_VISIBLE_DEVICES": "",
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
        "TRAINMON_DIR": str(folder),
        "TRAINMON_PORT": "0",
    }
    demo = ["-m", "trainmon", "demo", "--workers=0"]
    subprocess.run([sys.executable, *demo, "--steps=2"], cwd=folder, env=environment, check=True)
    environment |= {"TRAINMON_STALL_AFTER": "3s", "TRAINMON_PEAK_FLOPS": "1e11"}
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    torchrun += ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    options = ["--steps=1000000", "--save-every=2s", "--eval-every=3s", "--time-limit=1h"]
    with started([*torchrun, *demo, *options], cwd=folder, env=environment) as process:
        yield process


@contextmanager
def started(command, **options):
    with psutil.Popen(command, **options) as process:
        try:
            yield process
        finally:
            for each in (*process.children(recursive=True), process):
                each.kill()


def test_a_stalled_demo_pages_through_alertmanager(stack):
    [alert] = stack.paged
    assert (alert["status"], alert["labels"]["alertname"]) == ("firing", "TrainmonRunStalled")
    phase = alert["labels"]["trainmon_phase"]
    assert alert["annotations"]["summary"] == f"demo makes no progress in the phase {phase}"


@pytest.mark.parametrize("board", ["run", "fleet"])
def test_every_panel_has_data(stack, board):
    for (title, letter), target in targets(board).items():
        found = stack.series(target, "gpu" if title.startswith("GPU") else "demo")
        assert bool(found) != (title in NEEDS_A_DIVERGENCE), (title, letter)
        for labels, values in found:
            assert any(map(math.isfinite, values)), (title, letter)
            assert set(re.findall(r"{{(\w+)}}", target["legendFormat"])) <= labels.keys()


def test_the_variables_offer_the_runs_and_their_other_scalars(stack):
    def options(board, name):
        query = interpolate(variables(board)[name]["query"], "demo")
        series, label = re.fullmatch(r"label_values\((.+), (\w+)\)", query).groups()
        return stack.prometheus.api(f"label/{label}/values", **{"match[]": series})

    assert {(b, name): options(b, name) for b in ("run", "fleet") for name in variables(b)} == {
        ("run", "run"): ["demo", "gpu"],
        ("run", "scalar"): ["learning_rate"],
        ("fleet", "run"): ["demo", "gpu"],
    }


def test_annotations_mark_the_saves_the_restart_and_the_alert(stack):
    marks = {name: stack.series(query, "demo") for name, query in annotations("run").items()}
    [(_, saves)], [(where, restarts)] = marks.pop("Checkpoints"), marks.pop("Restarts")
    assert len(set(saves)) > 1
    assert len(set(restarts)) == 1
    assert where["host"]
    assert all(stack.began < moment / 1000 < time.time() for moment in saves + restarts)
    assert {labels["alertname"] for labels, _ in marks.pop("Alerts")} == {"TrainmonRunStalled"}
    assert not marks


def test_the_fleet_has_one_row_for_each_run(stack):
    for target in targets("fleet").values():
        rows = [labels for labels, _ in stack.series(target, ".+")]
        assert sorted(labels.pop("run") for labels in rows) == ["demo", "gpu"]
        assert all(labels.keys() <= {"state"} for labels in rows)


def test_a_run_is_one_line_while_its_old_process_still_has_series(stack):
    def shown(title, letter="A"):
        return stack.series(targets("run")[title, letter] | {"instant": True}, "gpu")

    for key in targets("run"):
        assert all(not {"instance", "job"} & labels.keys() for labels, _ in shown(*key)), key
    assert shown("Step") == [({"run": "gpu"}, [FULL.step])]
    assert shown("Phase") == [({"run": "gpu", "state": "compute"}, [1])]
