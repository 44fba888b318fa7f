"""`trainmon notify` and `trainmon ui --notify`."""

import pytest

from tests.notifying.inbox import SECRET, Inbox
from tests.support import eventually
from tests.ui.support import Published
from trainmon.ui.service import serving

pytestmark = pytest.mark.slow


def test_a_trial_arrives(trainmon, inbox, monkeypatch):
    given = trainmon("notify", inbox.url)
    assert (given.code, given.out, given.err) == (0, "sent a trial to JSON\n", "")
    monkeypatch.setenv("TRAINMON_NOTIFY", inbox.url)
    assert trainmon("notify") == given
    assert inbox.titles == ["A trial from trainmon"] * 2


def test_a_trial_fails_if_any_receiver_does(trainmon, inbox):
    with Inbox() as refusing:
        refusing.code = 404
        result = trainmon("notify", inbox.url, refusing.url)
    assert (result.code, result.out) == (1, "sent a trial to JSON (URL 1)\n")
    failure = "could not notify JSON (URL 2): it answered with HTTP status 404"
    assert result.err == f"trainmon: {failure}\n"


def test_a_trial_needs_a_url(trainmon):
    result = trainmon("notify")
    assert (result.code, "set TRAINMON_NOTIFY" in result.err) == (2, True)


@pytest.mark.parametrize("command", [["notify"], ["ui", "--notify"]])
def test_a_bad_url_is_refused(refusal, command):
    line = refusal(*command, f"slak://{SECRET}")
    assert ("unknown scheme" in line, SECRET in line) == (True, False)


@pytest.mark.parametrize("by_variable", [False, True])
def test_the_ui_reports_a_killed_run(trainmon, inbox, monkeypatch, by_variable):
    def meanwhile():
        Published("gpt", step=12).kill()
        eventually(lambda: inbox.received)

    monkeypatch.setattr("trainmon.cli.ui.wait", meanwhile)
    monkeypatch.setattr("trainmon.ui.losses.LOOK_SECONDS", 0.05)
    monkeypatch.setattr("trainmon.ui.losses.RESTART_SECONDS", 1.0)
    if by_variable:
        monkeypatch.setenv("TRAINMON_NOTIFY", inbox.url)
        result = trainmon("ui", "--port", "0")
    else:
        with serving(port=0):  # which notifies nobody, so it won't do
            monkeypatch.setattr("trainmon.ui.service.DEFAULT_PORT", 0)
            result = trainmon("ui", "--notify", inbox.url)
    assert inbox.titles == ["gpt was killed after step 12"]
    assert (result.code, SECRET in result.out + result.err) == (0, False)


def test_the_option_turns_the_variable_off(trainmon, inbox, monkeypatch):
    monkeypatch.setattr("trainmon.cli.ui.wait", lambda: None)
    monkeypatch.setenv("TRAINMON_NOTIFY", inbox.url)
    assert "will be reported" in trainmon("ui", "--port", "0").out
    assert "will be reported" not in trainmon("ui", "--port", "0", "--notify", "off").out
