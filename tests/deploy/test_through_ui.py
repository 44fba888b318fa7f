"""The shipped alerts and dashboards on the one /metrics of `trainmon ui`."""

import json
import shutil
import time
from collections import defaultdict
from dataclasses import replace

import pytest

from tests.deploy.scenarios import MINUTE, TICK, gives, replay
from tests.deploy.shipped import DEPLOY, answers, read_yaml
from tests.prometheus import running_prometheus
from tests.runs import age, change_owner
from tests.server.fake_run import FULL, FakeRun
from tests.server.findings import DIVERGED, NAN_SINCE_310
from tests.support import eventually
from tests.ui.support import Published
from trainmon.runtime.directory.layout import RunDirectory
from trainmon.ui.metrics import AllMetrics
from trainmon.ui.service import DEFAULT_PORT, serving

pytestmark = pytest.mark.slow

T, LENGTH = 2 * MINUTE, 12 * MINUTE  # the trouble begins at T
FIRING = 'group by (run, alertname) (ALERTS{alertstate="firing"})'
EVER_FIRED = 'group by (run, alertname) (count_over_time(ALERTS{alertstate="firing"}[1h]))'


def scraped(clock, script, down=()):
    """Plays `script`, the deeds by their time, and gives the series that Prometheus would store.

    The ui does not run at the times in `down`, and starts afresh after them.
    """
    source, values = AllMetrics(RunDirectory(), clock), defaultdict(dict)
    for moment in range(0, LENGTH, TICK):
        clock.now = moment
        script.get(moment, lambda: None)()
        if moment in down:
            source = AllMetrics(RunDirectory(), clock)
        families = [] if moment in down else source.scrape(by_prometheus=True).collect()
        samples = [sample[:3] for family in families for sample in family.samples]
        for name, labels, value in [*samples, ("up", {}, int(moment not in down))]:
            labels = labels | {"job": "trainmon", "instance": "ui"}
            series = f"{name}{{{', '.join(f'{k}={json.dumps(v)}' for k, v in labels.items())}}}"
            values[series][moment] = str(value).replace("nan", "NaN")

    def at(known, moment):
        return known.get(moment, "stale" if moment - TICK in known else "_")

    return [
        {"series": series, "values": " ".join(at(known, t) for t in range(0, LENGTH, TICK))}
        for series, known in values.items()
        if "_bucket{" not in series
    ]


def alerts(**runs):
    return {f'{{run="{run}", alertname="Trainmon{name}"}}': 1 for run, name in runs.items()}


def test_each_fate_raises_its_own_alert_and_no_other(tmp_path, clock):
    orderly = ("completed", "data_exhausted", "requested", "time_limit", "signal")
    fates = {
        "healthy": lambda run: None,
        **{reason: lambda run, reason=reason: run.end(reason) for reason in orderly},
        "failed": lambda run: run.end("error"),
        "aborted": lambda run: run.end("stalled"),
        "killed": Published.kill,
        "killed_saving": lambda run: run.change(phase="save", stop_reason="signal").kill(),
        "frozen": lambda run: age(run.folder.path, 61),
        "cut_off": lambda run: (change_owner(run.folder.path, host="n7"), age(run.folder.path, 61)),
        "stalled": lambda run: run.change(stalled=True),
        "nan": lambda run: run.change(scalars={"loss": float("nan")}),
        "diverged": lambda run: run.end("diverged", **DIVERGED),
    }
    runs = {name: Published(name) for name in fates}
    scenario = scraped(clock, {T: lambda: [fate(runs[name]) for name, fate in fates.items()]})
    at_once = alerts(failed="RunFailed", aborted="RunFailed")
    soon = at_once | alerts(stalled="RunStalled", nan="LossNotFinite", diverged="RunDiverged")
    gone = dict.fromkeys(("killed", "killed_saving", "frozen", "cut_off"), "RunVanished")
    checks = [
        gives(FIRING, T - TICK, {}),
        gives(FIRING, T, at_once),
        gives(FIRING, T + 3 * MINUTE - TICK, soon),
        gives(FIRING, T + 3 * MINUTE, soon | alerts(**gone)),
        gives(FIRING, LENGTH - TICK, soon | alerts(**gone)),
        gives(EVER_FIRED, LENGTH - TICK, soon | alerts(**gone)),
    ]
    replay(tmp_path, scenario, promql_expr_test=checks)


