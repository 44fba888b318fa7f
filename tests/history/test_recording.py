"""What one process keeps."""

import json
import math
import subprocess
import sys
import time

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_array_equal

import trainmon
from tests.support import ROOT, program, tries
from trainmon.runs.find import find_history
from trainmon.runtime.history.origin import without_secrets
from trainmon.runtime.history.reading import curves

NAN = math.nan


def test_five_spikes_and_a_nan_in_5000_quick_steps_stand_at_their_steps():
    losses = [1 / step for step in range(1, 5001)]
    for step in (7, 1000, 2049, 4097, 5000):
        losses[step - 1] = 100.0 + step
    losses[2999] = NAN
    with trainmon.Recorder("quick", total_steps=5000, serve=False) as rec:
        for done in rec.steps():
            rec.step(loss=losses[done])

    frame = pd.DataFrame(trainmon.history("quick"))
    assert list(frame) == ["step", "timestamp_seconds", "step_seconds", "loss"]
    assert frame["step"].tolist() == list(range(1, 5001))
    assert_array_equal(frame["loss"], losses)
    loss = curves(find_history("quick"), points=50)["series"]["scalars/loss"]
    spikes = [step for step, high in zip(loss["high_step"], loss["high"], strict=True) if high > 9]
    assert (spikes, loss["not_finite"]) == ([7, 1000, 2049, 4097, 5000], [[3000, 1]])


def test_a_steps_time_leaves_out_the_pauses_that_its_timestamp_counts(recorder, clock):
    with recorder(evaluate=lambda step: clock.advance(30), eval_every="2 steps") as rec:
        began = time.time()
        for seconds in (1, 2, 3, 4, 5):
            clock.advance(seconds)
            rec.step()
    history = trainmon.history("test")
    assert history["step_seconds"].tolist() == [1, 2, 3, 4, 5]
    assert np.diff(history["timestamp_seconds"]) == pytest.approx([2, 33, 4, 35])
    assert history["timestamp_seconds"][0] == pytest.approx(began + 1, abs=60)


def test_scores_stand_at_their_step_alone(recorder):
    with recorder(evaluate=lambda step: {"accuracy": step / 10}, eval_every="2 steps") as rec:
        rec.record(baseline=1)
        for step in range(1, 6):
            rec.step(loss=step, rare=step if step == 4 else None)
            if step == 3:
                with rec.evaluating():
                    rec.record(own=torch.tensor(0.25), loss=-1, absent=None)
                    rec.record(own=0.5)
    history = trainmon.history("test")
    assert_array_equal(history["accuracy"], [NAN, 0.2, NAN, 0.4, NAN])
    assert_array_equal(history["own"], [NAN, NAN, 0.5, NAN, NAN])
    assert_array_equal(history["rare"], [NAN, NAN, NAN, 4, NAN])
    assert history["loss"].tolist() == [1, 2, 3, 4, 5]
    assert_array_equal(history["eval_loss"], [NAN, NAN, -1, NAN, NAN])
    found = find_history("test")
    assert curves(found)["series"]["scalars/baseline"]["step"] == [0]
    scores = [(e["step"], e["scores"]) for e in found.events() if e["kind"] == "evaluate"]
    assert scores == [(2, {"accuracy": 0.2}), (3, {"own": 0.5, "loss": -1}), (4, {"accuracy": 0.4})]


def test_a_score_that_is_called_loss_replaces_no_steps_loss_also_after_a_resume(recorder):
    with recorder(evaluate=lambda step: {"loss": 0.5, "top": step % 2 or None}) as rec:
        for loss in (1.0, 99.0):
            rec.request_evaluation()
            rec.step(loss=loss)
        assert rec.status().scalars == {"loss": 0.5, "top": 1}
        rec.step(loss=3.0)
    with recorder() as resumed:
        resumed.load_state_dict(rec.state_dict())
        with resumed.evaluating():
            resumed.record(loss=torch.tensor(0.25))
    history = trainmon.history("test")
    assert (history["loss"].tolist(), history["eval_loss"].tolist()) == (
        [1, 99, 3],
        [0.5, 0.5, 0.25],
    )
    scores = [event["scores"] for event in find_history("test").events() if "scores" in event]
    assert scores == [{"loss": 0.5, "top": 1}, {"loss": 0.5}, {"loss": 0.25}]


def test_every_kind_of_number_is_kept_exactly(recorder):
    class Lazy(torch.Tensor):
        pass

    values = [
        0.1,
        3,
        True,
        np.float32(0.1),
        torch.tensor(0.1),
        torch.tensor([2.5]).as_subclass(Lazy),
    ]
    values += [torch.tensor(n).as_subclass(Lazy) for n in (np.float16(1), 100_001)]
    values += [1e-310, torch.tensor(7).as_subclass(Lazy), -math.inf, 1.7e308]
    with recorder() as rec:
        for value in values:
            rec.step(x=value)
    assert trainmon.history("test")["x"].tolist() == [float(value) for value in values]


