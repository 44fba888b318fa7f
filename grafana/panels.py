"""The kinds of panel that the dashboards use, in one style."""

from collections.abc import Mapping
from string import ascii_uppercase
from typing import Any

from grafana_foundation_sdk.builders import (
    common,
    dashboard,
    heatmap,
    prometheus,
    stat,
    statetimeline,
    timeseries,
)
from grafana_foundation_sdk.models import common as style
from grafana_foundation_sdk.models import dashboard as model
from grafana_foundation_sdk.models.heatmap import HeatmapColorMode
from grafana_foundation_sdk.models.prometheus import PromQueryFormat

DATASOURCE = style.DataSourceRef(type_val="prometheus", uid="${datasource}")

# Grafana's names for units.
COUNT, NUMBER, RATIO, SECONDS, BYTES = "locale", "none", "percentunit", "s", "bytes"
WATTS, CELSIUS = "watt", "celsius"
DURATION, MOMENT, TEXT = "dtdhms", "dateTimeAsLocalNoDateIfToday", "string"

# The values of the label `state`, in the words of the live page.
STATES = {
    "startup": ("Starting", "blue"),
    "data": ("Training", "green"),
    "compute": ("Training", "green"),
    "other": ("Training", "green"),
    "evaluate": ("Evaluating", "green"),
    "save": ("Saving", "green"),
    "completed": ("Completed", "blue"),
    "requested": ("Stopped", "blue"),
    "ended": ("Ended", "blue"),
    "data_exhausted": ("Out of data", "orange"),
    "time_limit": ("Out of time", "orange"),
    "signal": ("Interrupted", "orange"),
    "silent": ("Not reporting", "orange"),
    "stalled": ("Stalled", "red"),
    "diverged": ("Diverged", "red"),
    "save_failing": ("Save failing", "red"),
    "error": ("Failed", "red"),
}
IS_OPEN = {"1": ("Open", "red"), "0": ("Fine", "transparent")}
FINISHES_IN_TIME = {"1": ("Yes", "green"), "0": ("At risk", "orange")}


def words(meanings: Mapping[str, tuple[str, str]]) -> list[model.ValueMap]:
    """Shows each value as a word and a colour."""
    results = {value: model.ValueMappingResult(*shown) for value, shown in meanings.items()}
    return [model.ValueMap(results)]


def fixed(color: str) -> dashboard.FieldColor:
    return dashboard.FieldColor().mode(model.FieldColorModeId.FIXED).fixed_color(color)


def properties(values: Mapping[str, Any]) -> list[model.DynamicConfigValue]:
    return [model.DynamicConfigValue(name, value) for name, value in values.items()]


def query(expression: str, legend: str = "") -> prometheus.Dataquery:
    return prometheus.Dataquery().datasource(DATASOURCE).expr(expression).legend_format(legend)


def table_query(expression: str) -> prometheus.Dataquery:
    return query(expression).instant().format(PromQueryFormat.TABLE)


def fill(panel: Any, title: str, description: str, unit: str, *queries: Any) -> Any:
    targets = [each.ref_id(letter) for each, letter in zip(queries, ascii_uppercase, strict=False)]
    panel.title(title).description(description).unit(unit)
    return panel.datasource(DATASOURCE).targets(targets).span(8).height(8)


def figure(title: str, description: str, unit: str, lines: Mapping[str, str]) -> stat.Panel:
    """The present value of each query, by its legend."""
    queries = (query(expression, legend).instant() for legend, expression in lines.items())
    return _plain(fill(stat.Panel(), title, description, unit, *queries))


def state(title: str, description: str, expression: str) -> stat.Panel:
    return (
        _plain(fill(stat.Panel(), title, description, TEXT, table_query(expression)))
        .reduce_options(common.ReduceDataOptions().calcs(["lastNotNull"]).fields("/^state$/"))
        .mappings(words(STATES))
        .color_mode(style.BigValueColorMode.BACKGROUND)
    )


def _plain(panel: stat.Panel) -> stat.Panel:
    return (
        panel.reduce_options(common.ReduceDataOptions().calcs(["lastNotNull"]))
        .graph_mode(style.BigValueGraphMode.NONE)
        .color_scheme(fixed("text"))  # by default, Grafana turns any value over 80 red
        .no_value("-")
        .span(4)
    )


def chart(title: str, description: str, unit: str, lines: Mapping[str, str]) -> timeseries.Panel:
    """A line for each series, by its legend."""
    queries = (query(expression, legend).range() for legend, expression in lines.items())
    legend = (
        common.VizLegendOptions()
        .show_legend(True)
        .display_mode(style.LegendDisplayMode.LIST)
        .placement(style.LegendPlacement.BOTTOM)
    )
    return (
        fill(timeseries.Panel(), title, description, unit, *queries)
        .legend(legend)
        .tooltip(common.VizTooltipOptions().mode(style.TooltipDisplayMode.MULTI))
        .color_scheme(dashboard.FieldColor().mode(model.FieldColorModeId.PALETTE_CLASSIC))
        .line_width(2)
        .show_points(style.VisibilityMode.NEVER)
    )


def stacked(panel: timeseries.Panel) -> timeseries.Panel:
    stacking = common.StackingConfig().mode(style.StackingMode.NORMAL)
    return panel.stacking(stacking).fill_opacity(70).line_width(0)


def banded(panel: timeseries.Panel, low: str, high: str) -> timeseries.Panel:
    """Shows the lines with these two legends as the edges of a band."""
    edge = {"custom.lineWidth": 0}
    band = {"custom.fillBelowTo": low, "custom.fillOpacity": 20}
    return (
        panel.color_scheme(fixed("blue"))
        .override_by_name(low, properties(edge))
        .override_by_name(high, properties(edge | band))
    )


def lanes(title: str, description: str, legend: str, expression: str) -> statetimeline.Panel:
    """A lane for each series, coloured while its value is 1."""
    return (
        fill(statetimeline.Panel(), title, description, NUMBER, query(expression, legend).range())
        .mappings(words(IS_OPEN))
        .color_scheme(fixed("transparent"))
        .show_value(style.VisibilityMode.NEVER)
        .legend(common.VizLegendOptions().show_legend(False))
    )


def heat_map(title: str, description: str, unit: str, buckets: str) -> heatmap.Panel:
    target = query(buckets, "{{le}}").range().format(PromQueryFormat.HEATMAP)
    colors = heatmap.HeatmapColorOptions().mode(HeatmapColorMode.SCHEME).scheme("Blues").steps(64)
    return (
        fill(heatmap.Panel(), title, description, NUMBER, target)
        .calculate(False)
        .color(colors)
        .y_axis(heatmap.YAxisConfig().unit(unit).axis_placement(style.AxisPlacement.LEFT))
        .filter_values(heatmap.FilterValueRange().le(1e-9))
        .tooltip(heatmap.HeatmapTooltip().mode(style.TooltipDisplayMode.SINGLE))
        .max_data_points(100)
    )
