import dataclasses
import math
import os
import subprocess
from pathlib import Path

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from prometheus_client import generate_latest
from prometheus_client.openmetrics import exposition as openmetrics
from prometheus_client.openmetrics.parser import text_string_to_metric_families

from tests.server.fake_run import FULL, NEW
from tests.server.findings import NAN_SINCE_310
from tests.server.series import SERIES
from tests.support import ROOT, program, tries
from trainmon.core.status import FINDING_KINDS, TRIGGERS, Finding
from trainmon.server.exposition import StatusCollector
from trainmon.server.reference import reference
from trainmon.version import __version__

GOLDEN = Path(__file__).with_name("golden.prom")


def parse(text):
    """The samples of OpenMetrics text, by the library's strict parser."""
    return [sample for family in text_string_to_metric_families(text) for sample in family.samples]


def samples(status):
    return parse(openmetrics.generate_latest(StatusCollector(status, {})).decode())


def values(status, name, label):
    return {s.labels[label]: s.value for s in samples(status) if s.name == name}


def test_a_scrape_equals_the_golden_file(client):
    """UPDATE_GOLDEN=1 rewrites it."""
    response = client.get("/metrics")
    assert response.headers["content-type"].startswith("text/plain; version=0.0.4")
    text = response.text.replace(f'version="{__version__}"', 'version="VERSION"')
    text = text.replace("e+010", "e+10")  # as older prometheus-clients write it
    if os.environ.get("UPDATE_GOLDEN"):
        GOLDEN.write_text(text)
    assert text == GOLDEN.read_text()


def test_promtool_finds_nothing_in_the_golden_file():
    command = [program("promtool"), "check", "metrics"]
    result = subprocess.run(command, input=GOLDEN.read_text(), capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")


def test_openmetrics_has_every_metric_and_each_series_names_the_run(client):
    response = client.get("/metrics", headers={"Accept": "application/openmetrics-text"})
    assert response.headers["content-type"].startswith("application/openmetrics-text")
    found = parse(response.text)
    assert {s.name for s in found} == SERIES.keys()
    assert {s.labels["run"] for s in found} == {"tiny-gpt"}


def test_what_is_unknown_is_absent():
    names = {sample.name for sample in samples(NEW)}
    unknown = (
        "eta_",
        "deadline",
        "last_",
        "tokens",
        "samples",
        "rank",
        "window",
        "bytes",
        "device",
    )
    assert [name for name in names if any(word in name for word in unknown)] == []
    assert names & {"trainmon_global_step", "trainmon_progress_ratio"} == {"trainmon_global_step"}


def test_counters_start_at_zero_so_that_increase_sees_the_first():
    assert values(NEW, "trainmon_checkpoints_total", "trigger") == dict.fromkeys(TRIGGERS, 0)
    for name in ("trainmon_checkpoint_failures_total", "trainmon_evaluations_total"):
        assert values(NEW, name, "run") == {"tiny-gpt": 0}


def test_each_kind_of_finding_is_0_or_1_and_one_of_a_later_release_is_passed_on():
    closed = dict.fromkeys(FINDING_KINDS, 0)
    assert values(NEW, "trainmon_finding", "kind") == closed
    status = dataclasses.replace(NEW, findings=(NAN_SINCE_310, Finding("slowed", 5, "")))
    assert values(status, "trainmon_finding", "kind") == closed | {"diverged": 1, "slowed": 1}
    assert values(status, "trainmon_finding_since_step", "kind") == {"diverged": 310, "slowed": 5}


def test_nan_and_the_infinities_survive():
    scalars = values(FULL, "trainmon_scalar", "name")
    assert math.isnan(scalars.pop("val/loss"))
    assert scalars == {"loss": 2.5, "grad norm": math.inf, "margin": -math.inf}


def test_the_start_time_does_not_waver():
    constants = {}
    line = b'trainmon_start_timestamp_seconds{run="tiny-gpt"} 9.9999993e+08\n'
    assert line in generate_latest(StatusCollector(FULL, constants))
    clock_jumped = dataclasses.replace(FULL, timestamp_seconds=1e9 + 3600)
    assert line in generate_latest(StatusCollector(clock_jumped, constants))


@settings(max_examples=tries(25))
@given(st.text())
@example('a"b\\n\n} 1\r\n# EOF\n')
def test_any_text_is_a_name(text):
    status = dataclasses.replace(NEW, name=text, scalars={text: 1.0})
    (scalar,) = (s for s in samples(status) if s.name == "trainmon_scalar")
    assert scalar.labels == {"run": text, "name": text}


def test_a_lone_surrogate_is_spelled_out_and_makes_no_duplicate():
    status = dataclasses.replace(NEW, host="\udc80", scalars={"\udcff": 1.0, "\\udcff": 2.0})
    assert [s.labels["name"] for s in samples(status) if "name" in s.labels] == ["\\udcff"]


@pytest.mark.parametrize("accept", ["", "*/*", "application/openmetrics-text;version=x;q", ";;,="])
def test_any_accept_header_gets_metrics(client, accept):
    assert "trainmon_global_step{" in client.get("/metrics", headers={"Accept": accept}).text


def test_the_reference_page_is_current():
    assert (ROOT / "docs/metrics.md").read_text() == reference(), "run `make docs/metrics.md`"
