"""A real Prometheus on loopback. Import the `prometheus` fixture, or use `running_prometheus`."""

import shutil
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import httpx
import pytest

from tests.support import ROOT, eventually, free_port, program


class Prometheus:
    def __init__(self, url):
        self.url, self.write_url = url, f"{url}/api/v1/write"
        self.client = httpx.Client(base_url=f"{url}/api/v1/", timeout=30)

    def api(self, route, **parameters):
        response = self.client.get(route, params=parameters)
        assert response.is_success, response.text
        return response.json()["data"]

    def query(self, expression):
        """The series of an instant query, each with its `metric` and `value`."""
        return self.api("query", query=expression)["result"]

    def value(self, expression):
        """The value of the one series that `expression` gives, or None while it gives none."""
        series = self.query(expression)
        assert len(series) <= 1, series
        return float(series[0]["value"][1]) if series else None


@contextmanager
def running_prometheus(config, *flags):
    address = f"127.0.0.1:{free_port()}"
    with tempfile.TemporaryDirectory(prefix="prometheus-") as folder:
        log = Path(folder, "log")
        command = [
            program("prometheus"),
            f"--config.file={config}",
            f"--storage.tsdb.path={folder}/data",
            f"--web.listen-address={address}",
            *flags,
        ]
        with log.open("w") as stderr, subprocess.Popen(command, stderr=stderr) as process:

            def ready():
                assert process.poll() is None, log.read_text()
                return "Server is ready" in log.read_text()

            try:
                eventually(ready)
                server = Prometheus(f"http://{address}")
                with server.client:
                    yield server
            finally:
                process.kill()


@pytest.fixture
def prometheus(run_dir):
    """Scrapes the test's runs, set up as deploy/prometheus.yml tells users to."""
    with running_prometheus(shutil.copy(ROOT / "deploy/prometheus.yml", run_dir)) as server:
        yield server
