"""`notify` as people type it."""

import logging
import subprocess
import sys
import traceback

import pytest

from tests.notifying.inbox import SECRET
from trainmon import Recorder
from trainmon.notifying.setting import read_notify

A, B = (
    "json://127.0.0.1:1/a",
    "mailto://127.0.0.1:1?from=c@example.org&to=a@example.org,b@example.org",
)


@pytest.mark.parametrize(
    "value",
    [
        [A, B],
        (A, None, "", B, A),
        f"{A},{B}",
        f" {A}, {B},\n",
        f"{A} {B}",
        f"{A};\n{B}",
        f'["{A}", "{B}"]',
        str([A, B]),
        [f"'{A}' '{B}'"],
    ],
)
def test_several_urls(value):
    assert read_notify(value) == (A, B)


@pytest.mark.parametrize("value", ["", " ", "off", "OFF", "none", "null", "[]", False, None, []])
def test_no_url(value):
    assert read_notify(value) == ()


def test_a_webhook_as_its_service_shows_it():
    url = "https://hooks.slack.com/services/T1JJ3T3L2/A1BRTD4JD/TIiajkdnlazkcOXrIdevi7FQ"
    assert read_notify(url) == (url,)


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        (SECRET, "the URL does not begin with a scheme"),
        (f"slak://{SECRET}", "unknown scheme"),
        (f"tgram://{SECRET}", "lacks a part"),
        (f"json://[{SECRET}", "lacks a part"),
        (f"https://example.org/{SECRET}", "write json:// or jsons://"),
        (f"{A} slack:/{SECRET}", "has a space in it"),
        (f"{A},slak://{SECRET}", "URL 2 has an unknown scheme"),
        ({"url": SECRET}, "not a dict"),
        (SECRET.encode(), "not a bytes"),
        (True, "not a bool"),
    ],
    ids=range(10),
)
def test_a_bad_url_is_an_error_that_does_not_repeat_it(value, cause, caplog):
    caplog.set_level(1)
    with pytest.raises(ValueError, match=f"^notify: .*{cause}") as raised:
        Recorder(notify=value)
    assert SECRET not in "".join(traceback.format_exception(raised.value)) + caplog.text


def test_the_users_own_apprise_still_logs(caplog):
    read_notify(A)
    logging.getLogger("apprise").warning("mine")
    assert caplog.messages == ["mine"]


def test_a_missing_extra_is_an_error_at_the_start(monkeypatch):
    monkeypatch.setitem(sys.modules, "apprise", None)
    monkeypatch.delitem(sys.modules, "trainmon.notifying.receivers", raising=False)
    monkeypatch.setenv("TRAINMON_NOTIFY", A)
    with pytest.raises(ValueError, match=r"^TRAINMON_NOTIFY: .*pip install 'trainmon\[notify\]'"):
        Recorder()


@pytest.mark.slow
def test_apprise_is_imported_only_for_a_url_and_draws_no_random_number():
    script = f"""
import random, sys, warnings, trainmon, trainmon.cli.commands
trainmon.Recorder(notify="off")
assert "apprise" not in sys.modules
warnings.simplefilter("error")
before = random.getstate()
trainmon.Recorder(notify={[A, B, "irc://127.0.0.1:1/room"]})
assert random.getstate() == before
"""
    subprocess.run([sys.executable, "-c", script], check=True)
