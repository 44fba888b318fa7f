"""`trainmon status`, kept apart so that it can run without Typer, and with --json without Rich."""

import json

from trainmon.runs.find import find_run


def show_status(run: str | None, as_json: bool) -> None:
    seen = find_run(run, or_latest=True).observe()
    if as_json:
        print(json.dumps(seen.to_json()))
    else:
        from trainmon.cli import views

        views.show(views.status_card(seen))
