"""Writes the dashboards' JSON. `make dashboards` runs it."""

from pathlib import Path

from grafana_foundation_sdk.builders.dashboard import Dashboard
from grafana_foundation_sdk.cog.encoder import JSONEncoder

from grafana import fleet, run

FOLDER = Path(__file__).with_name("dashboards")


def files() -> dict[Path, str]:
    return {FOLDER / "run.json": _json(run.build()), FOLDER / "fleet.json": _json(fleet.build())}


def _json(builder: Dashboard) -> str:
    board = builder.build()
    for number, panel in enumerate(board.panels, start=1):
        panel.id_val = number
    # The SDK has every link and annotation switch hidden away in a menu.
    for control in [*board.links, *(board.annotations.list_val or [])]:
        control.placement = None
    return JSONEncoder(sort_keys=True, indent=2).encode(board) + "\n"


if __name__ == "__main__":
    for path, text in files().items():
        path.write_text(text)