def test_any_name_has_a_column_of_its_own(recorder):
    names = [
        "step",
        "step_",
        "step_seconds",
        "samples_per_second",
        "",
        "../a\n=b",
        "\udc80",
        "損失",
    ]
    with recorder() as rec:
        rec.step(samples=1, **{name: float(index) for index, name in enumerate(names)})
    history = {name: column.tolist() for name, column in trainmon.history("test").items()}
    del history["timestamp_seconds"]
    assert history == {
        "step": [1], "step_seconds": [0], "step__": [0], "step_": [1], "step_seconds_": [2],
        "samples_per_second": [3], "": [4], "../a\n=b": [5], "\\udc80": [6], "損失": [7],
    }  # fmt: skip


def test_a_run_with_no_step_has_empty_columns(recorder):
    with recorder():
        pass
    assert pd.DataFrame(trainmon.history("test")).shape == (0, 3)
    assert curves(find_history("test"))["last_step"] is None


def test_every_event_is_kept_where_the_status_has_the_last_few(recorder):
    def train():
        with recorder(save=lambda step: f"out/{step}", save_every="1 step") as rec:
            for _ in range(tries(1500)):
                rec.step()
            raise OSError("the end")

    with pytest.raises(OSError, match="the end"):
        train()
    events = find_history("test").events()
    saves = [(event["step"], event["path"]) for event in events if event["kind"] == "save"]
    assert saves == [(step, f"out/{step}") for step in range(1, tries(1500) + 1)]
    assert (events[0]["kind"], events[-1]["text"]) == ("start", "Raised an error: OSError: the end")


@pytest.mark.parametrize("how", ["argument", "variable"])
def test_it_can_be_turned_off(recorder, monkeypatch, run_dir, how):
    if how == "variable":
        monkeypatch.setenv("TRAINMON_HISTORY", " Off")
    with recorder(history=False if how == "argument" else None) as rec:
        rec.step(loss=1.0)
    assert rec.status().scalars == {"loss": 1}
    assert not (run_dir / "history").exists()
    with pytest.raises(LookupError, match="test has no history"):
        trainmon.history("test")


def test_only_its_owner_can_read_it(recorder, run_dir):
    with recorder() as rec:
        rec.step(loss=1.0)
    paths = [run_dir / "history", *(run_dir / "history").rglob("*")]
    assert {path.stat().st_mode & 0o077 for path in paths} == {0}


@pytest.mark.slow
def test_it_keeps_the_command_and_the_scripts_commit_but_no_secret(tmp_path, run_dir, monkeypatch):
    script = tmp_path / "code" / "train.py"
    script.parent.mkdir()
    script.write_text("import trainmon\nwith trainmon.Recorder() as rec:\n    rec.step()\n")
    git = [program("git"), "-C", script.parent, "-c", "user.name=a", "-c", "user.email=a@b"]
    for command in ("init", "add .", "-c commit.gpgsign=false commit -m first"):
        subprocess.run([*git, *command.split()], check=True, capture_output=True)
    commit = subprocess.check_output([*git, "rev-parse", "HEAD"], text=True).strip()
    for name, value in {"CLOUD_KEY": "hunter1", "TRAINMON_TOKEN": "hunter2"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    arguments = ["code/train.py", "--lr", "3e-4", "--monitor", "hunter2"]
    subprocess.run([sys.executable, *arguments], cwd=tmp_path, check=True)

    attempt = find_history("train").latest
    assert attempt.command[1:] == (*arguments[:-1], "***")
    assert (attempt.working_directory, attempt.git_commit) == (str(tmp_path), commit)
    assert not any(b"hunter" in path.read_bytes() for path in attempt.path.iterdir())
    assert json.loads((attempt.path / "attempt.json").read_text())["format"] == 1


@pytest.mark.parametrize(
    ("typed", "kept"),
    [
        ("--hub_token hf_1 --push", "--hub_token *** --push"),
        (
            "--Token=abc wandb.api_key=k --db-password -x",
            "--Token=*** wandb.api_key=*** --db-password ***",
        ),
        (
            "https://me@store/a@b pg://u:p@ss@h pg://u:p/s@h",
            "https://***@store/a@b pg://***@h pg://***@h",
        ),
        (
            "https://h:80/a@b?n=1&api_key=z bot://12:AB/c",
            "https://h:80/a@b?n=1&api_key=*** bot://***/c",
        ),
        ("++wandb.token=x --wandb-key x", "++wandb.token=*** --wandb-key ***"),
        ("--max-tokens 9 --eos-token </s> --use_auth_token --lr 1", None),
    ],
)
def test_what_looks_like_a_secret_is_hidden(typed, kept):
    assert " ".join(without_secrets(typed.split(), ())) == (kept or typed)


def test_a_secret_url_that_begins_with_another_is_hidden_whole():
    urls = ["json://host/a", "json://host/a-secret"]
    assert without_secrets([",".join(urls)], urls) == ("***,***",)
