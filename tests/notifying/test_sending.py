"""Messages through the sending process and the real Apprise."""

import re
import signal

import psutil
import pytest

from tests.notifying.inbox import Inbox
from tests.support import eventually
from trainmon.notifying.message import Message
from trainmon.notifying.sender import Outcome, Sender

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("patient")]

MARKUP = "<b>x</b> *y* [z](http://example.org) @everyone <!channel> <@U1> <users/all>"


def send(url, title, *lines):
    sender = Sender([url])
    sender.send(Message("info", title, lines))
    sender.close()


def note(title):
    return Message("info", title, ["text"])


def sending_processes():
    living = (p for p in psutil.Process().children() if p.status() != psutil.STATUS_ZOMBIE)
    return {process for process in living if "notifying.worker" in " ".join(process.cmdline())}


@pytest.mark.parametrize(
    ("form", "escaped"),
    [("text", "<b>x</b> *y*"), ("html", "&lt;b&gt;x"), ("markdown", r"\<b\>x\</b\> \*y\*")],
)
def test_text_stays_text_and_mentions_nobody(inbox, form, escaped):
    send(f"{inbox.url}?format={form}", MARKUP, MARKUP, "one\nline \x1b[2J \udcff")
    [message] = inbox.received
    assert escaped in message["message"]
    assert not re.search(r"@\w|<[!@]|<users|\]\(|\x1b|\nline", message["message"])
    assert not re.search(r"[<>*@[]", message["title"])


def test_a_long_text_is_cut_after_its_secret_is_hidden(inbox):
    send(inbox.url, "title", "x" * 590 + inbox.url + "y" * 100_000, "the last line")
    assert inbox.received[0]["message"] == "x" * 590 + "***yyyyyyy...\nthe last line"


def test_a_receiver_that_hangs_holds_up_no_other_and_no_later_message(inbox):
    outcomes = []
    with Inbox() as stuck:
        sender = Sender([stuck.hang(), inbox.url], outcomes.append)
        sender.send(note("first"))
        sender.send(note("last"))
        eventually(lambda: len(stuck.received) == len(outcomes) == 2)
        assert outcomes == [Outcome("JSON (URL 2)", None)] * 2
    sender.close()
    assert sorted(inbox.titles) == sorted(stuck.titles) == ["first", "last"]


def test_the_process_outlives_slurms_signals_and_is_replaced_if_it_is_killed(inbox):
    outcomes, others = [], sending_processes()
    sender = Sender([inbox.url], outcomes.append)
    sender.send(note("1"))
    eventually(lambda: outcomes)
    [process] = sending_processes() - others
    assert inbox.address not in " ".join(process.cmdline())
    process.send_signal(signal.SIGTERM)
    process.send_signal(signal.SIGUSR1)
    sender.send(note("2"))
    eventually(lambda: len(outcomes) == 2)
    process.kill()
    eventually(lambda: len(outcomes) == 3)
    sender.send(note("3"))
    sender.close()
    assert inbox.titles == ["1", "2", "3"]
    assert [failure for _, failure in outcomes if failure] == ["the sending process exited with -9"]
    assert sending_processes() <= others
