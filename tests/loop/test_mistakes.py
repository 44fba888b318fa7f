"""Settings as people write them, and the likely mistakes, each of which must say what to do."""

import asyncio
import signal

import numpy as np
import pytest
import torch

from trainmon import Recorder
from trainmon.loop.settings import read_settings


def test_an_argument_beats_a_variable_and_a_blank_variable_is_unset(monkeypatch):
    for name, value in {
        "TRAINMON_SAVE_EVERY": " 15 Min, 500 steps ",
        "TRAINMON_EVAL_EVERY": "1h",
        "TRAINMON_TIME_LIMIT": "",
        "TRAINMON_WINDOW": "  ",
        "TRAINMON_TOTAL_STEPS": "1e5",
        "TRAINMON_SERVE": "No ",
        "TRAINMON_TOKEN": "False",
        "TRAINMON_SIGNALS": "term, SIGUSR2",
        "TRAINMON_PORT": "tcp://10.0.0.1:18666",
    }.items():
        monkeypatch.setenv(name, value)
    settings = read_settings(eval_every="2h")
    assert (str(settings.save_every), str(settings.eval_every)) == ("15m, 500 steps", "2h")
    assert (settings.time_limit, settings.window, settings.total_steps) == (None, 100, 100_000)
    assert (settings.serve, settings.token, settings.port) == (False, False, 18666)
    assert settings.signals == {signal.SIGTERM, signal.SIGUSR2}


@pytest.mark.parametrize(
    ("settings", "error", "advice"),
    [
        ({"save_every": 500}, ValueError, "save_every: 500 has no unit: write '500 steps'"),
        ({"time_limit": "1:30"}, ValueError, "time_limit: '1:30' is ambiguous"),
        ({"total_steps": 0}, ValueError, "total_steps: .*greater than or equal to 1"),
        ({"total_steps": 10.5}, ValueError, "total_steps: .*fractional"),
        ({"signals": ["KILL"]}, ValueError, "signals: SIGKILL"),
        ({"save_evry": "1m"}, TypeError, "did you mean save_every"),
        ({"checkpoint_every": "1m"}, TypeError, "did you mean save_every"),
        ({"save": asyncio.sleep}, TypeError, "can't be `async`"),
        ({"save": "checkpoints/"}, TypeError, r"save\(step\)"),
        ({"evaluate": lambda: None}, TypeError, r"evaluate\(step\)"),
    ],
)
def test_a_bad_argument(settings, error, advice):
    with pytest.raises(error, match=advice):
        Recorder(**settings)


def test_a_plan_from_numpy():
    assert Recorder(total_steps=np.int64(5)).status().total_steps == 5


def test_a_bad_variable_is_named(monkeypatch):
    monkeypatch.setenv("TRAINMON_LOG_EVERY", "often")
    with pytest.raises(ValueError, match="TRAINMON_LOG_EVERY: can't read 'often'"):
        Recorder()


def test_a_bad_token_is_not_shown():
    with pytest.raises(ValueError, match="token") as refusal:
        Recorder(token="my secret")
    assert "secret" not in str(refusal.value)


def test_a_misspelt_variable_warns_and_those_of_kubernetes_do_not(recorder, monkeypatch, warnings):
    for name in ("SAVE_EVERYY", "SERVICE_HOST", "PORT_18666_TCP", "DEMO_PORT"):
        monkeypatch.setenv(f"TRAINMON_{name}", "1m")
    with recorder():
        pass
    assert warnings() == ["TRAINMON_SAVE_EVERYY is ignored: did you mean TRAINMON_SAVE_EVERY?"]


def test_a_host_that_is_not_this_machine_is_refused_and_leaves_nothing(recorder):
    before = signal.getsignal(signal.SIGTERM)
    with pytest.raises(ValueError, match="host"), recorder(serve=True, host="not a host"):
        pass
    assert signal.getsignal(signal.SIGTERM) is before
    with recorder() as rec:
        assert rec.status().name == "test"


@pytest.mark.parametrize("call", ["step", "epochs", "saving", "evaluating"])
def test_outside_the_with(recorder, call):
    rec = recorder()
    with pytest.raises(RuntimeError, match=r"inside `with trainmon\.Recorder"):
        getattr(rec, call)()
    with rec:
        rec.step()
    with pytest.raises(RuntimeError, match="had ended"):
        getattr(rec, call)()


def test_entering_twice(recorder):
    with recorder() as rec:
        pass
    with pytest.raises(RuntimeError, match="make a new one"), rec:
        pass


def test_a_step_inside_an_evaluation(recorder):
    with recorder() as rec, rec.evaluating(), pytest.raises(RuntimeError, match=r"record\(\)"):
        rec.step(val_loss=1.0)


@pytest.mark.parametrize(
    ("values", "error", "advice"),
    [
        ({"loss": torch.ones(8)}, TypeError, r"shape \(8,\).*\.mean\(\)"),
        ({"loss": np.ones((2, 2))}, TypeError, r"shape \(2, 2\)"),
        ({"loss": "0.3"}, TypeError, "loss must be a number, not str"),
        ({"samples": [1, 2]}, TypeError, "samples must be a number"),
        ({"tokens": -1}, ValueError, "tokens counts"),
    ],
)
def test_a_bad_value_counts_no_step(recorder, values, error, advice):
    with recorder() as rec, pytest.raises(error, match=advice):
        rec.step(**values)
    assert rec.status().step == 0
