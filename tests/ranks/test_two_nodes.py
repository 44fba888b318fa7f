"""Two network namespaces stand for two nodes, joined only by a cable."""

import os
import subprocess

import pytest

from tests.ranks.launch import logs, ranks, results
from tests.support import missing, program


@pytest.fixture
def nodes():
    """The command that runs a program on each."""
    ip, names = program("ip"), [f"trainmon-{os.getpid()}-{node}" for node in "ab"]
    if subprocess.run([ip, "netns", "add", names[0]]).returncode:
        missing("the right to make network namespaces")
    try:
        commands = [
            f"netns add {names[1]}",
            f"link add cable netns {names[0]} type veth peer name cable netns {names[1]}",
        ]
        for host, name in enumerate(names, start=1):
            commands += [
                f"-n {name} address add 192.0.2.{host}/24 dev cable",
                f"-n {name} link set cable up",
                f"-n {name} link set lo up",
            ]
        for command in commands:
            subprocess.run([ip, *command.split()], check=True)
        yield [[ip, "netns", "exec", name, "env", "GLOO_SOCKET_IFNAME=cable"] for name in names]
    finally:
        for name in names:
            subprocess.run([ip, "netns", "delete", name])


@pytest.mark.slow
def test_ranks_on_two_nodes_act_as_one(tmp_path, nodes):
    scenarios = {"http": "requested", "signals:0:5": "signal", "uneven:10:7:1": "completed"}
    with ranks(tmp_path, *scenarios, prefixes=nodes) as processes:
        assert [process.wait(200) for process in processes] == [0, 0], logs(tmp_path)
    for scenario, reason in scenarios.items():
        first, second = results(tmp_path, scenario)
        assert first["actions"] == second["actions"] != []
        assert first["status"]["stop_reason"] == second["status"]["stop_reason"] == reason
