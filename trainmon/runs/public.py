"""`trainmon.history`."""

from trainmon.runs.errors import CommandError
from trainmon.runs.find import find_history
from trainmon.runtime.history.points import Array
from trainmon.runtime.history.reading import columns


def history(run: str) -> dict[str, Array]:
    """A run's every step, across its restarts, as columns that `pandas.DataFrame` takes.

    `run` is a name, which means the latest run of that name, or an id. The columns are `step`,
    `timestamp_seconds`, `step_seconds` and each scalar, with NaN where a step has no value.
    Raises LookupError if no run or more than one is meant, or if the run has no history.
    """
    if not isinstance(run, str):
        raise TypeError(
            f"history() takes a run's name or id, such as rec.status().run_id, not {run!r:.80}"
        )
    try:
        return columns(find_history(run))
    except CommandError as error:
        raise LookupError(str(error)) from None
