"""The Kubernetes files, against trainmon's own behaviour and a real API server. No pod runs."""

import json
import secrets
import subprocess
import time
from contextlib import ExitStack, contextmanager, suppress

import pytest

from tests.deploy.shipped import CONTAINER, DEPLOY, JOB, POD, read_yaml
from tests.support import eventually, free_port, program
from trainmon.core.intervals import parse_duration
from trainmon.core.status import STOP_REASONS, exit_code
from trainmon.loop import services
from trainmon.loop.settings import PREFIX, Settings, read_settings

MONITOR = read_yaml("deploy/kubernetes/podmonitor.yaml")["spec"]


@pytest.fixture
def settings(monkeypatch):
    monkeypatch.delenv("TRAINMON_PORT")
    for variable in CONTAINER["env"]:
        assert variable["name"].removeprefix(PREFIX).lower() in Settings.model_fields
        monkeypatch.setenv(variable["name"], variable.get("value", "from-a-secret"))
    return read_settings()


def test_the_run_knows_its_grace_period_and_takes_its_token_from_a_secret(settings):
    assert settings.grace_period == POD["spec"]["terminationGracePeriodSeconds"]
    assert settings.token == "from-a-secret"


def test_the_monitor_reaches_the_run_often_enough_to_see_a_preemption(settings):
    [endpoint] = MONITOR["podMetricsEndpoints"]
    assert MONITOR["selector"]["matchLabels"].items() <= POD["metadata"]["labels"].items()
    assert CONTAINER["ports"] == [{"name": endpoint["port"], "containerPort": settings.port}]
    assert settings.host == "0.0.0.0"
    assert parse_duration(endpoint["interval"]) <= services.HURRIED_LINGER_SECONDS


def test_of_all_endings_only_run_me_again_is_excused():
    [excused] = [
        rule["onExitCodes"]["values"]
        for rule in JOB["spec"]["podFailurePolicy"]["rules"]
        if rule["action"] == "Ignore" and "onExitCodes" in rule
    ]
    assert {r for r in STOP_REASONS if exit_code(r) in excused} == {"signal", "time_limit"}


def test_no_probe_can_kill_a_run_that_holds_the_gil():
    assert not {"livenessProbe", "startupProbe"} & CONTAINER.keys()


@pytest.mark.slow
def test_a_real_api_server_takes_the_files_under_its_strictest_pod_policy(tmp_path):
    with api_server(tmp_path) as kubectl:
        for kind in ("PodMonitor", "PrometheusRule"):
            kubectl("create", "--filename=-", stdin=open_definition(kind))
        kubectl("wait", "--for=condition=Established", "crd", "--all")
        kubectl("create", "namespace", "training")
        kubectl("label", "namespace", "training", "pod-security.kubernetes.io/warn=restricted")
        apply = ["apply", "--namespace=training", "--dry-run=server", "--validate=strict"]

        taken = kubectl(*apply, "--warnings-as-errors", "--kustomize", DEPLOY / "kubernetes")
        kinds = {line.split("/")[0].split(".")[0] for line in taken.splitlines()}
        assert kinds == {"job", "persistentvolumeclaim", "podmonitor", "prometheusrule"}

        faulty = json.dumps(JOB).replace('"Never"', '"OnFailure"')
        with pytest.raises(AssertionError, match="podFailurePolicy"):
            kubectl(*apply, "--filename=-", stdin=faulty)


def open_definition(kind):
    """Stands in for the Prometheus Operator's definition of `kind`, and takes any spec."""
    group, plural = "monitoring.coreos.com", f"{kind.lower()}s"
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    return json.dumps(
        {
            "apiVersion": "apiextensions.k8s.io/v1",
            "kind": "CustomResourceDefinition",
            "metadata": {"name": f"{plural}.{group}"},
            "spec": {
                "group": group,
                "scope": "Namespaced",
                "names": {"kind": kind, "plural": plural},
                "versions": [{"name": "v1", "served": True, "storage": True, "schema": schema}],
            },
        }
    )


@contextmanager
def api_server(folder):
    """Yields a function that runs kubectl against it, and knows nothing of the user's clusters."""
    store, peer, port = f"http://127.0.0.1:{free_port()}", free_port(), free_port()
    token = secrets.token_hex()
    (folder / "tokens").write_text(f"{token},tester,1,system:masters\n")
    subprocess.run([program("openssl"), "genrsa", "-out", folder / "key"], check=True)
    etcd = [
        program("etcd"),
        f"--listen-client-urls={store}",
        f"--advertise-client-urls={store}",
        f"--listen-peer-urls=http://127.0.0.1:{peer}",
    ]
    server = [
        program("kube-apiserver"),
        f"--etcd-servers={store}",
        f"--secure-port={port}",
        "--bind-address=127.0.0.1",
        "--advertise-address=127.0.0.1",
        "--endpoint-reconciler-type=none",  # which alone allows loopback
        "--cert-dir=.",
        "--token-auth-file=tokens",
        "--service-account-issuer=test",
        "--service-account-key-file=key",
        "--service-account-signing-key-file=key",
    ]
    client = [program("kubectl"), f"--server=https://127.0.0.1:{port}", f"--token={token}"]
    client.append("--certificate-authority=apiserver.crt")

    def kubectl(*arguments, stdin=None):
        options = {"cwd": folder, "env": {"HOME": str(folder)}, "capture_output": True}
        result = subprocess.run([*client, *arguments], input=stdin, text=True, **options)
        assert result.returncode == 0, result.stderr
        return result.stdout

    with ExitStack() as stack, (folder / "log").open("w") as log:
        processes = []
        for command in (etcd, server):
            processes.append(stack.enter_context(subprocess.Popen(command, cwd=folder, stderr=log)))
            stack.callback(processes[-1].kill)

        def is_ready():
            assert all(each.poll() is None for each in processes), (folder / "log").read_text()
            time.sleep(0.5)
            with suppress(AssertionError):
                return kubectl("get", "--raw=/readyz")

        eventually(is_ready, 150)
        yield kubectl
