"""Durations and intervals, as people write them."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import timedelta

Duration = str | timedelta
Intervals = Duration | Sequence[Duration]

MAX_CHARACTERS = 200
MAX_SECONDS = 3650 * 86400
MAX_COUNT = 10**15
_RANGE = "must be between 1 ms and 10 years"

_UNIT_SECONDS = {
    spelling: seconds
    for seconds, spellings in {
        0.001: "ms msec msecs millisecond milliseconds",
        1: "s sec secs second seconds",
        60: "m min mins minute minutes",
        3600: "h hr hrs hour hours",
        86400: "d day days",
        604800: "w wk wks week weeks",
    }.items()
    for spelling in spellings.split()
}
_NUMBER = r"(?:\d+(?:_\d+)*(?:\.\d*)?|\.\d+)(?:e[+-]?\d+)?"
_AMOUNT = re.compile(rf"({_NUMBER}) ?([a-z]+) ?(?:and )?")
_COUNT = re.compile(rf"(?:({_NUMBER}) ?([km]?) ?)?(step|epoch)s?")
_CLOCK = re.compile(r"()(\d+):([0-5]?\d):([0-5]?\d)")
_CLOCK_WITH_DAYS = re.compile(r"(\d+)-(\d+)(?::([0-5]?\d))?(?::([0-5]?\d))?")
_THOUSANDS = re.compile(r"(?<![\d:.-])\d{1,3}(,\d{3})+(?= ?(step|epoch|$))")
_TIMEDELTA_DAYS = re.compile(r"(?<=\d) days?, (?=\d?\d:\d\d:\d\d$)")  # as str() spells one
OFF = ("off", "never", "none", "null", "false", "no")


@dataclass(frozen=True)
class Every:
    """When an action is due: whichever of these comes first. With none of them, never."""

    seconds: float | None = None
    steps: tuple[int, ...] = ()
    epochs: tuple[int, ...] = ()
    auto: bool = False

    def __bool__(self) -> bool:
        return bool(self.seconds or self.steps or self.epochs or self.auto)

    def __str__(self) -> str:
        """A spelling that `parse_every` reads back."""
        parts = ["auto"] if self.auto else []
        if self.seconds:
            parts.append(_spell_exactly(self.seconds))
        parts += [plural(count, "step") for count in self.steps]
        parts += [plural(count, "epoch") for count in self.epochs]
        return ", ".join(parts) or "off"


def parse_every(value: object, *, allow_auto: bool = False) -> Every:
    """Reads one interval or several. Raises ValueError with the spellings that would work."""
    seconds: list[float] = []
    counts: dict[str, set[int]] = {"step": set(), "epoch": set()}
    auto = False
    for part in _parts(value):
        if part == "auto":
            if not allow_auto:
                raise ValueError("only save_every can be 'auto'")
            auto = True
        elif match := _COUNT.fullmatch(part):
            count = _scaled(match[1] or "1", match[2])
            if not 1 <= count <= MAX_COUNT or count % 1:
                raise ValueError(f"{part!r} needs a whole number from 1 to {MAX_COUNT:.0e}")
            counts[match[3]].add(int(count))
        elif part and part not in OFF:
            seconds.append(_seconds(part, counts_allowed=True))
    steps, epochs = (tuple(sorted(found)) for found in counts.values())
    return Every(min(seconds, default=None), steps, epochs, auto)


def parse_duration(value: object) -> float:
    """Reads a duration, in seconds. Raises ValueError with the spellings that would work."""
    return _seconds(_text(value), counts_allowed=False)


def parse_count(text: str) -> float | str:
    """Reads "1e+06", "1,000,000" and "1.5M". Other text comes back as it is, also "15m"."""
    match = re.fullmatch(rf"((?i:{_NUMBER})) ?([kKM]?)", _without_thousands(text))
    return _scaled(match[1], match[2]) if match else text


def format_duration(seconds: float) -> str:
    """For people: three digits below a minute, two units above."""
    if seconds < 0.9995:
        return f"{seconds * 1000:.3g}ms" if seconds >= 1e-6 else "0s"
    if seconds < 59.95:
        return f"{seconds:.3g}s"
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    if days:
        return f"{days}d {hours:02}h"
    return f"{hours}h {minutes:02}m" if hours else f"{minutes}m {rest:02}s"


def roughly(seconds: float) -> str:
    """To the second, for an estimate or an age."""
    return format_duration(round(seconds))


def plural(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def _parts(value: object) -> Iterable[str]:
    for item in value if isinstance(value, list | tuple | set | frozenset) else [value]:
        for part in re.split("[,;]", _without_thousands(_text(item))):
            yield part.strip(" []'\"").removeprefix("every ")  # a variable may hold a printed list


def _without_thousands(text: str) -> str:
    return _THOUSANDS.sub(lambda number: number[0].replace(",", ""), text)


def _scaled(number: str, suffix: str | None) -> float:
    product = float(number) * {"k": 1e3, "m": 1e6}.get(str(suffix).lower(), 1)
    return float(f"{product:.15g}")  # 16.1 * 1000 is a little over 16100


def _text(value: object) -> str:
    if isinstance(value, timedelta):
        return f"{value.total_seconds()}s"
    text = str(value)
    if len(text) > MAX_CHARACTERS:
        raise ValueError(f"an interval has at most {MAX_CHARACTERS} characters")
    return _TIMEDELTA_DAYS.sub("-", " ".join(text.lower().split()))


def _seconds(text: str, *, counts_allowed: bool) -> float:
    amounts = _AMOUNT.findall(text)
    if clock := _CLOCK.fullmatch(text) or _CLOCK_WITH_DAYS.fullmatch(text):
        days, hours, minutes, rest = (int(part or 0) for part in clock.groups())
        seconds: float = ((days * 24 + hours) * 60 + minutes) * 60 + rest
    elif amounts and not _AMOUNT.sub("", text) and all(u in _UNIT_SECONDS for _, u in amounts):
        seconds = sum(float(number) * _UNIT_SECONDS[unit] for number, unit in amounts)
    else:
        raise ValueError(_advice(text, counts_allowed))
    if not 0.001 <= seconds <= MAX_SECONDS:
        raise ValueError(f"{text!r} {_RANGE}")
    return round(float(seconds), 6)


def _advice(text: str, counts_allowed: bool) -> str:
    if counts_allowed and re.fullmatch(r"0+(\.0*)?|-1", text):
        return f"{text} is no interval: write 'off' for never"
    if re.fullmatch(_NUMBER, text):
        if not float(text):  # no unit would help
            return f"{text!r} {_RANGE}"
        steps = f"'{text} steps', " if counts_allowed and not float(text) % 1 else ""
        return f"{text} has no unit: write {steps}'{text}s', '{text}m' or '{text}h'"
    if short := re.fullmatch(r"(\d+):(\d+)", text):
        return f"{text!r} is ambiguous: write '{short[1]}h{short[2]}m' or '{short[1]}m{short[2]}s'"
    counts = "'500 steps', '1 epoch', " if counts_allowed else ""
    return f"can't read {text!r}: write it like {counts}'90s', '15m', '1h30m', '2d' or '04:00:00'"


def _spell_exactly(seconds: float) -> str:
    minutes, rest = divmod(seconds, 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    amounts = zip((days, hours, minutes, round(rest, 6)), "dhms", strict=True)
    return "".join(f"{amount:.8g}{unit}" for amount, unit in amounts if amount)
