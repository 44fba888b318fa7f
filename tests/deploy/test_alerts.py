import re
import subprocess
from contextlib import suppress
from typing import NamedTuple

import httpx
import pytest

from tests.deploy.scenarios import MINUTE, TICK, down, gives, process, replay, side_by_side, switch
from tests.deploy.shipped import ALERTS, DEPLOY, read_yaml
from tests.deploy.test_live_stack import alertmanager, webhook
from tests.support import ROOT, eventually, program

pytestmark = pytest.mark.slow

T = 24 * MINUTE  # when the trouble begins
LATER = T + 20 * MINUTE  # when the summaries are read
POD = 'pod="gpt-x7k2p"'


def ever_fired(matcher=""):
    alerts = f'ALERTS{{alertstate="firing", {matcher}}}'
    return f"group by (run, alertname) (count_over_time({alerts}[1h]))"


class Case(NamedTuple):
    alert: str
    scenario: list
    delay: int
    summary: str
    labels: dict = {}  # noqa: RUF012


def vanished(scenario):
    return Case("RunVanished", scenario, 3 * MINUTE, "gpt stopped answering without having ended")


def not_finite(value):
    scenario = process(loss=switch(T, 2.5, value))
    summary = "train/Loss of gpt is not finite"
    return Case("LossNotFinite", scenario, MINUTE, summary, {"name": "train/Loss"})


def diverged(scenario):
    return Case("RunDiverged", scenario, 30, "gpt diverged at step 1000310")


def ends(reason, **details):
    phase, why = switch(T, "compute", "ended"), switch(T, None, reason)
    return process(end=T + TICK, phase=phase, stop_reason=why, **details)


def slower(scenario):
    return Case("ThroughputDropped", scenario, 15 * MINUTE, "gpt is at 62.5% of its usual speed")


