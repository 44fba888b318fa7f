"""Saves that fail, and saves that go on in the background."""

import threading
from concurrent.futures import Future

import pytest

import trainmon


def test_a_failed_save_is_counted_and_tried_again_soon(recorder, train, warnings):
    tried = []

    def save(step):
        tried.append(step)
        if len(tried) < 3:
            raise OSError("disk full")

    with recorder(save=save, save_every="1h") as rec:
        train(rec, 3615)
        assert (rec.status().last_checkpoint, rec.status().unsaved_steps) == (None, 3615)
        train(rec, 100)
        status = rec.status()
        assert tried == [3600, 3610, 3630]
    assert (status.counters.checkpoint_failures, status.counters.checkpoints["retry"]) == (2, 1)
    assert (status.unsaved_steps, status.unsaved_seconds) == (85, 85)
    assert ["disk full" in warning for warning in warnings()] == [True, True]


@pytest.mark.parametrize("plan", [3, None])
@pytest.mark.parametrize("background", [False, True])
def test_a_failed_last_save_raises(recorder, train, plan, background):
    def save(step):
        if not background:
            raise OSError("disk full")
        future = Future()
        threading.Timer(0.01, future.set_exception, [OSError("disk full")]).start()
        return future

    with pytest.raises(OSError, match="disk full"), recorder(total_steps=plan, save=save) as rec:
        train(rec, 3)
    assert (rec.exit_code, rec.status().counters.checkpoint_failures) == (1, 1)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("how", ["save", "async_save"])
def test_a_failure_of_torch_distributed_checkpoint_is_a_failed_save(recorder, train, tmp_path, how):
    import torch.distributed.checkpoint as dcp

    (tmp_path / "1").write_text("in the way")

    def save(step):
        return getattr(dcp, how)({"recorder": rec}, checkpoint_id=tmp_path / str(step))

    with recorder(save=save) as rec:
        rec.request_checkpoint()
        train(rec, 2)
    assert (rec.status().counters.checkpoint_failures, rec.status().unsaved_steps) == (1, 0)
    fresh = recorder()
    dcp.load({"recorder": fresh}, checkpoint_id=tmp_path / "2")
    assert fresh.status().step == 2


def test_a_failed_last_save_raises_through_sys_exit(recorder, train):
    def script():
        with recorder(total_steps=1, save=lambda step: future) as rec:
            train(rec, 1)
            future.set_exception(OSError("disk full"))
            raise SystemExit(rec.exit_code)

    future = Future()
    with pytest.raises(OSError, match="disk full"):
        script()


def test_a_failure_in_the_loops_own_save_is_its_to_catch(recorder, train):
    with recorder() as rec:
        train(rec, 1)
        with pytest.raises(OSError, match="disk full"), rec.saving():
            raise OSError("disk full")
        assert rec.status().counters.checkpoint_failures == 1
        assert train(rec, 10).save


def test_one_background_save_at_a_time(recorder, train):
    futures = {}

    def save(step):
        return futures.setdefault(step, Future())

    with recorder(save=save, save_every="2 steps") as rec:
        train(rec, 8)
        assert (list(futures), rec.status().save_in_flight) == ([2], True)
        assert rec.status().last_checkpoint is None
        futures[2].set_result("/checkpoints/2")
        last = rec.status().last_checkpoint
        assert (last.step, last.path, last.duration_seconds) == (2, "/checkpoints/2", 6)
        train(rec, 1)
        assert list(futures) == [2, 9]
        futures[9].set_result(None)


@pytest.mark.parametrize("spoil", [Future.cancel, lambda f: f.set_exception(OSError("lost"))])
def test_a_failed_background_save_is_tried_again(recorder, train, spoil):
    first = Future()
    with recorder(save=lambda step: first if step == 1 else None) as rec:
        rec.request_checkpoint()
        train(rec, 5)
        spoil(first)
        train(rec, 12)
        assert rec.status().last_checkpoint.step == 15


def test_an_open_future_prunes_nothing_and_holds_the_exit(recorder, train, tmp_path):
    checkpoints, writing = trainmon.Checkpoints(tmp_path, keep=1), Future()

    def write(folder):
        (folder / "weights").touch()
        return writing if checkpoints.latest() else None

    def save(step):
        return checkpoints.save(step, write)

    with recorder(save=save, save_every="1 step") as rec:
        train(rec, 1)
        first = checkpoints.latest()
        rec.request_stop()
        assert train(rec, 1).stop
        assert (checkpoints.latest(), rec.status().last_checkpoint.step) == (first, 1)
        threading.Timer(0.05, writing.set_result, [None]).start()
    assert rec.status().last_checkpoint.path == str(checkpoints.latest()) != str(first)
    assert not first.exists()


def test_the_last_save_waits_for_the_one_in_flight(recorder, train):
    first, events = Future(), []

    def save(step):
        events.append(f"{step} begun")
        return first if step == 2 else None

    with recorder(total_steps=3, save=save, save_every="2 steps") as rec:
        train(rec, 2)
        threading.Timer(0.05, lambda: (events.append("resolving"), first.set_result(None))).start()
        train(rec, 1)
    assert events.index("resolving") < events.index("3 begun")
    assert rec.status().last_checkpoint.step == 3


def test_the_loop_can_hand_over_a_future(recorder, train):
    future = Future()
    with recorder() as rec:
        train(rec, 1)
        with rec.saving() as saving:
            saving.path, saving.future = "here", future
        train(rec, 1)
        assert rec.status().last_checkpoint is None
        future.set_result(object())
        assert (rec.status().last_checkpoint.path, rec.status().unsaved_steps) == ("here", 1)


def test_a_save_within_an_evaluation_keeps_its_own_time(recorder, train, clock):
    with recorder() as rec:
        train(rec, 1)
        with rec.evaluating():
            clock.advance(10)
            with rec.saving():
                clock.advance(3)
    status = rec.status()
    assert (status.last_evaluation_seconds, status.phase_seconds["save"]) == (10, 3)
