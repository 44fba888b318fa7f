"""An attempt's events, as one line of JSON each."""

import itertools
import json
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from trainmon.runtime.directory import files

EVENTS = "events.jsonl"

_REQUIRED: dict[str, Any] = {"kind": str, "step": int, "timestamp_seconds": float, "text": str}
_RARE_KINDS = ("start", "resume", "stop", "end")


def gap_event(first_step: int, last_step: int, timestamp_seconds: float) -> dict[str, Any]:
    return {
        "kind": "gap",
        "step": first_step,
        "last_step": last_step,
        "timestamp_seconds": timestamp_seconds,
        "text": f"The history lacks steps {first_step} to {last_step}",
    }


def append_events(path: Path, events: Iterable[Mapping[str, Any]]) -> int:
    """Returns the number of bytes."""
    files.append(path, data := _lines(events).encode())
    return len(data)


def read_events(path: Path) -> Iterator[dict[str, Any]]:
    with suppress(OSError):
        yield from _events(path)


def thin_events(path: Path) -> None:
    """Drops every second event of the most frequent kind, and keeps its first and its last."""
    counts = Counter(event["kind"] for event in _events(path) if event["kind"] not in _RARE_KINDS)
    for kind, count in counts.most_common(1):
        dropped, places = range(1, count - 1, 2), itertools.count()
        kept = (e for e in _events(path) if e["kind"] != kind or next(places) not in dropped)
        files.replace(path, _lines(kept))


def _events(path: Path) -> Iterator[dict[str, Any]]:
    """Passes over a line that a kill or a full disk has torn."""
    with files.reading(path) as lines:
        for line in lines:
            with suppress(AttributeError, RecursionError, ValueError):
                event = json.loads(line)
                if all(isinstance(event.get(key), kind) for key, kind in _REQUIRED.items()):
                    yield event


def _lines(events: Iterable[Mapping[str, Any]]) -> str:
    return "".join(json.dumps(event) + "\n" for event in events)
