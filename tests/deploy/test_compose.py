"""compose.yaml as Compose itself resolves it. No container is started."""

import json
import os
import shlex
import stat
import subprocess
import sys
from pathlib import Path

import pytest

from tests.deploy.shipped import DEPLOY, read_yaml
from tests.support import program

pytestmark = pytest.mark.slow

AS_JSON = ["config", "--format=json"]


def services(**environment):
    command = [program("docker-compose"), "--file", DEPLOY / "compose.yaml", *AS_JSON]
    return json.loads(subprocess.check_output(command, env=environment))["services"]


def mounts(service):
    binds = (volume for volume in service["volumes"] if volume["type"] == "bind")
    return {Path(volume["target"]): Path(volume["source"]) for volume in binds}


def on_host(service, path):
    """The file that a container sees at `path`."""
    [found] = [
        source / Path(path).relative_to(target)
        for target, source in mounts(service).items()
        if Path(path).is_relative_to(target)
    ]
    return found


def flags(service):
    return dict(flag.split("=") for flag in service["command"])


def test_all_listen_on_loopback_and_find_each_other_there():
    stack = services(HOME="/home/user")
    prometheus, alertmanager = flags(stack["prometheus"]), flags(stack["alertmanager"])
    assert {service["network_mode"] for service in stack.values()} == {"host"}
    assert prometheus["--web.listen-address"] == "127.0.0.1:9090"
    assert alertmanager["--web.listen-address"] == "127.0.0.1:9093"
    assert alertmanager["--cluster.listen-address"] == ""
    assert stack["grafana"]["environment"]["GF_SERVER_HTTP_ADDR"] == "127.0.0.1"

    config = read_yaml("deploy/prometheus.yml")
    [[alerting]] = [each["static_configs"] for each in config["alerting"]["alertmanagers"]]
    assert alerting["targets"] == [alertmanager["--web.listen-address"]]
    [source] = read_yaml("grafana/provisioning/datasources/trainmon.yaml")["datasources"]
    assert source["url"] == f"http://{prometheus['--web.listen-address']}"
    assert source["jsonData"]["timeInterval"] == config["global"]["scrape_interval"]


def test_every_file_that_a_container_is_told_of_is_mounted():
    stack = services(HOME="/home/user")
    prometheus, alertmanager, grafana = stack["prometheus"], stack["alertmanager"], stack["grafana"]
    config = Path(flags(prometheus)["--config.file"])
    [rules] = read_yaml(on_host(prometheus, config))["rule_files"]
    assert read_yaml(on_host(prometheus, config.parent / rules))["groups"]
    assert read_yaml(on_host(alertmanager, flags(alertmanager)["--config.file"]))["route"]

    provisioning = "/etc/grafana/provisioning"
    assert on_host(grafana, f"{provisioning}/datasources/trainmon.yaml").is_file()
    [provider] = read_yaml(on_host(grafana, f"{provisioning}/dashboards/trainmon.yaml"))[
        "providers"
    ]
    assert on_host(grafana, provider["options"]["path"] + "/run.json").is_file()
    home = grafana["environment"]["GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH"]
    assert on_host(grafana, home).is_file()


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere, stack.py gives the directory")
@pytest.mark.parametrize(
    "environment",
    [{}, {"XDG_STATE_HOME": "/state"}, {"TRAINMON_DIR": "/my runs"}, {"TRAINMON_DIR": ""}],
)
def test_prometheus_sees_the_targets_where_runs_write_them(environment, monkeypatch):
    from trainmon.runtime.directory.layout import RunDirectory

    environment = {"HOME": "/home/user", **environment}
    prometheus = services(**environment)["prometheus"]
    [job] = read_yaml("deploy/prometheus.yml")["scrape_configs"]
    [pattern] = job["file_sd_configs"][0]["files"]
    monkeypatch.setattr(os, "environ", environment)
    assert on_host(prometheus, f"/etc/prometheus/{pattern}") == RunDirectory().targets / "*.json"


def test_the_script_prepares_a_new_run_directory_for_the_container(tmp_path):
    docker = tmp_path / "docker"
    docker.write_text(f'#!/bin/sh\nshift\nexec {shlex.quote(program("docker-compose"))} "$@"\n')
    docker.chmod(0o755)
    environment = os.environ | {"PATH": str(tmp_path), "TRAINMON_DIR": "new runs"}
    command = [sys.executable, DEPLOY / "stack.py", *AS_JSON]
    output = subprocess.check_output(command, cwd=tmp_path, env=environment, umask=0o077)

    targets = mounts(json.loads(output)["services"]["prometheus"])[Path("/etc/prometheus/targets")]
    assert targets == tmp_path / "new runs/targets"
    assert stat.S_IMODE(targets.stat().st_mode) == 0o755
