import re
from itertools import product

import pytest

from tests.deploy.scenarios import MINUTE, TICK, gives, process, replay, switch
from tests.deploy.shipped import BOARDS, RULES, expressions, interpolate, panels, targets, variables
from tests.server.series import SERIES
from trainmon.core.status import PHASES, STOP_REASONS

SELECTOR = re.compile(r"\b(trainmon_\w+)(?:\{([^}]*)\})?")
# Lists of labels, and strings outside a selector: a state set's label is named like its metric.
NO_SERIES = re.compile(r'\b(by|on) \([^)]*\)|, "\w+"')

each_board = pytest.mark.parametrize("board", ["run", "fleet"])


def selectors(expression):
    return SELECTOR.findall(NO_SERIES.sub("", expression))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Prefer using dashboardv2")  # which older Grafanas can't read
def test_the_json_is_what_the_script_makes():
    pytest.importorskip("grafana_foundation_sdk", reason="needs Python 3.11")
    from grafana import generate

    stale = [path.name for path, text in generate.files().items() if path.read_text() != text]
    assert not stale, "run `make dashboards`"


@pytest.mark.parametrize("source", ["run", "fleet", "alerts"])
def test_queries_use_the_catalogue_as_it_is_meant(source):
    found = [rule["expr"] for rule in RULES] if source == "alerts" else expressions(source)
    assert found
    for expression in found:
        for name, matchers in selectors(expression):
            metric = SERIES[name]
            assert set(re.findall(r'(\w+)[=!~]+"', matchers)) <= {"run", *metric.labels}
            under_rate = len(re.findall(rf"(rate|increase)\({name}\b", expression))
            is_counter = metric.kind in ("counter", "histogram")
            assert under_rate == is_counter * expression.count(name), expression


@each_board
def test_every_series_is_narrowed_to_the_chosen_runs(board):
    # Grafana escapes a value for a regular expression only where several can be chosen.
    matcher = 'run=~"$run"' if variables(board)["run"]["multi"] else 'run="$run"'
    for expression in expressions(board):
        assert all(matcher in matchers for _, matchers in selectors(expression)), expression
        assert set(re.findall(r"\[(.*?)\]", expression)) <= {"$__rate_interval", "$__range"}
        assert "trainmon:" not in expression, "needs a recording rule"


@each_board
def test_every_panel_explains_itself_and_uses_the_chosen_data_source(board):
    assert BOARDS[board]["templating"]["list"][0]["name"] == "datasource"
    for panel in panels(board):
        assert panel["title"]
        assert panel["description"]
        assert panel["fieldConfig"]["defaults"]["unit"]
        for user in (panel, *panel["targets"]):
            assert user["datasource"] == {"type": "prometheus", "uid": "${datasource}"}


@each_board
def test_panels_have_their_own_ids_and_tile_the_grid(board):
    every = BOARDS[board]["panels"]
    assert len({panel["id"] for panel in every}) == len(every)
    cells = [
        cell
        for box in (panel["gridPos"] for panel in every)
        for cell in product(
            range(box["y"], box["y"] + box["h"]), range(box["x"], box["x"] + box["w"])
        )
    ]
    assert sorted(cells) == list(product(range(len(cells) // 24), range(24)))


def test_the_eta_has_a_band_from_its_low_end_to_its_high_end():
    [eta] = [panel for panel in panels("run") if panel["title"] == "ETA"]
    lines = {target["legendFormat"]: target["expr"] for target in eta["targets"]}
    [(top, bottom)] = [
        (override["matcher"]["options"], setting["value"])
        for override in eta["fieldConfig"]["overrides"]
        for setting in override["properties"]
        if setting["id"] == "custom.fillBelowTo"
    ]
    assert "trainmon_eta_high_seconds" in lines[top]
    assert "trainmon_eta_low_seconds" in lines[bottom]


def test_every_phase_and_stop_reason_has_a_word():
    [mapping] = panels("run")[0]["fieldConfig"]["defaults"]["mappings"]
    assert mapping["options"].keys() == {*PHASES, *STOP_REASONS, "ended", "save_failing", "silent"}


@pytest.mark.slow
@pytest.mark.parametrize(("board", "title"), [("run", "Phase"), ("fleet", "Runs")])
def test_the_phase_follows_a_run_through_a_kill_and_a_restart(board, title, tmp_path):
    first = process(
        end=4 * MINUTE,
        phase=switch(MINUTE, "startup", "compute"),
        finding=lambda t: {2: "save_failing", 3: "stalled"}.get(t // MINUTE, ""),
    )
    second = process(
        "node2",
        start=5 * MINUTE,
        end=6 * MINUTE + TICK,
        phase=switch(6 * MINUTE, "save", "ended"),
        stop_reason=switch(6 * MINUTE, None, "completed"),
    )
    states = {0: "startup", 1: "compute", 2: "save_failing", 3: "stalled", 4: "silent", 5: "save"}
    states |= {6: "completed", 30: "completed"}
    expression = interpolate(targets(board)[title, "A"]["expr"], "gpt")
    checks = [
        gives(expression, minute * MINUTE, {f'{{run="gpt", state="{state}"}}': 1})
        for minute, state in states.items()
    ]
    replay(tmp_path, first + second, rules=False, promql_expr_test=checks)


@pytest.mark.slow
def test_a_run_that_completes_with_a_divergence_stays_diverged(tmp_path):
    scenario = process(
        end=5 * MINUTE + TICK,
        finding=lambda t: "" if t // MINUTE in (0, 2) else "diverged",
        phase=switch(5 * MINUTE, "compute", "ended"),
        stop_reason=switch(5 * MINUTE, None, "completed"),
    )
    phase, onset, good = (
        interpolate(targets("run")[key]["expr"], "gpt")
        for key in [("Phase", "A"), ("Divergence", "A"), ("Divergence", "B")]
    )
    checks = []
    for minute, state in {0: "compute", 1: "diverged", 2: "compute", 30: "diverged"}.items():
        checks.append(gives(phase, minute * MINUTE, {f'{{run="gpt", state="{state}"}}': 1}))
        for query, step in (onset, 1_000_310), (good, 1_000_300):
            shown = {'{run="gpt"}': step} if state == "diverged" else {}
            checks.append(gives(query, minute * MINUTE, shown))
    replay(tmp_path, scenario, rules=False, promql_expr_test=checks)


@pytest.mark.slow
def test_the_stall_of_a_release_without_findings_still_shows(tmp_path):
    phase = interpolate(targets("run")["Phase", "A"]["expr"], "gpt")
    checks = [gives(phase, MINUTE, {'{run="gpt", state="stalled"}': 1})]
    replay(tmp_path, process(finding=None, stalled=1), rules=False, promql_expr_test=checks)


@pytest.mark.slow
def test_a_killed_run_still_shows_what_was_lost(tmp_path):
    scenario = process(end=MINUTE, unsaved_seconds=900) + process(
        "node2", start=2 * MINUTE, end=3 * MINUTE, unsaved_seconds=40
    )
    expression = interpolate(targets("run")["Unsaved work", "A"]["expr"], "gpt")
    checks = [gives(expression, 30 * MINUTE, {'{run="gpt"}': 40})]
    replay(tmp_path, scenario, rules=False, promql_expr_test=checks)
