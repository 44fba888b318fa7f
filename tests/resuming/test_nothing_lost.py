import gc
import logging
import os
import signal
import weakref

import pytest
import torch
from torch.utils.data import DataLoader

from tests.resuming.conftest import bias_in, counter
from tests.resuming.test_on_ranks import Touches, flip_a_bit
from trainmon import Checkpoints, Recorder


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_resume_says_so_in_one_line(count, out, caplog):
    caplog.set_level(logging.INFO)
    assert count(2) == [1, 2]
    caplog.clear()
    assert count(3) == [3]
    said = [text for text in caplog.messages if text.startswith("resum")]
    assert said == [f"resumed at step 2 from {out / 'step-00000002'}"]


def test_a_finished_run_says_so_and_trains_nothing(count, out, caplog):
    caplog.set_level(logging.INFO)
    count(2)
    before = files_in(out)
    assert count(2) == []
    assert len([text for text in caplog.messages if "already complete at step 2" in text]) == 1
    assert files_in(out) == before


def optimizer(kind=torch.optim.SGD, parameters=1):
    return {"optimizer": kind([torch.nn.Parameter(torch.ones(1)) for _ in range(parameters)])}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"model": counter(2), "state": optimizer()}, r"(?s)state\['model'\].*size mismatch"),
        ({"state": optimizer(parameters=2)}, r"state\['optimizer'\] does not fit"),
        (
            {"state": optimizer(torch.optim.Adam)},
            r"state\['optimizer'\].* has SGD where .* has Adam",
        ),
        ({}, r"state\['optimizer'\].*`state` does not"),
        ({"state": optimizer() | {"ema": counter()}}, r"state\['ema'\].*no such entry"),
    ],
)
def test_a_checkpoint_that_does_not_fit_is_an_error_and_stays(arguments, message, count, out):
    count(2, optimizer(), save_every="1 steps")
    before = files_in(out)
    with pytest.raises(ValueError, match=message):
        count(5, **arguments)
    assert files_in(out) == before
    assert count(3, optimizer()) == [3]


def truncate(path):
    path.write_bytes(path.read_bytes()[:-30])


def zero_the_weights(path):
    weights = torch.load(path, weights_only=True)["weight"].numpy().tobytes()
    path.write_bytes(path.read_bytes().replace(weights, bytes(len(weights))))


@pytest.mark.parametrize(
    ("file", "damage"),
    [
        ("model.pt", truncate),
        ("model.pt", zero_the_weights),
        ("model.pt", os.remove),
        ("model.pt", lambda path: path.write_bytes(b"")),
        ("model.pt", lambda path: torch.save(Touches(path.parents[1] / "ran"), path)),
        ("trainmon/rank-0.pt", flip_a_bit),
        ("trainmon/rank-0.pt", lambda path: torch.save([], path)),
    ],
)
def test_a_damaged_checkpoint_is_passed_over_loudly_and_kept(file, damage, count, out, caplog):
    count(1)
    count(2)
    damage(out / "step-00000002" / file)
    assert count(9, save_every="1 steps") == list(range(2, 10))
    [error] = [record.getMessage() for record in caplog.records if record.levelno >= logging.ERROR]
    assert "step-00000002 is damaged" in error
    assert len(list(out.glob("step-00000002*damaged*/trainmon"))) == 1
    assert not (out / "ran").exists()


def test_a_run_does_not_start_afresh_where_every_checkpoint_is_damaged(count, out):
    count(1)
    truncate(out / "step-00000001/model.pt")
    before = files_in(out)
    with pytest.raises(ValueError, match=r"no checkpoint in .* can be resumed from.*model\.pt"):
        count(2)
    assert files_in(out) == before


@pytest.mark.parametrize(
    "error", [PermissionError(13, "Permission denied"), RuntimeError("can't allocate memory")]
)
def test_a_file_that_cannot_be_read_here_is_not_taken_for_damage(error, count, out, monkeypatch):
    def refuse(path, **options):
        raise error

    count(1)
    count(2)
    monkeypatch.setattr(torch, "load", refuse)
    with pytest.raises(type(error)):
        count(3)
    assert Checkpoints(out).latest().name == "step-00000002"


def test_a_checkpoint_from_a_later_release_is_not_taken_for_damage(count, out):
    count(1)
    count(2)
    torch.save({"format": 99}, out / "step-00000002/trainmon/rank-0.pt")
    with pytest.raises(ValueError, match="newer trainmon"):
        count(3)


def test_what_a_save_callback_wrote_in_the_manuals_layout_resumes(count, out, caplog):
    model = counter()

    def save(step):
        state = {"model": model.state_dict(), "recorder": rec.state_dict()}
        return Checkpoints(out).save(step, lambda folder: torch.save(state, folder / "state.pt"))

    with Recorder(save=save, serve=False) as rec:
        model.bias.data += 1
        rec.step()
    assert count(2) == [2]
    assert "it has no random state" in caplog.text