def test_a_name_that_is_used_again_speaks_of_its_latest_process(tmp_path, clock):
    names = ("failed_first", "killed_first", "killed_second", "failed_second")
    runs = {name: Published(name) for name in names}

    def end_the_first():
        runs["failed_first"].end("error")
        runs["killed_first"].kill()
        runs["killed_second"].end()
        runs["failed_second"].end()

    script = {
        T: end_the_first,
        T + MINUTE: lambda: runs.update({name: Published(name) for name in names}),
        T + 2 * MINUTE: lambda: (runs["killed_second"].kill(), runs["failed_second"].end("error")),
    }
    lasting = alerts(killed_second="RunVanished", failed_second="RunFailed")
    checks = [
        gives(FIRING, T + MINUTE, {}),
        gives(FIRING, LENGTH - TICK, lasting),
        gives(EVER_FIRED, LENGTH - TICK, lasting | alerts(failed_first="RunFailed")),
    ]
    replay(tmp_path, scraped(clock, script), promql_expr_test=checks)


def test_a_ui_that_was_down_makes_up_for_the_ends_that_it_missed(tmp_path, clock):
    runs = {name: Published(name) for name in ("healthy", "completed", "failed")}
    script = {T + TICK: lambda: (runs["completed"].end(), runs["failed"].end("error"))}
    back = T + 5 * MINUTE
    checks = [
        gives(FIRING, back - TICK, alerts(**dict.fromkeys(runs, "RunVanished"))),
        gives(FIRING, back, alerts(failed="RunFailed")),
        gives(FIRING, LENGTH - TICK, alerts(failed="RunFailed")),
    ]
    replay(tmp_path, scraped(clock, script, down=range(T, back, TICK)), promql_expr_test=checks)


@pytest.fixture
def configure(tmp_path):
    """As shipped, but for the port and a quicker pace. It may scrape a run's own server too."""

    def write(ui, *direct):
        config = read_yaml("deploy/prometheus-ui.yml")
        config["global"] = {"scrape_interval": "1s", "evaluation_interval": "1s"}
        del config["alerting"]
        [static] = config["scrape_configs"][0]["static_configs"]
        assert static["targets"] == [f"127.0.0.1:{DEFAULT_PORT}"]
        static["targets"] = [url.removeprefix("http://") for url in (ui.url, *direct)]
        shutil.copy(DEPLOY / "alerts.yml", tmp_path)
        (tmp_path / "prometheus.yml").write_text(json.dumps(config))
        return tmp_path / "prometheus.yml"

    return write


def test_every_query_of_the_dashboards_answers_as_for_a_runs_own_server(configure):
    status = replace(FULL, scalars={"loss": 2.5, "lr": 0.1}, findings=(NAN_SINCE_310,))
    Published("relayed", status)
    Published("neighbour", status, step=5, stalled=True)
    with (
        serving(port=0) as ui,
        FakeRun(replace(status, name="direct")).server() as direct,
        running_prometheus(configure(ui, direct.url)) as prometheus,
    ):
        eventually(lambda: prometheus.value("count(count_over_time(up[1m]) > 3)") == 2)
        moment = time.time() - 1.5  # by when the scrapes under way have ended
        direct = answers(prometheus, "direct", moment)
        assert answers(prometheus, "relayed", moment) == direct
        assert [query for query in direct if not direct[query] and "ALERTS" not in query] == []


def test_a_real_prometheus_tells_the_fates_apart(configure):
    runs = {name: Published(name) for name in ("healthy", "completed", "failed", "killed")}
    with serving(port=0) as ui, running_prometheus(configure(ui)) as prometheus:

        def raised():
            found = [each["metric"] for each in prometheus.query("ALERTS")]
            return {labels["run"]: labels["alertname"] for labels in found}

        eventually(lambda: prometheus.value("count(trainmon:live)") == len(runs))
        runs["completed"].end()
        runs["failed"].end("error")
        runs["killed"].kill()
        eventually(lambda: len(raised()) > 1)
        assert raised() == {"failed": "TrainmonRunFailed", "killed": "TrainmonRunVanished"}
