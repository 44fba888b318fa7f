"""The Fleet dashboard: a row for each run."""

from string import ascii_uppercase

from grafana_foundation_sdk.builders import table
from grafana_foundation_sdk.builders.common import TableSortByFieldState
from grafana_foundation_sdk.builders.dashboard import Dashboard
from grafana_foundation_sdk.models.dashboard import DataTransformerConfig

from grafana import run
from grafana.frame import frame, label_variable
from grafana.panels import (
    COUNT,
    DURATION,
    FINISHES_IN_TIME,
    MOMENT,
    NUMBER,
    RATIO,
    SECONDS,
    STATES,
    fill,
    fixed,
    properties,
    table_query,
    words,
)
from grafana.queries import Runs

runs = Runs('run=~"$run"')

FIGURES = {
    "Progress": (runs.last("progress_ratio"), RATIO),
    "Step": (runs.last("global_step"), COUNT),
    "Loss": (runs.last("scalar", only='name="loss"'), NUMBER),
    "Step time": (runs.last("window_step_seconds", only='stat="mean"'), SECONDS),
    "Finishes": (runs.moment("eta_seconds"), MOMENT),
    "Deadline in": (runs.now("deadline_seconds"), DURATION),
    "In time": (runs.now("finishes_before_deadline"), NUMBER),
    "Unsaved work": (runs.last("unsaved_seconds"), DURATION),
    "Goodput": (runs.last("goodput_ratio"), RATIO),
    "Ranks": (runs.last("world_size"), COUNT),
    "Restarts": (runs.last("restarts"), COUNT),
}

_RUN_URL = (
    f"/d/{run.UID}?var-run=${{__value.raw:percentencode}}"
    "&${datasource:queryparam}&${__url_time_range}"
)
_COLORED = {"custom.cellOptions": {"type": "color-text"}}
_LOOKS = {
    "Run": {"links": [{"title": "Open this run", "url": _RUN_URL}]},
    "Phase": {"mappings": words(STATES), **_COLORED},
    "In time": {"mappings": words(FINISHES_IN_TIME), **_COLORED},
    "Progress": {
        "min": 0,
        "max": 1,
        "color": fixed("blue").build(),
        "custom.cellOptions": {"type": "gauge", "mode": "basic"},
    },
}


def build() -> Dashboard:
    return (
        frame("trainmon-fleet", "Fleet", "Every training run that was seen in the time range.")
        .with_variable(label_variable("run", "trainmon_run_info", "run", many=True))
        .with_panel(overview())
    )


def overview() -> table.Panel:
    expressions = [runs.state(), *(expression for expression, _ in FIGURES.values())]
    # Grafana names the value of each query after its letter. The first has only its label to show.
    values = {f"Value #{x}": title for x, title in zip(ascii_uppercase[1:], FIGURES, strict=False)}
    columns = {"run": "Run", "state": "Phase", **values}
    arrangement = {
        "excludeByName": {"Time": True, "Value #A": True},
        "indexByName": {field: index for index, field in enumerate(columns)},
        "renameByName": columns,
    }
    description = "A run that has gone keeps its last figures. Click a heading to sort."
    panel: table.Panel = (
        fill(table.Panel(), "Runs", description, NUMBER, *map(table_query, expressions))
        .with_transformation(DataTransformerConfig("merge", options={}))
        .with_transformation(DataTransformerConfig("organize", options=arrangement))
        .sort_by([TableSortByFieldState().display_name("Run")])
        .show_header(True)
        .min_width(90)
        .color_scheme(fixed("text"))
        .no_value("-")
        .span(24)
        .height(20)
    )
    for title, (_, unit) in FIGURES.items():
        panel.override_by_name(title, properties({"unit": unit}))
    for title, look in _LOOKS.items():
        panel.override_by_name(title, properties(look))
    return panel
