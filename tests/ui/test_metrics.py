"""Which runs a scrape has. tests/deploy/test_through_ui.py shows what the alerts make of that."""

import json
import shutil
import subprocess

import pytest
from prometheus_client import generate_latest
from prometheus_client.openmetrics.parser import text_string_to_metric_families

from tests.runs import age, change_owner
from tests.server.fake_run import FULL
from tests.support import program
from tests.ui.support import Published
from trainmon.runtime.directory import files
from trainmon.runtime.directory.layout import RunDirectory
from trainmon.server.exposition import StatusCollector
from trainmon.ui import metrics
from trainmon.ui.metrics import END_SECONDS, AllMetrics


@pytest.fixture
def steps(clock):
    """Scrapes, and gives the step of each run."""
    source = AllMetrics(RunDirectory(), clock)

    def scrape(by_prometheus=True):
        families = source.scrape(by_prometheus=by_prometheus).collect()
        found = [s for f in families if f.name == "trainmon_global_step" for s in f.samples]
        assert len(found) == len({sample.labels["run"] for sample in found})
        return {sample.labels["run"]: sample.value for sample in found}

    return scrape


def test_a_run_has_the_series_that_it_serves_itself_and_one_more_label(client):
    own = generate_latest(StatusCollector(Published("gpt", FULL).status, {})).decode()
    start = "trainmon_start_timestamp_seconds{"
    assert client.get("/metrics").text == own.replace(start, f'{start}pod="trainmon-ui",')


def test_several_runs_make_one_valid_scrape(client):
    names = {"gpt", 'a "b"\n\\', "模型"}
    for name in names:
        Published(name, FULL)
    subprocess.run(
        [program("promtool"), "check", "metrics"], input=client.get("/metrics").content, check=True
    )
    text = client.get("/metrics", headers={"Accept": "application/openmetrics-text"}).text
    for family in text_string_to_metric_families(text):
        assert {sample.labels["run"] for sample in family.samples} == names


def test_runs_that_are_killed_frozen_or_silent_are_left_out(steps):
    Published("live", step=1)
    Published("killed").kill()
    age(Published("frozen").folder.path, 61)
    for name, seconds in (("elsewhere", 50), ("silent", 61)):
        change_owner(path := Published(name, step=2).folder.path, host="node7")
        age(path, seconds)
    assert steps() == {"live": 1, "elsewhere": 2}


def test_an_end_stays_until_prometheus_has_had_time_to_see_it(steps, clock):
    Published("gpt").end(step=9)
    assert steps(by_prometheus=False) == {"gpt": 9}
    clock.advance(10 * END_SECONDS)
    assert steps() == {"gpt": 9}
    clock.advance(END_SECONDS - 1)
    assert steps() == {"gpt": 9}
    clock.advance(1)
    assert steps() == steps() == {}
    Published("gpt", step=1)
    assert steps() == {"gpt": 1}


def test_the_end_of_a_run_that_was_shown_is_never_crowded_out(steps, monkeypatch):
    monkeypatch.setattr(metrics, "MAX_MISSED_ENDS", 2)
    shown = Published("shown")
    assert steps().keys() == {"shown"}
    age(shown.end().folder.path, 100)
    for seconds in (10, 20, 30):
        age(Published(f"missed-{seconds}").end().folder.path, seconds)
    assert steps().keys() == {"shown", "missed-10", "missed-20"}


def test_a_scrape_opens_no_file_of_a_run_that_ended_long_ago(steps, monkeypatch):
    age(Published("old").end().folder.path, 3601)
    Published("new")
    opened, read = set(), files.read
    monkeypatch.setattr(files, "read", lambda path: opened.add(path.parent.name) or read(path))
    assert steps().keys() == opened == {"new"}


def test_the_start_does_not_waver_and_changes_with_the_process():
    source = AllMetrics(RunDirectory())

    def start():
        families = source.scrape(by_prometheus=True).collect()
        [family] = [each for each in families if each.name == "trainmon_start_timestamp_seconds"]
        return family.samples[0].value

    run = Published("gpt", timestamp_seconds=1000.0, elapsed_seconds=10.0)
    assert start() == 990
    run.change(timestamp_seconds=1002.5, elapsed_seconds=12.0)
    assert start() == 990
    run.kill()
    Published("gpt", timestamp_seconds=2000.0)
    assert start() == 2000


@pytest.mark.parametrize(
    "damage",
    [
        {"step": "many"},
        {"step": 10**400},
        {"counters": {"step_buckets": [1, 2]}},
        {"scalars": None},
        {"name": "good"},
        None,
    ],
    ids=lambda damage: str(damage)[:30],
)
def test_a_damaged_status_costs_only_its_own_run(client, damage):
    Published("good", FULL)
    expected = client.get("/metrics").text
    path = Published("torn", FULL).folder.path / "status.json"
    record = json.loads(path.read_text())
    path.write_text(json.dumps(record | {"status": record["status"] | damage}) if damage else "{")
    assert client.get("/metrics").text == expected


def test_a_missing_run_directory_has_no_runs(client, run_dir):
    Published("gpt")
    shutil.rmtree(run_dir)
    response = client.get("/metrics")
    assert (response.status_code, response.text) == (200, "")
