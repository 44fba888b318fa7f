import json
import subprocess
from types import SimpleNamespace

import httpx
import pytest

from tests.support import eventually, free_port, program
from trainmon.server.scrapers import Scrapers


def scraped_at(*times):
    scrapers = Scrapers()
    for now in times:
        scrapers.note("prometheus", now, saw_end=False)
    return scrapers


@pytest.mark.parametrize(
    ("times", "now", "deadline", "expected"),
    [
        pytest.param((), 0, 20, False, id="nobody scraped"),
        pytest.param((0, 15), 16, 36, True, id="next within the cap"),
        pytest.param((0, 15), 30.5, 36, True, id="a little late"),
        pytest.param((0, 15), 31.5, 36, False, id="gone"),
        pytest.param((0, 60), 61, 81, False, id="next past the cap"),
        pytest.param((0, 60), 110, 130, True, id="long interval, nearly over"),
        pytest.param((0, 15), 16, 18, False, id="in a hurry"),
        pytest.param((0,), 10, 30, True, id="interval unknown"),
        pytest.param((0,), 22, 30, False, id="interval unknown, but long"),
        pytest.param((0,), 3, 2, False, id="deadline passed"),
        pytest.param((0, 12, 15), 20, 36, True, id="two replicas as one"),
    ],
)
def test_a_scraper_is_expected_only_if_it_is_due_in_time(times, now, deadline, expected):
    assert scraped_at(*times).expected(now, deadline) is expected


def test_each_scraper_is_awaited_until_it_has_seen_the_end():
    scrapers = scraped_at(0, 5)
    scrapers.note("another", 6, saw_end=False)
    scrapers.note("prometheus", 10, saw_end=True)
    assert scrapers.expected(10, 30)
    scrapers.note("another", 11, saw_end=True)
    assert not scrapers.expected(11, 30)


def test_only_prometheus_is_awaited_and_no_longer_than_allowed(server, client, clock, monkeypatch):
    fake_time = SimpleNamespace(monotonic=clock, sleep=clock.advance)
    monkeypatch.setattr("trainmon.server.app.time", fake_time)
    monkeypatch.setattr("trainmon.server.thread.time", fake_time)
    client.get("/metrics")
    server.linger()
    assert clock.now == 0
    client.get("/metrics", headers={"User-Agent": "Prometheus/2.42.0"})
    server.linger(max_seconds=3)
    assert clock.now == pytest.approx(3, abs=0.1)


@pytest.mark.slow
def test_a_real_prometheus_stores_odd_names_and_sees_the_end(run, tmp_path):
    odd = 'a"b\\c\nd\re\0f {\xe9}'
    run.change(name=odd, scalars={odd: float("nan"), "\udc80": 1.0})
    address = f"127.0.0.1:{free_port()}"

    def query(expression):
        try:
            response = httpx.get(f"http://{address}/api/v1/query", params={"query": expression})
        except httpx.TransportError:
            return []
        return response.json()["data"]["result"] if response.is_success else []

    with run.server() as server:
        job = {"job_name": "t", "static_configs": [{"targets": [f"127.0.0.1:{server.port}"]}]}
        config = {"global": {"scrape_interval": "2s"}, "scrape_configs": [job]}
        (tmp_path / "prometheus.yml").write_text(json.dumps(config))
        command = [program("prometheus"), "--config.file=prometheus.yml"]
        command += ["--storage.tsdb.path=data", f"--web.listen-address={address}"]
        with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.DEVNULL) as prometheus:
            try:
                scalars = eventually(lambda: query("trainmon_scalar"))
                run.change(phase="ended", stop_reason="completed")
                server.linger()
                server.__exit__()
                eventually(lambda: query("max_over_time(trainmon_stop_reason[5m]) == 1"), 20)
            finally:
                prometheus.kill()
    stored = {(s["metric"]["run"], s["metric"]["name"], s["value"][1]) for s in scalars}
    assert stored == {(odd, odd, "NaN"), (odd, "\\udc80", "1")}
