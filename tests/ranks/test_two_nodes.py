"""Two network namespaces stand for two nodes, joined only by a cable."""

import os
import subprocess
import sys

import pytest

from tests.ranks.launch import logs, ranks, results
from tests.support import missing, program

pytestmark = pytest.mark.slow

# Gives the program a host name and a hosts file of its own.
AS_NODE = 'hostname "$0" && mount --bind "$1" /etc/hosts && shift && exec "$@"'


@pytest.fixture
def nodes(tmp_path):
    """The command that runs a program on each. As on Debian, its own name is 127.0.1.1 there."""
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
        (tmp_path / "a").write_text("127.0.0.1 localhost\n127.0.1.1 a\n192.0.2.2 b\n")
        (tmp_path / "b").write_text("127.0.0.1 localhost\n192.0.2.1 a\n127.0.1.1 b\n")
        apart = [program("unshare"), "--uts", "--mount", "sh", "-c", AS_NODE]
        settings = ["env", "-u", "GLOO_SOCKET_IFNAME", "USERS_INTERFACE=cable"]
        yield [
            [ip, "netns", "exec", name, *apart, host, tmp_path / host, *settings]
            for name, host in zip(names, "ab", strict=True)
        ]
    finally:
        for name in names:
            subprocess.run([ip, "netns", "delete", name])


def torchrun(node):
    options = ["--nnodes=2", f"--node-rank={node}", "--master-addr=a", "--no-python"]
    return [sys.executable, "-m", "torch.distributed.run", *options]


LAUNCHES = {
    "a store in a file, and the variable": lambda node: ["GLOO_SOCKET_IFNAME=cable"],
    "a store in rank 0": lambda node: ["MASTER_ADDR=a", "MASTER_PORT=29500"],
    "torchrun's store": torchrun,
}


@pytest.mark.parametrize("launch", LAUNCHES)
def test_ranks_on_two_nodes_act_as_one(tmp_path, nodes, launch):
    scenarios = {"http": "requested", "signals:0:5": "signal", "uneven:10:7:1": "completed"}
    prefixes = [[*node, *LAUNCHES[launch](number)] for number, node in enumerate(nodes)]
    with ranks(tmp_path, *scenarios, prefixes=prefixes) as processes:
        assert [process.wait(200) for process in processes] == [0, 0], logs(tmp_path)
    for scenario, reason in scenarios.items():
        first, second = results(tmp_path, scenario)
        assert first["actions"] == second["actions"] != []
        assert first["status"]["stop_reason"] == second["status"]["stop_reason"] == reason


def test_where_nothing_shows_the_way_every_rank_names_the_variable(tmp_path, nodes):
    with ranks(tmp_path, "signals:0:5", prefixes=nodes) as processes:
        assert [process.wait(100) for process in processes] == [1, 1], logs(tmp_path)
    for rank in (0, 1):
        assert "Set GLOO_SOCKET_IFNAME" in (tmp_path / f"log-{rank}").read_text()
