"""The file that says a checkpoint is complete and ours, and what is known of it."""

import json
import logging
import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainmon.core.status import json_numbers
from trainmon.runtime.checkpoints.disk import MARKER, flush, partial_tag
from trainmon.runtime.checkpoints.goal import Goal
from trainmon.runtime.terminal.text import printable

logger = logging.getLogger("trainmon")

_FORMAT = 1


@dataclass(frozen=True)
class Entry:
    step: int
    path: Path
    order: int  # rises with each save in a folder, whatever the steps and the clocks do
    timestamp_seconds: float
    scalars: Mapping[str, float]
    goal: Goal | None = None
    is_aside: bool = False  # no place to resume: kept for its score alone, or of a diverged run
    doubted_since: int | None = None  # the onset of what seemed a divergence when it was saved


def read_entries(folder: Path) -> list[Entry]:
    """Newest first."""
    entries = filter(None, map(read_entry, folder.glob("step-*")))
    return sorted(entries, key=lambda entry: (entry.order, entry.step, entry.path), reverse=True)


def read_entry(path: Path) -> Entry | None:
    """None for what is not ours, and that includes a checkpoint copied or renamed to keep it."""
    try:
        marker = json.loads((path / MARKER).read_bytes())
        if marker["format"] > _FORMAT:
            raise RuntimeError(f"{path} was written by a newer trainmon: upgrade to use it")
        entry = _decode(marker, path)
        return entry if marker["name"] == path.name else None
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (ValueError, KeyError, TypeError, OverflowError):
        if not partial_tag(path).exists():  # or else the marker is just unfinished
            logger.warning("ignoring %s, because its %s is damaged", printable(str(path)), MARKER)
        return None


def has_marker(path: Path) -> bool:
    """Whether it has one that can be read, whatever folder that names, or is yet to get it."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        return partial_tag(path).exists() or bool(json.loads((path / MARKER).read_bytes())["name"])
    return False


def write_marker(folder: Path, entry: Entry) -> None:
    """It counts once `folder` has the name of `entry.path`."""
    marker = {
        "format": _FORMAT,
        "name": entry.path.name,
        "step": entry.step,
        "order": entry.order,
        "timestamp_seconds": entry.timestamp_seconds,
        "scalars": json_numbers(entry.scalars),
        "best": str(entry.goal) if entry.goal else None,
        "aside": entry.is_aside,
        "doubted_since": entry.doubted_since,
    }
    (folder / MARKER).write_text(json.dumps(marker))
    flush(folder / MARKER)
    flush(folder)


def as_numbers(scalars: Mapping[str, Any]) -> dict[str, float]:
    """Leaves out what is no number."""
    numbers = {}
    for name, value in scalars.items():
        with suppress(Exception):  # torch raises RuntimeError, and other libraries what they like
            numbers[str(name)] = float(value.detach() if hasattr(value, "detach") else value)
    return numbers


def _decode(marker: dict[str, Any], path: Path) -> Entry:
    """Only `step` and `order` are required. A fault in the rest must not hide a checkpoint."""
    order, scalars, goal = int(marker["order"]), marker.get("scalars"), None
    with suppress(TypeError, ValueError):
        goal = Goal.parse(marker.get("best"))
    seconds = as_numbers(marker).get("timestamp_seconds", math.nan)
    return Entry(
        step=int(marker["step"]),
        path=path,
        order=order,
        timestamp_seconds=seconds if math.isfinite(seconds) else order / 1e9,  # from time_ns()
        scalars=as_numbers(scalars) if isinstance(scalars, dict) else {},
        goal=goal,
        is_aside=marker.get("aside") is True,
        doubted_since=since if type(since := marker.get("doubted_since")) is int else None,
    )
