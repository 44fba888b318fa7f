"""Which checkpoint is the latest, which is the best, and which stay. Entries come newest first."""

import itertools
import math
from pathlib import Path

from trainmon.runtime.checkpoints.goal import Goal
from trainmon.runtime.checkpoints.marker import Entry


def latest_of(entries: list[Entry]) -> Entry | None:
    return next((entry for entry in entries if not entry.is_aside), None)


def good_of(entries: list[Entry]) -> Entry | None:
    """The newest from before the doubt that the latest was saved in. Earlier doubts have passed."""
    latest = latest_of(entries)
    if latest is None or latest.doubted_since is None:
        return latest
    return latest_of([entry for entry in entries if entry.doubted_since != latest.doubted_since])


def best_of(entries: list[Entry], goal: Goal | None) -> Entry | None:
    if goal is None:
        return None

    def rank(entry: Entry) -> tuple[float, int, bool, int]:
        score = entry.scalars[goal.name]
        # Among a step's copies with one score the newest wins, but an aside displaces none.
        age = entry.order if entry.is_aside else -entry.order
        return -score if goal.is_max else score, entry.step, entry.is_aside, age

    scored = [entry for entry in entries if math.isfinite(entry.scalars.get(goal.name, math.nan))]
    return min(scored, key=rank, default=None)


def recorded_goal(entries: list[Entry]) -> Goal | None:
    """The newest goal that has a score, so that a misspelt `best=` costs no earlier best."""
    goals = dict.fromkeys(entry.goal for entry in entries if entry.goal)
    return next((goal for goal in goals if best_of(entries, goal)), next(iter(goals), None))


def kept(entries: list[Entry], keep: int | None) -> set[Path]:
    newest_of_step: dict[int, Path] = {}
    for entry in entries:
        if not entry.is_aside:
            newest_of_step.setdefault(entry.step, entry.path)
    paths = set(itertools.islice(newest_of_step.values(), keep))
    if good := good_of(entries):
        paths.add(good.path)
    if best := best_of(entries, recorded_goal(entries)):
        paths.add(best.path)
    return paths