def full_disk(finding, delay):
    saves, failures = switch(T - MINUTE, 0, 1), lambda t: max(0, (t - T) // 300 + 1)
    scenario = process(saves=saves, failures=failures, finding=finding)
    return Case("SavesFailing", scenario, delay, "gpt can't save")


TROUBLE = {
    "stalled": Case(
        "RunStalled",
        process(stalled=switch(T, 0, 1)),
        15,
        "gpt makes no progress in the phase compute",
        {"trainmon_phase": "compute"},
    ),
    "the last save never ends": Case(
        "RunStalled",
        process(phase="save", stop_reason="signal", stalled=switch(T, 0, 1)),
        15,
        "gpt makes no progress in the phase save",
        {"trainmon_phase": "save"},
    ),
    "killed": vanished(process(end=T) + down(T)),
    "killed in its last save": vanished(
        process(end=T, phase="save", stop_reason="signal") + down(T)
    ),
    "a pod is killed": vanished(process(end=T, target=POD)),
    "killed after a preemption and a resume": vanished(
        process("node0", end=T // 3, stop_reason=switch(T // 4, None, "signal"))
        + process(start=T // 2, end=T)
        + down(T)
    ),
    "an exception": Case(
        "RunFailed",
        process(end=T + TICK, stop_reason=switch(T, None, "error")),
        0,
        "gpt failed: error",
        {"trainmon_stop_reason": "error"},
    ),
    "blown up": diverged(process(finding=switch(T, "", "diverged"))),
    "stopped for a divergence": diverged(ends("diverged", finding=switch(T, "", "diverged"))),
    "completed with a divergence": diverged(ends("completed", finding=switch(T, "", "diverged"))),
    "stopped for a divergence that is no longer open": Case(
        "RunFailed",
        ends("diverged"),
        0,
        "gpt failed: diverged",
        {"trainmon_stop_reason": "diverged"},
    ),
    "NaN": not_finite("NaN"),
    "infinity": not_finite("Inf"),
    "a full disk": full_disk(switch(T, "", "save_failing"), 5 * MINUTE),
    # The window has to lose the last good save, a minute before T, before the five minutes begin.
    "a full disk, under a release without findings": full_disk(None, 14 * MINUTE),
    # Twice the interval and a minute is 11 minutes.
    "no saves": Case(
        "CheckpointOverdue",
        process(unsaved_seconds=lambda t: max(0, t - T)),
        16 * MINUTE + TICK,
        "A crash would cost gpt 20m 0s of work",
    ),
    "slower": slower(process(tokens_per_second=switch(T, 1000, 625))),
    "slower, with no counts": slower(
        process(tokens_per_second=None, step_seconds=switch(T, 1, 1.6))
    ),
    "slower after a restart": slower(
        process(end=T, stale=False) + process("node2", start=T, tokens_per_second=625)
    ),
    # The mean over five minutes passes 30% after 164 s.
    "starved": Case(
        "StarvedOfData",
        process(data_seconds=lambda t: 0.55 * max(0, t - T), finding=switch(T, "", "input_bound")),
        17 * MINUTE + 45,
        "gpt waits for data 55% of each step",
    ),
    "starved, in a release without findings": Case(
        "StarvedOfData",
        process(data_seconds=lambda t: 0.55 * max(0, t - T), finding=None),
        17 * MINUTE + 45,
        "gpt waits for data 55% of each step",
    ),
    "a straggler, and scrapes that fail": Case(
        "Straggler",
        process(lag_seconds=switch(T, 0.19, 0.21), missed={T + 5 * MINUTE, T + 10 * MINUTE}),
        15 * MINUTE,
        "Rank 3 on node9 holds up gpt",
        {"rank": "3", "host": "node9"},
    ),
    "too late": Case(
        "WillMissDeadline",
        process(in_time=switch(T, 1, 0)),
        15 * MINUTE,
        "gpt may not finish before its deadline",
    ),
}


ORDERLY = ("completed", "data_exhausted", "requested", "time_limit", "signal")
NO_TROUBLE = {
    "healthy": process(),
    "the host waits for data while the GPU is busy": process(data_seconds=lambda t: 0.9 * t),
    **{f"{reason}, and its target stays": ends(reason) + down(T + TICK) for reason in ORDERLY},
    "preempted between two scrapes, and queued": process(end=T),
    "the same, and a network file system shows the target for another minute": (
        process(end=T) + down(T, T + MINUTE + TICK)
    ),
    "a pod is preempted, and pending": ends("signal", target=POD),
    "completed at a NaN, and the series linger": ends(
        "completed", loss=switch(T, 1, "NaN"), stale=False
    ),
    "preempted, and another run has died at its address": (
        process(end=T)
        + process(run="next", start=T, end=T + 5 * MINUTE, phase="ended", stop_reason="requested")
        + down(T + 5 * MINUTE)
    ),
    "killed, and back on another host": (
        process(end=T) + down(T) + process("node2", start=T + 2 * MINUTE)
    ),
    "restarted, while the sick series linger": (
        process(end=T, stale=False, stalled=switch(T - TICK, 0, 1), loss=switch(T - TICK, 1, "NaN"))
        + process("node2", start=T)
    ),
    "the GIL is held for two minutes": (
        process(missed=range(T, T + 2 * MINUTE)) + down(T, T + 2 * MINUTE)
    ),
    "one scrape sees a stall": process(stalled=lambda t: int(t == T)),
    "a rollback mends a divergence": process(
        finding=lambda t: "diverged" if T <= t <= T + TICK else ""
    ),
    "an infinite gradient norm": process(grad_norm="Inf"),
    "a failed save whose retry works": process(
        failures=switch(T, 0, 1), saves=switch(T + TICK, 0, 1)
    ),
    "a slower run takes the name": (
        process(end=T) + process(start=T + MINUTE, run_id="b", tokens_per_second=100)
    ),
}


def test_each_alert_fires_on_time_and_alone(tmp_path):
    timing, notices = [], {name: [] for name in ALERTS}
    for title, case in TROUBLE.items():
        run, name = f"gpt ({title})", f"Trainmon{case.alert}"
        timing += [
            gives(ever_fired(f'run="{run}"'), moment, fired)
            for moment, fired in (
                (T + case.delay - TICK, {}),
                (T + case.delay, {f'{{run="{run}", alertname="{name}"}}': 1}),
            )
        ]
        summary = {"summary": case.summary.replace("gpt", run)}
        notices[name].append(
            {
                "exp_labels": {"run": run, **ALERTS[name]["labels"], **case.labels},
                "exp_annotations": ALERTS[name]["annotations"] | summary,
            }
        )
    replay(
        tmp_path,
        side_by_side({title: case.scenario for title, case in TROUBLE.items()}),
        promql_expr_test=timing,
        alert_rule_test=[
            {"alertname": name, "eval_time": f"{LATER}s", "exp_alerts": alerts}
            for name, alerts in notices.items()
        ],
    )


def test_nothing_else_fires(tmp_path):
    runs = "count(group by (run) (last_over_time(trainmon:newest{run!='next'}[1h])))"
    checks = [gives(ever_fired(), LATER, {}), gives(runs, LATER, {"{}": len(NO_TROUBLE)})]
    replay(tmp_path, side_by_side(NO_TROUBLE), promql_expr_test=checks)


@pytest.mark.parametrize("fate", [{"stop_reason": "error"}, {"finding": "diverged"}])
def test_a_restart_clears_a_failure(tmp_path, fate):
    failed = process(end=MINUTE, **fate)
    firing, restart = 'count(ALERTS{alertstate="firing"})', 5 * MINUTE
    checks = [gives(firing, restart - TICK, {"{}": 1}), gives(firing, restart, {})]
    replay(tmp_path, failed + process("node2", start=restart), promql_expr_test=checks)


def test_every_alert_has_cases_and_a_runbook_entry():
    entries = re.findall(r"^## (Trainmon\w+)$", (ROOT / "docs/runbook.md").read_text(), re.M)
    assert set(ALERTS) == set(entries) == {f"Trainmon{case.alert}" for case in TROUBLE.values()}
    for name, rule in ALERTS.items():
        assert rule["annotations"]["runbook"] == f"docs/runbook.md#{name.lower()}"


@pytest.mark.parametrize(
    ("severity", "receiver"), [("critical", "page"), ("warning", "notify"), ("info", "notify")]
)
def test_only_critical_alerts_page(severity, receiver):
    config = f"--config.file={DEPLOY / 'alertmanager.yml'}"
    command = [program("amtool"), "config", "routes", "test", config, f"severity={severity}"]
    assert subprocess.check_output(command, text=True).strip() == receiver


def test_a_divergence_holds_back_the_page_for_its_own_nan(tmp_path):
    raised = [("gpt", "RunDiverged"), ("gpt", "LossNotFinite"), ("bert", "LossNotFinite")]
    alerts = [
        {"labels": {"run": run, "alertname": f"Trainmon{name}", "severity": "critical"}}
        for run, name in raised
    ]
    with webhook() as (hook, paged), alertmanager(tmp_path, hook) as address:

        def post():
            with suppress(httpx.TransportError):
                url = f"http://{address}/api/v2/alerts"
                return httpx.post(url, json=alerts, trust_env=False).is_success

        eventually(post)
        eventually(lambda: len(paged) >= 2)
        held = httpx.get(f"http://{address}/api/v2/alerts?active=false", trust_env=False).json()
    assert [alert["labels"] for alert in held] == [alerts[1]["labels"]]
    assert sorted(alert["labels"]["run"] for alert in paged) == ["bert", "gpt"]


def test_kubernetes_has_the_same_rules():
    same = read_yaml("deploy/kubernetes/rules.yaml")["spec"] == read_yaml("deploy/alerts.yml")
    assert same, "run `make deploy/kubernetes/rules.yaml`"
