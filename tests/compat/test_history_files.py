"""A history in format 1. It was made by `write()`, with TRAINMON_DIR set to its folder."""

import math
import shutil
from pathlib import Path

from numpy.testing import assert_array_equal

import trainmon
from trainmon.runs.find import find_history
from trainmon.runtime.history import segments
from trainmon.runtime.history.reading import curves

STORED = Path(__file__).with_name("history-files-1")


def write():
    """Three attempts: one thinned, one sealed and one still in its log."""
    state = None
    for attempt, (saved, last) in enumerate([(256, 256), (260, 270), (265, 265)]):
        with trainmon.Recorder("stored", serve=False) as rec:
            if state:
                rec.load_state_dict(state)
            for step in range(rec.status().step + 1, last + 1):
                rec.step(loss={100: 999.0, 263: math.nan}.get(step, step + attempt / 4))
                state = rec.state_dict() if step == saved else state
    thinned, sealed, _ = find_history("stored").attempts
    for attempt in (thinned, sealed):
        segments.seal(attempt.path)
    next(thinned.path.glob("steps-*")).unlink()


def test_it_opens_whole(run_dir):
    shutil.copytree(STORED, run_dir / "history")
    history, found = trainmon.history("stored"), find_history("stored")
    losses = dict(zip(history["step"].tolist(), history["loss"].tolist(), strict=True))
    assert [losses[step] for step in (1, 100, 128, 255, 256)] == [1, 999, 128, 255, 256]
    assert_array_equal(history["loss"][-6:], [260.25, 261.5, 262.5, math.nan, 264.5, 265.5])
    loss = curves(found, width=128)["series"]["scalars/loss"]
    assert (loss["count"], loss["high_step"]) == ([127, 128, 9], [100, 255, 265])
    assert [event["step"] for event in found.events() if event["kind"] == "end"] == [256, 270, 265]
    assert found.latest.command == ("python", "train.py")
