"""The shipped alerts and dashboards on what a run pushes to a real Prometheus."""

import json
import math
import shutil
import time
from collections import defaultdict
from dataclasses import replace

import pytest

from tests.deploy.scenarios import MINUTE, TICK, gives, replay
from tests.deploy.shipped import DEPLOY, answers, interpolate, targets
from tests.prometheus import running_prometheus
from tests.pushing.support import Pushed, decode
from tests.server.fake_run import FULL, FakeRun
from tests.support import eventually
from trainmon import Recorder
from trainmon.pushing.sampler import Sampler

pytestmark = pytest.mark.slow

HEALTHY = replace(FULL, scalars={"loss": 2.5, "lr": 0.1})
RECEIVE = "--web.enable-remote-write-receiver"


def configure(folder, *scraped):
    addresses = [url.removeprefix("http://") for url in scraped]
    config = {
        "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
        "rule_files": [str(shutil.copy(DEPLOY / "alerts.yml", folder))],
        "scrape_configs": [{"job_name": "trainmon", "static_configs": [{"targets": addresses}]}],
    }
    (folder / "prometheus.yml").write_text(json.dumps(config))
    return folder / "prometheus.yml"


@pytest.fixture
def prometheus(tmp_path):
    with running_prometheus(configure(tmp_path), RECEIVE) as server:
        yield server


def pushed(prometheus, name, seconds_ago, **fields):
    """A run that began a while ago, and has pushed once."""
    began = time.time() - seconds_ago
    return Pushed(
        prometheus.write_url, HEALTHY, name=name, timestamp_seconds=began, **fields
    ).beat()


def in_fleet(prometheus, run, moment):
    """The state, the step and the deadline in the run's row."""
    queries = [interpolate(targets("fleet")["Runs", letter]["expr"], run) for letter in "ACG"]
    [state], *figures = (prometheus.api("query", query=q, time=moment)["result"] for q in queries)
    return state["metric"]["state"], *(float(f[0]["value"][1]) if f else None for f in figures)


def test_every_query_of_the_dashboards_answers_as_for_a_scraped_run(tmp_path):
    with (
        FakeRun(replace(HEALTHY, name="scraped")).server() as scraped,
        running_prometheus(configure(tmp_path, scraped.url), RECEIVE) as prometheus,
    ):
        eventually(lambda: prometheus.value("count_over_time(up[1m]) > 3"))
        moment = time.time() - 1.5  # by when the scrapes under way have ended
        run = Pushed(prometheus.write_url, HEALTHY, name="pushed")
        seconds = moment - 11 - HEALTHY.timestamp_seconds  # so that both have the same start
        run.beat(seconds, elapsed_seconds=HEALTHY.elapsed_seconds + seconds).beat().beat()
        pushed(prometheus, "neighbour", 15, step=5, stalled=True).beat()

        expected = answers(prometheus, "scraped", moment)
        assert answers(prometheus, "pushed", moment) == expected
        assert sum(map(bool, expected.values())) > 0.9 * len(expected)


def test_the_final_values_show_live_for_an_interval_and_then_as_the_last(prometheus):
    ended_at = pushed(prometheus, "gpt", 60).end(step=4800).status.timestamp_seconds
    assert in_fleet(prometheus, "gpt", ended_at - 1) == ("compute", 1200, 3000)
    assert in_fleet(prometheus, "gpt", ended_at + 4.9) == ("completed", 4800, 3000)
    assert in_fleet(prometheus, "gpt", ended_at + 5.1) == ("completed", 4800, None)
    assert prometheus.query('{job="trainmon", __name__=~"trainmon_.*"}') == []


def test_a_series_that_goes_in_mid_run_goes_at_once(prometheus):
    run = pushed(prometheus, "gpt", 60)
    assert prometheus.value("trainmon_eta_seconds") == 950
    run.beat(eta_seconds=None)
    assert prometheus.value("trainmon_eta_seconds") is None


def test_each_fate_raises_its_own_alert_and_no_other(prometheus, warnings):
    for reason in ("completed", "signal", "error"):
        pushed(prometheus, reason, 6 * MINUTE).end(reason)
    pushed(prometheus, "killed", 6 * MINUTE)
    pushed(prometheus, "killed_saving", 6 * MINUTE).beat(phase="save", stop_reason="signal")
    pushed(prometheus, "restarted", 6 * MINUTE)
    pushed(prometheus, "restarted", 10)
    pushed(prometheus, "healthy", 10)
    pushed(prometheus, "stalled", 10, stalled=True)
    pushed(prometheus, "not_finite", 10, scalars={"loss": math.nan})
    done = time.time()
    eventually(lambda: prometheus.value(f"max(timestamp(trainmon:newest)) > {done + 2}"))
    found = [each["metric"] for each in prometheus.query("ALERTS")]
    assert sorted((labels["run"], labels["alertname"]) for labels in found) == [
        ("error", "TrainmonRunFailed"),
        ("killed", "TrainmonRunVanished"),
        ("killed_saving", "TrainmonRunVanished"),
        ("not_finite", "TrainmonLossNotFinite"),
        ("stalled", "TrainmonRunStalled"),
    ]
    assert in_fleet(prometheus, "killed", done) == ("silent", 1200, None)
    assert warnings() == []


def test_a_killed_run_pages_after_eight_minutes(tmp_path):
    sampler, values = Sampler(), defaultdict(list)
    for moment in range(0, MINUTE + TICK, TICK):
        for labels, value, _ in decode(sampler.sample(replace(HEALTHY, timestamp_seconds=moment))):
            pairs = ", ".join(f"{name}={json.dumps(text)}" for name, text in labels.items())
            values[f"{{{pairs}}}"].append(str(value))
    scenario = [{"series": series, "values": " ".join(each)} for series, each in values.items()]
    firing = 'group by (alertname) (ALERTS{alertstate="firing"})'
    checks = [
        gives(firing, 9 * MINUTE - TICK, {}),
        gives(firing, 9 * MINUTE + TICK, {'{alertname="TrainmonRunVanished"}': 1}),
    ]
    replay(tmp_path, scenario, promql_expr_test=checks)


def test_no_sample_is_refused_after_a_step_of_the_clock_or_beside_a_namesake(prometheus, warnings):
    first, second = pushed(prometheus, "gpt", 100), pushed(prometheus, "gpt", 99)
    for seconds in (5, 0, -3600, 5, 3610):
        second.beat(seconds, step=2)
        first.beat(seconds, step=1)
    second.end()
    first.end()
    counts = prometheus.query("count_over_time(trainmon_global_step[1h])")
    assert [each["value"][1] for each in counts] == ["7", "7"]
    assert warnings() == []


def test_a_real_run_that_restarts_at_once_shows_as_its_latest_process(prometheus, warnings):
    settings = {"push": prometheus.write_url, "serve": False}
    with Recorder("gpt", **settings) as first:
        first.step(loss=3.0)
    second = Recorder("gpt", **settings)
    second.load_state_dict(first.state_dict())
    with pytest.raises(ZeroDivisionError), second:  # noqa: PT012
        second.step(loss=2.0)
        raise ZeroDivisionError
    assert in_fleet(prometheus, "gpt", time.time() + 0.01) == ("error", 2, None)
    assert [text for text in warnings() if "push" in text] == []


def test_a_prometheus_without_its_receiver_gets_the_hint(tmp_path, warnings):
    with running_prometheus(configure(tmp_path)) as prometheus:
        pushed(prometheus, "gpt", 20).beat().end()
    [warning] = warnings()
    assert RECEIVE in warning
