"""A status in words, for the log, the bar and the command. What is unknown is left out."""

from collections.abc import Iterable, Mapping

from trainmon.core.intervals import format_duration, plural, roughly
from trainmon.core.status import RUN_ME_AGAIN, Checkpoint, Finding, Status, StopReason, exit_code

SCALARS_IN_A_LINE = 8

ACTIVITIES = {"startup": "starting", "evaluate": "evaluating", "save": "saving"}

# With these, work is being lost. The others are advice, and so is a kind of a later release.
GRAVE_KINDS = ("diverged", "stalled", "save_failing")

_REASONS: dict[StopReason | None, str] = {
    "completed": "completed",
    "data_exhausted": "ran out of data",
    "requested": "stopped on request",
    "time_limit": "stopped before its time limit",
    "signal": "stopped on a signal",
    "stalled": "stalled",
    "error": "raised an error",
    "diverged": "stopped for a divergence",
}


def printable(text: str) -> str:
    """Spells out control characters, so that nobody's text can steer a terminal or forge a line."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def redacted(text: str, secrets: Iterable[str]) -> str:
    for secret in sorted(secrets, key=len, reverse=True):  # one may begin with another
        text = text.replace(secret, "***")
    return text


def join(*parts: str | None, separator: str = ", ") -> str:
    return separator.join(part for part in parts if part)


def outcome(reason: StopReason | None) -> str:
    """What a batch script reads in summary.json."""
    return {0: "done", RUN_ME_AGAIN: "run me again"}.get(exit_code(reason), "failed")


def verdict(status: Status) -> str:
    """The outcome for people, to whom a run that has diverged or was stopped is not done."""
    if (finding := divergence(status)) and status.stop_reason != "error":
        return headline(finding, status)
    return "stopped" if status.stop_reason == "requested" else outcome(status.stop_reason)


def divergence(status: Status) -> Finding | None:
    return next((finding for finding in status.findings if finding.kind == "diverged"), None)


def headline(finding: Finding, status: Status) -> str:
    if finding.kind == "diverged":
        return f"diverged at step {finding.since_step}"
    if finding.kind == "stalled" and status.phase != "ended":
        return f"stalled in {status.phase}"
    return label(finding)


def label(finding: Finding) -> str:
    return finding.kind.replace("_", " ")


def alarm(status: Status) -> str | None:
    """The headline that takes the place of what a live run is doing."""
    return next((headline(f, status) for f in status.findings if f.kind in GRAVE_KINDS), None)


def further_findings(status: Status, said: str | None) -> list[str]:
    headlines = (headline(finding, status) for finding in status.findings)
    return [words for words in headlines if words != said]


def ending(status: Status) -> str:
    return _REASONS.get(status.stop_reason, "ended")


def steps(status: Status) -> str:
    return f"{status.step}" + ("" if status.total_steps is None else f"/{status.total_steps}")


def percent(ratio: float | None) -> str | None:
    # Rounded down, so that 100% means finished.
    return None if ratio is None else f"{int(ratio * 100 + 1e-9)}%"


def progress(status: Status) -> str:
    done = percent(status.progress_ratio)
    return f"{steps(status)} ({done})" if done else steps(status)


def eta(status: Status) -> str | None:
    """The estimate, and its 80% interval."""
    if status.eta_seconds is None or status.phase == "ended":
        return None
    low, high = status.eta_low_seconds, status.eta_high_seconds
    if low is None or high is None:
        return roughly(status.eta_seconds)
    return f"{roughly(status.eta_seconds)} ({roughly(low)} to {roughly(high)})"


def pace(status: Status) -> str | None:
    seconds = status.seconds_per_step
    return None if seconds is None else f"{format_duration(seconds)}/step"


def rates(status: Status) -> list[str]:
    known = {"tokens": status.tokens_per_second, "samples": status.samples_per_second}
    return [f"{_amount(rate)} {unit}/s" for unit, rate in known.items() if rate is not None]


def scalars(values: Mapping[str, float | str]) -> list[str]:
    """Also takes the text that stands in JSON for what is not finite."""
    return [f"{printable(name)} {float(value):.4g}" for name, value in values.items()]


def first_few(values: Mapping[str, float], noun: str) -> list[str]:
    shown = scalars(values)
    if len(shown) > SCALARS_IN_A_LINE:
        shown[SCALARS_IN_A_LINE:] = [plural(len(shown) - SCALARS_IN_A_LINE, f"more {noun}")]
    return shown


def time_spent(status: Status) -> str:
    """The phases that took a thousandth of the time or more, longest first."""
    total = sum(status.phase_seconds.values())
    longest_first = sorted(status.phase_seconds.items(), key=lambda item: -item[1])
    return ", ".join(
        f"{phase} {format_duration(seconds)} ({seconds / total:.0%})"
        for phase, seconds in longest_first
        if seconds > total / 1000
    )


def to_go_on_from(status: Status) -> Checkpoint | None:
    good, last = status.last_good_checkpoint, status.last_checkpoint
    is_last_unfit = good and last and good.step != last.step
    return good if divergence(status) or is_last_unfit else last


def last_checkpoint(status: Status, known: Checkpoint | None = None) -> str:
    """The one to go on from, which a history may know better than the status."""
    checkpoint = known or to_go_on_from(status)
    parts = [f"step {checkpoint.step}", printable(checkpoint.path or "")] if checkpoint else []
    if divergence(status):
        return join(*parts, "the last good one") if parts else "none from before the divergence"
    if status.can_save is False and not checkpoint:  # the script may have saved without telling
        return "none that trainmon knows of"
    unsaved = plural(status.unsaved_steps, "unsaved step") if status.unsaved_steps else None
    return join(*parts or ["none"], unsaved)


def log_line(status: Status) -> str:
    shown, left = first_few(status.scalars, "scalar"), eta(status)
    return join(
        f"step {progress(status)}", *shown, pace(status), *rates(status), left and f"ETA {left}"
    )


def summary(status: Status) -> str:
    time = time_spent(status)
    heading = "checkpoint to go on from" if divergence(status) else "last checkpoint"
    result = "" if verdict(status) == "stopped" else f": {verdict(status)}"  # the ending says that
    return join(
        f"{printable(status.name)} {ending(status)} at step {steps(status)} "
        f"after {format_duration(status.elapsed_seconds)}{result}",
        status.error and f"error: {printable(status.error)}",
        *(f"{label(finding)}: {printable(finding.message)}" for finding in status.findings),
        time and f"time: {time}",
        f"{heading}: {last_checkpoint(status)}",
        separator="\n  ",
    )


def _amount(value: float) -> str:
    for size, prefix in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if value >= size * 0.9995:
            return f"{value / size:.3g}{prefix}"
    return f"{value:.3g}"
