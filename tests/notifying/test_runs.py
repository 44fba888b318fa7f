"""Real recorders, with the real Apprise."""

import os
import random
import signal
import subprocess
import sys
import threading

import psutil
import pytest

from tests.notifying.inbox import SECRET, MailServer
from tests.runs import a_status
from tests.support import eventually, free_port
from trainmon import Recorder
from trainmon.core.events import Ended, Stamped
from trainmon.notifying.output import Notifier

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("patient")]


def train(url, resumed=None, **settings):
    with Recorder("gpt", total_steps=3, notify=url, serve=False, **settings) as rec:
        if resumed:
            rec.load_state_dict(resumed.state_dict())
        for _ in rec.steps():
            rec.step(loss=1.5)
    return rec


def test_the_end_is_told_and_a_rerun_tells_nothing(inbox):
    threads, children = set(threading.enumerate()), set(psutil.Process().children())
    rec = train(inbox.url, save=lambda step: f"out/{step}")
    train(inbox.url, resumed=rec)
    [message] = inbox.received
    assert (message["type"], message["title"]) == ("success", "gpt completed at step 3")
    assert message["message"].splitlines()[1:] == [
        "Last checkpoint: step 3, out/3",
        "loss 1.5",
        f"Run: gpt on {rec.status().host}, at step 3/3",
        "Page: trainmon open gpt",
    ]
    assert set(psutil.Process().children()) <= children
    assert not [t for t in set(threading.enumerate()) - threads if "trainmon" in t.name]


def test_a_crash_is_told_with_its_exception_but_without_the_url(inbox):
    with pytest.raises(KeyError), Recorder("gpt", notify=inbox.url, serve=False):
        raise KeyError(f"no 'lr' beside {inbox.url}")
    [message] = inbox.received
    assert (message["type"], message["title"]) == ("failure", "gpt raised an error at step 0")
    assert """KeyError: "no 'lr' beside ***\"""" in message["message"]


def test_a_warning_that_quotes_the_url_is_kept_without_it(inbox):
    class Loss:
        def __float__(self):
            raise ValueError(f"no loss beside {inbox.url}")

    with Recorder("gpt", notify=inbox.url, serve=False) as rec:
        rec.step(loss=Loss())
    [warning] = [event.text for event in rec.status().events if "dropping" in event.text]
    assert warning.endswith("no loss beside ***")


def test_a_stall_is_told_while_the_loop_is_stuck(inbox, clock):
    with Recorder("gpt", notify=inbox.url, clock=clock) as rec:
        for _ in range(3):
            rec.step()
        eventually(lambda: clock.advance(600) or inbox.received)
        assert inbox.titles == ["gpt stalled at step 3"]
        assert f"Page: {rec.url} or" in inbox.received[0]["message"]


def test_failing_saves_are_told_once(inbox):
    def save(step):
        if not inbox.received:
            raise OSError("disk full")

    with Recorder("gpt", notify=inbox.url, save=save, save_every="1 steps", serve=False) as rec:
        rec.step()
        eventually(lambda: inbox.received)
    assert [title.split(" at ")[0] for title in inbox.titles] == [
        "gpt is failing to save",
        "gpt completed",
    ]
    assert "OSError: disk full" in inbox.received[0]["message"]


@pytest.mark.parametrize(
    ("reason", "requeues", "in_pod", "count"),
    [
        ("signal", False, False, 1),
        ("signal", True, False, 0),
        ("signal", False, True, 0),
        ("time_limit", False, True, 1),
    ],
)
def test_a_routine_restart_is_no_news(inbox, monkeypatch, reason, requeues, in_pod, count):
    if in_pod:
        monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    notifier = Notifier([inbox.url], lambda: requeues)
    notifier.write([Stamped(Ended(), 0, 0.0)], a_status(phase="ended", stop_reason=reason))
    notifier.close()
    assert len(inbox.received) == count


def test_failures_are_logged_and_the_urls_are_nowhere(inbox, caplog, capfd, run_dir):
    caplog.set_level(1)
    inbox.code = 403
    rec = train([inbox.url, f"json://ada:{SECRET}@127.0.0.1:{free_port()}/{SECRET}"])
    assert sorted(line for line in caplog.messages if "notify" in line) == [
        "could not notify JSON (URL 1): it answered with HTTP status 403",
        "could not notify JSON (URL 2): it could not be reached, or did not answer",
    ]
    stored = [path.read_bytes() for path in run_dir.rglob("*") if path.is_file()]
    assert SECRET not in str([caplog.text, capfd.readouterr(), rec.status(), stored])


def test_mail_changes_no_random_state_and_leaves_no_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("HOME", "TMPDIR", "XDG_DATA_HOME"):
        monkeypatch.setenv(name, str(tmp_path))
    before = random.getstate()
    with MailServer() as server:
        train(server.url)
    assert [letter["Subject"] for letter in server.received] == ["gpt completed at step 3"]
    assert random.getstate() == before
    assert list(tmp_path.iterdir()) == []


def run_script(url, body, **settings):
    script = f"""
import os, psutil, time, trainmon
now = 0.0
with trainmon.Recorder("gpt", clock=lambda: now, **{settings}) as rec:
    {body}
"""
    env = os.environ | {"TRAINMON_NOTIFY": url}
    return subprocess.run([sys.executable, "-c", script], env=env, capture_output=True, text=True)


def test_the_process_exits_while_a_receiver_hangs(inbox):
    ended = run_script(inbox.hang(), "rec.step()")
    assert ended.returncode == 0
    assert "a notification is still on its way" in ended.stderr
    eventually(lambda: inbox.titles == ["gpt completed at step 1"])


def test_an_abort_is_told(inbox):
    body = "rec.step(); rec.step(); now = 3600.0; time.sleep(600)"
    assert run_script(inbox.url, body, abort_on_stall=True).returncode == 1
    eventually(lambda: inbox.titles == ["gpt stalled at step 2"])


def test_the_sending_process_ends_with_a_run_that_is_killed(inbox):
    find = "[p.pid for p in psutil.Process().children() if 'worker' in str(p.cmdline())]"
    body = f"print(*{find}, flush=True); os.kill(os.getpid(), 9)"
    ended = run_script(inbox.url, body)
    assert ended.returncode == -signal.SIGKILL

    def is_gone(pid):
        try:
            return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    eventually(lambda: is_gone(int(ended.stdout)))
