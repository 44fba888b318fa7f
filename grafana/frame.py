"""What both dashboards have around their panels."""

from grafana_foundation_sdk.builders.dashboard import (
    Dashboard,
    DashboardLink,
    DatasourceVariable,
    QueryVariable,
)
from grafana_foundation_sdk.models import dashboard as model

from grafana.panels import DATASOURCE


def frame(uid: str, title: str, description: str) -> Dashboard:
    siblings = DashboardLink("trainmon").type(model.DashboardLinkType.DASHBOARDS).tags(["trainmon"])
    return (
        Dashboard(f"trainmon / {title}")
        .uid(uid)
        .description(description)
        .tags(["trainmon"])
        .time("now-1h", "now")
        .refresh("10s")
        .tooltip(model.DashboardCursorSync.CROSSHAIR)
        .link(siblings.keep_time(True))
        .with_variable(DatasourceVariable("datasource").label("Data source").type("prometheus"))
    )


def label_variable(name: str, series: str, label: str, *, many: bool = False) -> QueryVariable:
    variable = (
        QueryVariable(name)
        .label(name.capitalize())
        .datasource(DATASOURCE)
        .query(f"label_values({series}, {label})")
        .refresh(model.VariableRefresh.ON_TIME_RANGE_CHANGED)
        .sort(model.VariableSort.ALPHABETICAL_ASC)
    )
    if many:
        everything = model.VariableOption(selected=True, text="All", value="$__all")
        variable.multi(True).include_all(True).all_value(".+").current(everything)
    return variable
