import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time

import psutil
import pytest

from tests.support import eventually
from trainmon import Checkpoints, Due


def group_members(group):
    return [
        process
        for process in psutil.process_iter(["status"])
        if process.info["status"] != psutil.STATUS_ZOMBIE and group_of(process.pid) == group
    ]


def group_of(pid):
    try:
        return os.getpgid(pid)
    except ProcessLookupError:
        return None


@pytest.mark.slow
@pytest.mark.parametrize(
    ("moment", "how"),
    [
        ("backward", "fork"),
        ("backward", "persistent"),
        ("fetch", "fork"),
        ("fetch", "persistent"),
        ("fetch", "spawn"),
        ("save", "fork"),
        ("backward", "started early"),
        ("fetch", "started early"),
    ],
)
def test_a_signal_to_the_whole_group_saves_a_finished_step(tmp_path, moment, how):
    import torch

    from tests.loop import signalled

    command = [sys.executable, signalled.__file__, tmp_path, moment, how]
    trainer = subprocess.Popen(command, start_new_session=True)
    assert trainer.wait(timeout=200) == 75
    eventually(lambda: not group_members(trainer.pid))

    [checkpoint] = tmp_path.iterdir()
    assert checkpoint == Checkpoints(tmp_path).latest()
    step = int(checkpoint.name.rpartition("-")[2])
    assert step == signalled.STEP or (moment == "fetch" and 0 < step < signalled.STEP)
    model = signalled.build()
    for index in range(step):
        signalled.learn(model, signalled.Numbers()[index][None])
    saved = torch.load(checkpoint / "model.pt")
    assert all(torch.equal(saved[name], value) for name, value in model.state_dict().items())


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1])
def test_a_signal_saves_and_skips_the_evaluation(recorder, train, action, number):
    save, evaluate = action(), action()
    with recorder(save=save, evaluate=evaluate, eval_every="4 steps") as rec:
        train(rec, 3)
        signal.raise_signal(number)
        assert save.steps == []
        assert train(rec, 9) == Due(stop=True)
    assert (save.steps, evaluate.steps) == ([4], [])
    assert (rec.status().stop_reason, rec.exit_code) == ("signal", 75)


def test_a_signal_cuts_an_evaluation_short(recorder, train, action):
    seen, save = [], action()

    def evaluate(step):
        for batch in rec.batches(range(1, 501)):
            seen.append(batch)
            if batch == 2:
                signal.raise_signal(signal.SIGTERM)
        rec.record(recorded=1.0)
        return {"returned": 1.0}

    with recorder(save=save, evaluate=evaluate, eval_every="3 steps") as rec:
        train(rec, 9)
    assert (seen, save.steps, rec.status().scalars) == ([1, 2], [3], {})


def test_an_earlier_handler_runs_once_after_the_save_and_is_restored(recorder, train):
    events = []

    def handler(number, frame):
        events.append("handler")

    before = signal.signal(signal.SIGUSR1, handler)
    try:
        with recorder(save=lambda step: events.append("save")) as rec:
            signal.raise_signal(signal.SIGUSR1)
            signal.raise_signal(signal.SIGUSR1)
            train(rec, 1)
        assert events == ["save", "handler"]
        assert signal.getsignal(signal.SIGUSR1) is handler
    finally:
        signal.signal(signal.SIGUSR1, before)


def test_a_loop_that_ignores_the_stop_does_not_outlive_the_signal(recorder, train, action):
    save = action()

    def script():
        with recorder(save=save) as rec:
            signal.raise_signal(signal.SIGTERM)
            for _ in range(100):
                train(rec, 1)

    with pytest.raises(RuntimeError, match=r"if rec\.due\.stop: break"):
        script()
    assert save.steps == [1]


def test_a_loop_that_saves_by_itself_sees_a_signal_that_came_between_epochs(recorder):
    with recorder(total_epochs=9, eval_every="1 epoch") as rec:
        for _ in rec.epochs():
            for _ in rec.batches(range(3)):
                if rec.step().save:
                    with rec.saving():
                        pass
            signal.raise_signal(signal.SIGTERM)
    assert (rec.status().step, rec.status().unsaved_steps) == (4, 0)


def test_a_signal_ends_the_skipping_of_batches(recorder):
    def loader():
        for batch in range(100):
            drawn.append(batch)
            if batch == 2:
                signal.raise_signal(signal.SIGTERM)
            yield batch

    with recorder(total_steps=50) as first:
        for _ in first.batches(range(100)):
            first.step()
    drawn = []
    with recorder() as rec:
        rec.load_state_dict(first.state_dict())
        assert list(rec.batches(loader())) == []
    assert (drawn, rec.exit_code, rec.status().step) == ([0, 1, 2], 75, 50)


def test_the_signals_can_be_chosen(recorder, train):
    before = signal.getsignal(signal.SIGTERM)
    with recorder(signals=[signal.SIGUSR2]) as rec:
        assert signal.getsignal(signal.SIGTERM) is before
        signal.raise_signal(signal.SIGUSR2)
        assert train(rec, 1).stop


def test_ctrl_c_interrupts_at_once(recorder, train, action):
    save = action()
    rec = recorder(save=save)
    with pytest.raises(KeyboardInterrupt), rec:
        train(rec, 1).stop or signal.raise_signal(signal.SIGINT)
    assert (save.steps, rec.exit_code) == ([], 1)


def test_a_run_on_another_thread_works_without_signals(recorder, train, action):
    save = action()

    def script():
        with recorder(total_steps=3, save=save) as rec:
            train(rec, 3)

    thread = threading.Thread(target=script)
    thread.start()
    thread.join()
    assert save.steps == [3]


def wait_to_be_terminated(ready):
    ready.set()
    time.sleep(100)


def test_a_forked_child_can_still_be_terminated(recorder, train):
    context = multiprocessing.get_context("fork")
    with recorder() as rec:
        ready = context.Event()
        child = context.Process(target=wait_to_be_terminated, args=[ready])
        child.start()
        ready.wait()
        child.terminate()
        child.join()
        assert (child.exitcode, train(rec, 1).stop) == (-signal.SIGTERM, False)
