"""Scenarios, each the made-up series of a run, and `promtool test rules` to replay them."""

import json
import re
import subprocess

from tests.deploy.shipped import DEPLOY
from tests.support import program
from trainmon.core.status import FINDING_KINDS, PHASES, STOP_REASONS

TICK, MINUTE = 15, 60
LENGTH = 50 * MINUTE


def process(instance="node1", *, start=0, end=LENGTH, stale=True, missed=(), target="", **changes):
    """The series of a healthy process of the run "gpt", but for `changes`.

    Each value is a constant or a function of the time. Scrapes fail at the times in `missed`. If
    not `stale`, the series break off with no marker, as when Prometheus itself was down.
    """
    state = {
        "phase": "compute",
        "stop_reason": None,
        "stalled": 0,
        "finding": "",  # None is a release without findings
        "loss": 2.5,
        "grad_norm": 1,
        "tokens_per_second": 1000,
        "step_seconds": 1,
        "data_seconds": lambda t: 0.1 * t,
        "lag_seconds": 0.01,
        "unsaved_seconds": lambda t: t % 300,
        "saves": lambda t: t // 300,
        "failures": 0,
        "in_time": 1,
        "run": "gpt",
        "run_id": "a",
    }
    assert changes.keys() <= state.keys()
    state |= changes

    def at(name):
        return state[name] if callable(state[name]) else lambda t: state[name]

    def state_set(name, states):
        return {
            (name, f'trainmon_{name}="{each}"'): lambda t, each=each: int(at(name)(t) == each)
            for each in states
        }

    def is_open(kind):
        return lambda t: None if at("finding")(t) is None else int(at("finding")(t) == kind)

    series = {
        ("start_timestamp_seconds", ""): lambda t: start,
        ("run_info", f'run_id="{state["run_id"]}", host="{instance}"'): lambda t: 1,
        **state_set("phase", (*PHASES, "ended")),
        **state_set("stop_reason", STOP_REASONS),
        ("stalled", ""): at("stalled"),
        **{("finding", f'kind="{kind}"'): is_open(kind) for kind in FINDING_KINDS},
        ("finding_since_step", 'kind="diverged"'): lambda t: (
            1_000_310 if is_open("diverged")(t) else None
        ),
        ("last_good_checkpoint_step", ""): lambda t: 1_000_300,
        ("scalar", 'name="train/Loss"'): at("loss"),
        ("scalar", 'name="grad_norm"'): at("grad_norm"),
        ("tokens_per_second", ""): at("tokens_per_second"),
        ("window_step_seconds", 'stat="mean"'): at("step_seconds"),
        ("phase_seconds_total", 'phase="data"'): at("data_seconds"),
        ("phase_seconds_total", 'phase="compute"'): lambda t: t - at("data_seconds")(t),
        ("slowest_rank_info", 'rank="3", host="node9"'): lambda t: 1,
        ("slowest_rank_lag_seconds", ""): at("lag_seconds"),
        ("unsaved_seconds", ""): at("unsaved_seconds"),
        ("save_interval_seconds", ""): lambda t: 300,
        ("checkpoints_total", 'trigger="time"'): at("saves"),
        ("checkpoints_total", 'trigger="retry"'): lambda t: 0,
        ("checkpoint_failures_total", ""): at("failures"),
        ("finishes_before_deadline", ""): at("in_time"),
    }

    def sample(value, t):
        if t in missed or (t == end and stale):
            return "stale"
        return value(t) if start <= t < end and value(t) is not None else "_"

    own = [f'run="{state["run"]}", job="trainmon", instance="{instance}"', target]
    return [
        _series(f"trainmon_{name}", [*own, labels], lambda t, value=value: sample(value, t))
        for (name, labels), value in series.items()
    ]


def down(start, end=LENGTH, instance="node1"):
    """A target that Prometheus still knows, and whose scrapes fail."""
    labels = [f'job="trainmon", instance="{instance}"']
    return [
        _series("up", labels, lambda t: 0 if start <= t < end else "stale" if t == end else "_")
    ]


def switch(moment, before, after):
    return lambda t: before if t < moment else after


def _series(name, labels, value):
    return {
        "series": f"{name}{{{', '.join(filter(None, labels))}}}",
        "values": " ".join(str(value(t)) for t in range(0, LENGTH, TICK)),
    }


def side_by_side(scenarios):
    """All in one, since promtool is slow. Each gives its name to its run and its scrape job."""
    values = {}
    for name, scenario in scenarios.items():
        for each in scenario:
            series = re.sub(r'(run="gpt|job="trainmon)"', rf'\1 ({name})"', each["series"])
            later = each["values"].split()
            earlier = values.get(series, later)  # from another process at the same address
            values[series] = [a if b == "_" else b for a, b in zip(earlier, later, strict=True)]
    return [{"series": series, "values": " ".join(each)} for series, each in values.items()]


def replay(folder, scenario, *, rules=True, **checks):
    cases = {
        "rule_files": [str(DEPLOY / "alerts.yml")] if rules else [],
        "evaluation_interval": f"{TICK}s",
        "tests": [{"interval": f"{TICK}s", "input_series": scenario, **checks}],
    }
    (folder / "cases.yml").write_text(json.dumps(cases))
    command = [program("promtool"), "test", "rules", folder / "cases.yml"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def gives(expression, moment, samples):
    """A check that `expression` gives exactly these values, by their labels."""
    expected = [{"labels": labels, "value": value} for labels, value in samples.items()]
    return {"expr": expression, "eval_time": f"{moment}s", "exp_samples": expected}
