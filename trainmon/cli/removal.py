"""`trainmon rm`, the only thing that deletes a history."""

from collections.abc import Iterator
from dataclasses import dataclass

from trainmon.runs.account import all_runs, run_by_key, short_ids
from trainmon.runs.errors import CommandError
from trainmon.runs.find import find_local_run, fold
from trainmon.runs.found import RunInFolder
from trainmon.runs.observation import Observation
from trainmon.runtime.directory.layout import RunDirectory, folder_name
from trainmon.runtime.history.attempts import RunHistory

_CHOICES_SHOWN = 8


@dataclass(frozen=True)
class Removed:
    name: str
    key: str
    removed: list[str]  # of "history", "folder" and "journal"


def remove_runs(wanted: list[str]) -> Iterator[Removed]:
    """Checks them all first, so that one mistake among them deletes nothing."""
    remaining = {seen.key: seen for seen in all_runs()}
    chosen = [_choose(typed, list(remaining.values())) for typed in wanted]
    for key in dict.fromkeys(seen.key for seen in chosen):
        seen = remaining.pop(key)
        shares_id = any(other.status.run_id == seen.status.run_id for other in remaining.values())
        try:
            yield Removed(seen.status.name, key, list(_remove(seen, keep_journal=shares_id)))
        except OSError as error:
            raise CommandError(f"can't remove all of {seen.status.name}: {error}") from None


def _choose(typed: str, runs: list[Observation]) -> Observation:
    seen = _require_over(find_local_run(typed).observe())
    name, run_id = seen.status.name, seen.status.run_id
    # Elsewhere a name or a bare id means its latest run. That is too much of a guess to delete by.
    if fold(typed) in (fold(name), folder_name(name)):
        rivals = [run for run in runs if run.status.name == name]
    else:
        is_bare_id = run_id.startswith(fold(typed))
        rivals = [run for run in runs if is_bare_id and run.status.run_id == run_id]
    if len(rivals) > 1:
        ids = dict(zip((run.key for run in runs), short_ids(runs), strict=True))
        choices = [ids[run.key] for run in rivals[:_CHOICES_SHOWN]]
        raise CommandError(
            f"{typed!r} could be any of {len(rivals)} runs, so give an id from "
            f"`trainmon list --all`. The latest first: {', '.join(choices)}"
        )
    return seen


def _require_over(seen: Observation) -> Observation:
    if seen.state == "live":
        raise CommandError(f"{seen.status.name} is live. Stop it first, with `trainmon stop`")
    return seen


def _remove(seen: Observation, *, keep_journal: bool) -> Iterator[str]:
    """It looks again, since the run may have been requeued, or built on one that has just gone."""
    directory, status = RunDirectory(), seen.status
    run = run_by_key(seen.key)
    if run:
        _require_over(run.observe())
    if history := RunHistory.of(status.run_id, status.name):
        history.remove()
        yield "history"
    if isinstance(run, RunInFolder):
        directory.remove(run.published)
        yield "folder"
    if not keep_journal and (journal := directory.journal(status.run_id)).exists():
        journal.unlink()
        yield "journal"
