"""Moments in words, in local time."""

import time

from trainmon.core.intervals import format_duration

_DAY = "%Y-%m-%d"


def local_time(timestamp_seconds: float) -> str | None:
    try:
        return time.strftime(f"{_DAY} %H:%M", time.localtime(timestamp_seconds))
    except (OverflowError, OSError, ValueError):
        return None


def at(timestamp_seconds: float) -> str | None:
    """Without the date, if that is today's."""
    moment = local_time(timestamp_seconds)
    return moment and f"at {moment.removeprefix(time.strftime(f'{_DAY} '))}"


def ago(timestamp_seconds: float | None) -> str | None:
    if timestamp_seconds is None:
        return None
    seconds = round(time.time() - timestamp_seconds)
    return "just now" if seconds < 5 else f"{format_duration(seconds)} ago"