def test_an_unwritable_folder_is_found_before_the_first_step(recorder, out):
    out.write_text("")
    with pytest.raises(OSError, match="can't save checkpoints in"), recorder({"model": counter()}):
        pytest.fail("training began")


def test_two_live_runs_cannot_share_a_folder(recorder, count):
    with recorder({"model": counter()}), pytest.raises(RuntimeError, match=str(os.getpid())):
        count(1)
    assert count(1) == [1]


def test_a_finished_recorder_keeps_no_model_alive(recorder):
    model = counter()
    alive = weakref.ref(model)
    gc.disable()
    try:
        with recorder({"model": model, "extra": {"all": [model.bias]}}) as rec:
            for _ in rec.epochs():
                for _ in rec.batches([1, 2]):
                    rec.step()
        del model
        assert alive() is None
    finally:
        gc.enable()


def ctrl_c():
    signal.raise_signal(signal.SIGINT)


LOOPS = {
    "steps": lambda rec: rec.steps(),
    "batches": lambda rec: (batch for _ in rec.epochs() for batch in rec.batches(range(9))),
    "own": lambda rec: range(9),
}


@pytest.mark.parametrize("loop", LOOPS)
def test_the_first_ctrl_c_finishes_the_step_saves_and_raises(loop, recorder, out):
    model = counter()

    def train():
        with rec:
            for step in LOOPS[loop](rec):
                if step == 2:
                    ctrl_c()
                model.bias.data += 1
                rec.step()
            pytest.fail("the code after the loop ran")

    rec = recorder({"model": model}, total_steps=9)
    with pytest.raises(KeyboardInterrupt):
        train()
    assert bias_in(Checkpoints(out).latest()) == 3
    assert (rec.status().stop_reason, rec.status().unsaved_steps) == ("signal", 0)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_a_second_ctrl_c_raises_at_once(recorder, out):
    with recorder({"model": counter()}):
        ctrl_c()
        with pytest.raises(KeyboardInterrupt):
            ctrl_c()
    assert Checkpoints(out).latest() is None


def test_ctrl_c_after_the_last_save_raises_at_once(recorder, out):
    with recorder({"model": counter()}, total_steps=1) as rec:
        for _ in rec.steps():
            rec.step()
        assert Checkpoints(out).latest()
        with pytest.raises(KeyboardInterrupt):
            ctrl_c()


def test_ctrl_c_is_not_lost_where_the_loop_leaves_before_a_step(recorder, out):
    def train():
        with recorder({"model": counter()}) as rec:
            rec.step()
            ctrl_c()

    with pytest.raises(KeyboardInterrupt):
        train()
    assert Checkpoints(out).latest().name == "step-00000001"


def test_the_scripts_own_handler_for_ctrl_c_stays(recorder):
    heard = []
    signal.signal(signal.SIGINT, lambda *_: heard.append("own"))
    try:
        with recorder({"model": counter()}) as rec:
            ctrl_c()
            assert (heard, rec.step().stop) == (["own"], False)
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.mark.slow
def test_loader_workers_survive_the_ctrl_c_that_a_terminal_sends_them_too(recorder, out):
    import multiprocessing

    def train():
        with recorder({"model": counter()}) as rec:
            for index, _ in enumerate(rec.batches(DataLoader(range(40), num_workers=1))):
                if index == 0:
                    [worker] = multiprocessing.active_children()
                    os.kill(worker.pid, signal.SIGINT)
                    ctrl_c()
                if index == 20:
                    rec.step()

    with pytest.raises(KeyboardInterrupt):
        train()
    assert Checkpoints(out).latest().name == "step-00000001"


@pytest.mark.parametrize(("save_every", "saves"), [(None, 1), ("off", 0)])
def test_a_run_saves_by_time_unless_that_is_turned_off(save_every, saves, recorder, clock):
    with recorder(
        {"model": counter()}, clock=clock, save_every=save_every, grace_period="1h"
    ) as rec:
        clock.advance(600)
        rec.step()
    assert rec.status().counters.checkpoints["time"] == saves


def test_checkpoints_that_have_lost_their_markers_are_not_passed_over_in_silence(
    count, out, caplog
):
    count(1)
    count(2)
    (out / "step-00000002/.trainmon-checkpoint.json").unlink()
    assert count(1) == []
    assert "passing over" in caplog.text
    (out / "step-00000001/.trainmon-checkpoint.json").write_text("")
    with pytest.raises(ValueError, match="the marker is missing or damaged"):
        count(3)
