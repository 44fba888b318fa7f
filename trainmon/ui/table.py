"""The table of runs, a page at a time, so that an answer does not grow with the run directory."""

import json
import math
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from trainmon.runs.account import Account, short_ids
from trainmon.runs.observation import Observation
from trainmon.runtime.directory.layout import RunDirectory, RunState

ROWS = 50

_SHORTEST_ID = 4
# Where the page's word for an end is not the command's.
_BADGES = {
    "completed": "completed",
    "data_exhausted": "out of data",
    "time_limit": "out of time",
    "signal": "interrupted",
    "stalled": "aborted",
}


class Table:
    def __init__(self, directory: RunDirectory) -> None:
        self._directory, self._account = directory, Account()

    def page(self, search: str, number: int, chosen: Sequence[str]) -> dict[str, Any]:
        """The runs that have every word of `search`, and apart from them the `chosen`, by key."""
        runs, words = self._account.runs(), search.casefold().split()
        found = [run for run in runs if _has_all(run, words)] if words else runs
        pages = max(1, math.ceil(len(found) / ROWS))
        number = min(number, pages)
        ids = dict(zip((run.key for run in runs), short_ids(runs), strict=True))
        return {
            "directory": str(self._directory.path),
            "total": len(runs),
            "live": sum(_state(run) == "live" for run in runs),
            "found": len(found),
            "page": number,
            "pages": pages,
            "runs": _rows(found[(number - 1) * ROWS :][:ROWS], ids),
            "chosen": _rows([run for run in runs if run.key in chosen], ids),
        }


def status_json(run: Observation) -> dict[str, Any]:
    """What `trainmon status --json` gives, and the process that a command would be meant for."""
    return run.to_json() | {"state": _state(run), "process_id": run.process_id}


def _rows(runs: list[Observation], ids: Mapping[str, str]) -> list[dict[str, Any]]:
    """Without their events, which would be most of the size."""
    rows = []
    for run in runs:
        with suppress(TypeError, ValueError):  # a damaged status costs only its own row
            row = status_json(run)
            row |= {"events": [], "short_id": ids[run.key], "has_history": bool(run.history)}
            json.dumps(row, allow_nan=False)
            rows.append(row)
    return rows


def _state(run: Observation) -> RunState:
    return "silent" if run.is_frozen else run.state


def _has_all(run: Observation, words: list[str]) -> bool:
    """A state counts only as a whole word, or the name "train" would find all that are training."""
    status = run.status
    text = f"{status.name} {status.host} {status.job_id or ''}".casefold()
    badge = _BADGES.get(str(status.stop_reason), "")
    states = re.findall(r"\w+", f"{_state(run)} {run.health} {badge}")
    return all(word in text or word in states or _is_id_of(run, word) for word in words)


def _is_id_of(run: Observation, word: str) -> bool:
    start, _, attempt = word.partition(".")
    is_its_attempt = not attempt or run.key.endswith(f".{attempt}")
    return len(start) >= _SHORTEST_ID and run.key.startswith(start) and is_its_attempt
