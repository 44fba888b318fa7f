"""A new output needs one line of wiring. Whatever it then does, the loop goes on."""

import threading

import pytest

from tests.support import eventually
from trainmon.core import events
from trainmon.loop import outputs


class Tape:
    name, heartbeat_seconds = "the tape", None

    def __init__(self, on_event=lambda event: None):
        self.on_event = on_event
        self.events, self.statuses, self.threads, self.closings = [], [], set(), 0

    def write(self, happened, status):
        events = [stamped.event for stamped in happened]
        self.threads.add(threading.current_thread())
        self.events += events
        self.statuses.append(status)
        for event in events:
            self.on_event(event)

    def close(self):
        self.threads.add(threading.current_thread())
        self.closings += 1

    def patience_seconds(self, event):
        return 0.0


def attach(rec, output):
    rec._run.outputs.open(output, rec.status)
    return output


@pytest.fixture
def gate(monkeypatch):
    """What a hung output waits at."""
    monkeypatch.setattr(outputs, "HUNG_SECONDS", 0.5)
    gate = threading.Event()
    yield gate
    gate.set()


def test_it_gets_the_events_in_order_on_a_thread_of_its_own(recorder, train, action):
    settings = {"save": action(), "save_every": "2 steps", "evaluate": action()}
    with recorder(total_steps=3, eval_every="2 steps", log_every="off", **settings) as rec:
        tape = attach(rec, Tape())
        train(rec, 3)
    names = [type(event).__name__ for event in tape.events]
    assert names == ["Evaluated", "Saved", "Stopping", "Saved", "Ended"]
    assert (tape.statuses[-1].stop_reason, tape.statuses[-1].step) == ("completed", 3)
    (thread,) = tape.threads
    assert (tape.closings, thread.is_alive()) == (1, False)


def test_a_heartbeat_brings_the_status_without_any_event(recorder, train):
    tape = Tape()
    tape.heartbeat_seconds = 0.01
    with recorder(log_every="off") as rec:
        attach(rec, tape)
        train(rec, 7)
        eventually(lambda: tape.statuses[-1].step == 7)
        assert tape.events == []


def test_one_that_raises_costs_one_warning(recorder, train, action, warnings):
    save = action()
    with recorder(total_steps=5, save=save, save_every="1 steps") as rec:
        tape = attach(rec, Tape(lambda event: 1 / 0))
        train(rec, 5)
    assert (save.steps, rec.exit_code, tape.closings) == ([1, 2, 3, 4, 5], 0, 1)
    assert warnings() == [
        "the tape failed, and training goes on: ZeroDivisionError('division by zero')"
    ]


def test_one_that_hangs_holds_up_neither_the_loop_nor_the_exit_nor_the_others(
    recorder, train, action, warnings, gate
):
    with recorder(total_steps=5, save=action(), save_every="1 steps") as rec:
        hung, sound = attach(rec, Tape(lambda event: gate.wait())), attach(rec, Tape())
        train(rec, 5)
    saved = [event.checkpoint.step for event in sound.events if isinstance(event, events.Saved)]
    assert (saved, hung.closings) == ([1, 2, 3, 4, 5], 0)
    assert warnings().count("the tape hangs, and training goes on") == 1


def test_the_queue_of_one_that_hangs_keeps_the_newest_thousand(recorder, gate):
    queues, status = outputs.Outputs(lambda: 0, str), recorder().status()
    tape = Tape(lambda event: gate.wait())
    queues.open(tape, lambda: status)
    queues.post([events.Resumed(0)])
    eventually(lambda: tape.events)
    queues.post([events.Resumed(step) for step in range(1, 3001)])
    gate.set()
    eventually(lambda: len(tape.events) > 1)
    queues.close()
    assert [event.step for event in tape.events] == [0, *range(2001, 3001)]
