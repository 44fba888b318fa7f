from datetime import timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st

from trainmon.core.intervals import Every, format_duration, parse_duration, parse_every


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        ("90s", 90),
        ("15m", 900),
        (" 15  MIN ", 900),
        ("15\u00a0min", 900),
        ("1h30m", 5400),
        ("1 hour and 30 minutes", 5400),
        ("1.5 Hours", 5400),
        ("2d", 172800),
        ("250ms", 0.25),
        ("04:00:00", 14400),
        ("48:00:00", 172800),
        ("1-12:00:00", 129600),
        ("1-12", 129600),
        (timedelta(minutes=2), 120),
    ],
)
def test_durations(text, seconds):
    assert parse_duration(text) == seconds


@pytest.mark.parametrize(
    ("value", "every"),
    [
        ("500 steps", Every(steps=(500,))),
        ("1,000 Steps", Every(steps=(1000,))),
        ("2k steps", Every(steps=(2000,))),
        ("every epoch", Every(epochs=(1,))),
        (["15m", "1 epoch"], Every(900, epochs=(1,))),
        ("15m, 500 steps", Every(900, (500,))),
        ("15m,500 steps,", Every(900, (500,))),
        ([timedelta(hours=1), "10m"], Every(600)),
        ("Off", Every()),
        (False, Every()),
        ("no", Every()),
        ("16.1k steps", Every(steps=(16_100,))),
        ("1.1 M steps", Every(steps=(1_100_000,))),
        ("1e+06 steps", Every(steps=(1_000_000,))),
        ("04:00:00,500 steps", Every(14400, (500,))),
        ("""['15m', "1 epoch"]""", Every(900, epochs=(1,))),
        (str(timedelta(days=1, hours=2)), Every(93600)),
    ],
)
def test_intervals(value, every):
    assert parse_every(value) == every


@pytest.mark.parametrize(
    ("value", "advice"),
    [
        (500, "'500 steps', '500s', '500m' or '500h'"),
        ("1:30", "'1h30m' or '1m30s'"),
        ("1,5h", "no unit"),
        ("1,500h", "no unit"),
        ("1,000", "'1000 steps'"),
        (0.5, "write '0.5s'"),
        (0, "write 'off'"),
        (True, "write it like"),
        ("1.0005k steps", "whole number"),
        ("1h30", "can't read"),
        ("-5m", "can't read"),
        ("3 months", "can't read"),
        ("0s", "between"),
        ("1e999s", "between"),
        ("0 steps", "whole number"),
        ("0.5 epochs", "whole number"),
        ("auto", "only save_every"),
        ("9" * 1000, "at most"),
    ],
)
def test_refusals_say_what_would_work(value, advice):
    with pytest.raises(ValueError, match=advice):
        parse_every(value)


def test_a_duration_is_not_a_count():
    with pytest.raises(ValueError, match="can't read"):
        parse_duration("500 steps")


PIECES = st.sampled_from(
    [*"0159.,:-_ ek", "٣", "²", "s", "m", "h", "d", "ms", "steps", "epoch", "auto", "1e400", "and"]
)


@given(st.one_of(st.text(), st.lists(PIECES, max_size=8).map("".join)))
def test_any_text_is_refused_or_can_be_spelt_again(text):
    try:
        every = parse_every(text, allow_auto=True)
    except ValueError:
        return
    assert parse_every(str(every), allow_auto=True) == every


@given(st.integers(1, 3 * 10**11))
def test_spelling_keeps_every_millisecond(milliseconds):
    every = parse_every(f"{milliseconds}ms")
    assert parse_every(str(every)) == every


@pytest.mark.parametrize(
    ("seconds", "text"),
    [(0, "0s"), (0.0123, "12.3ms"), (0.9999, "1s"), (59.99, "1m 00s"), (5400, "1h 30m")],
)
def test_format(seconds, text):
    assert format_duration(seconds) == text
