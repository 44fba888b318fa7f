"""`trainmon status` and `list`, kept apart to run without Typer, and with --json without Rich."""

import json
from typing import Any

from trainmon.core.intervals import plural
from trainmon.runs.account import all_runs, latest_of_each_name
from trainmon.runs.find import find_run
from trainmon.runs.observation import Observation
from trainmon.runtime.directory.layout import RunDirectory
from trainmon.runtime.terminal.text import printable


def show_status(run: str | None, as_json: bool) -> None:
    seen = find_run(run, or_latest=True).observe()
    if as_json:
        print(json.dumps(run_json(seen)))
    else:
        from trainmon.cli import views

        views.show(views.status_card(seen))


def show_list(with_earlier: bool, as_json: bool) -> None:
    directory = RunDirectory()
    directory.prune()
    every_run = all_runs()
    runs = every_run if with_earlier else latest_of_each_name(every_run)
    if as_json:
        print(json.dumps([run_json(seen) for seen in runs]))
    elif runs:
        from trainmon.cli import run_table, views

        views.show(run_table.run_table(runs, with_ids=with_earlier))
        if earlier := len(every_run) - len(runs):
            print(f"\n{plural(earlier, 'earlier run')} of these names: see `trainmon list --all`")
    else:
        print(printable(f"no runs in {directory.path}"))


def run_json(seen: Observation) -> dict[str, Any]:
    """With how it was started, which the owner of the run directory may know."""
    attempt = seen.history and seen.history.latest
    return seen.to_json() | {
        key: getattr(attempt, key, None) for key in ("command", "working_directory", "git_commit")
    }
