"""Settings as people write them, and the likely mistakes, each of which must say what to do."""

import asyncio
import math
import re
import signal

import numpy as np
import pytest
import torch

from trainmon import Recorder
from trainmon.loop.settings import read_settings
from trainmon.runtime.scalars import MAX_WARNINGS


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
        ({"total_steps": True}, ValueError, "total_steps: a number is needed, not True"),
        ({"total_epochs": np.True_}, ValueError, "total_epochs: a number is needed"),
        ({"total_steps": "15m"}, ValueError, "total_steps: .*'15m'"),
        ({"window": True}, ValueError, "window: a number is needed"),
        ({"peak_flops": True}, ValueError, "peak_flops: a number is needed"),
        ({"signals": [True]}, ValueError, "signals: True is no signal"),
        ({"eval_steps": 500}, TypeError, "did you mean eval_every='500 steps'"),
        ({"val_check_interval": 500}, TypeError, "did you mean eval_every="),
        ({"check_val_every_n_epoch": 1}, TypeError, "did you mean eval_every='1 epoch'"),
        ({"save_steps": 500}, TypeError, "did you mean save_every="),
        ({"save_interval_steps": 500}, TypeError, "did you mean save_every="),
        ({"logging_steps": 500}, TypeError, "did you mean log_every="),
        ({"max_steps": 500}, TypeError, r"did you mean total_steps\?"),
        ({"num_train_epochs": 3}, TypeError, "did you mean total_epochs"),
        ({"max_time": "4h"}, TypeError, "did you mean time_limit"),
        ({"stall_timeout": "5m"}, TypeError, "did you mean stall_after"),
        ({"ddp_timeout": 1800}, TypeError, "no setting 'ddp_timeout'$"),
        ({"time_limit": 0}, ValueError, "time_limit: '0' must be between"),
        ({"save_total_limit": 3}, TypeError, r"Checkpoints\(folder, keep"),
        ({"warmup_steps": 500}, TypeError, "no setting 'warmup_steps'$"),
        ({"save": asyncio.sleep}, TypeError, "can't be `async`"),
        ({"save": "checkpoints/"}, TypeError, r"save\(step\)"),
        ({"evaluate": lambda: None}, TypeError, r"evaluate\(step\)"),
    ],
)
def test_a_bad_argument(settings, error, advice):
    with pytest.raises(error, match=advice):
        Recorder(**settings)


@pytest.mark.parametrize(
    ("name", "text", "meant"),
    [
        *(("total_steps", t, 10**6) for t in ["1e+06", "1E6", "1000000.0", "1,000,000", "1M"]),
        *(("total_steps", t, 16_100) for t in ["16.1k", "16_100", "'16100'"]),
        *(("total_steps", t, None) for t in ["None", "null", '""']),
        *(("token", t, True) for t in ['""', "''", '" "', "1", "null"]),
        ("token", '"abc"', "abc"),
        ("window", "1e3", 1000),
        ("peak_flops", "3.12e+14", 312e12),
        ("serve", '"false"', False),
        ("name", "None", "None"),
        ("name", "'a' or 'b'", "'a' or 'b'"),
        ("time_limit", "off", None),
        ("time_limit", "1 day, 0:00:10", 86410),
        ("signals", "true", {signal.SIGTERM, signal.SIGUSR1}),
        ("signals", '["SIGHUP", 15]', {signal.SIGHUP, signal.SIGTERM}),
    ],
)
def test_a_variable_as_people_set_it(monkeypatch, warnings, name, text, meant):
    monkeypatch.setenv(f"TRAINMON_{name.upper()}", text)
    assert (getattr(read_settings(), name), warnings()) == (meant, [])


def test_signals_that_are_switched_on_are_the_defaults(monkeypatch, warnings):
    defaults = read_settings().signals
    assert read_settings(signals=True).signals == defaults
    assert read_settings(signals=signal.SIGHUP).signals == {signal.SIGHUP}
    assert warnings() == []
    monkeypatch.setenv("TRAINMON_SIGNALS", "1")
    assert read_settings().signals == defaults
    assert ["SIGHUP" in warning for warning in warnings()] == [True]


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


class Unreadable(torch.Tensor):
    def item(self):
        raise RuntimeError("the storage is gone")

    tolist = item


class NoFloat:
    def __float__(self):
        raise ArithmeticError("no value yet")


NO_NUMBERS = [
    (torch.ones(8), r"shape \(8,\).*\.mean\(\)"),
    (torch.ones(0), r"shape \(0,\)"),
    (np.ones((2, 2)), r"shape \(2, 2\)"),
    ("0.3", "not str"),
    (np.str_("0.3"), "not str"),
    (torch.device("cpu"), "not device"),
    ([1, 2], "not list"),
    (1j, "complex"),
    (np.complex64(1j), "complex"),
    (torch.tensor(1j), "complex"),
    (torch.ones((), device="meta"), "meta"),
    (torch.ones(()).as_subclass(Unreadable), "the storage is gone"),
    (NoFloat(), "no value yet"),
    (-(10**400), "too large|can't be"),
]


@pytest.mark.parametrize("name", ["odd", "samples", "tokens"])
@pytest.mark.parametrize(("value", "cause"), NO_NUMBERS, ids=range(len(NO_NUMBERS)))
def test_what_is_no_number_costs_one_warning_and_no_step(
    recorder, train, warnings, name, value, cause
):
    with recorder() as rec:
        train(rec, 3, loss=2.0, **{name: value})
        status = rec.status()
    assert (status.step, status.scalars) == (3, {"loss": 2})
    assert (status.samples, status.tokens) == (None, None)
    (warning,) = warnings()
    assert re.search(f"{name}.*({cause})", warning)


@pytest.mark.parametrize("value", [value for value, _ in NO_NUMBERS], ids=range(len(NO_NUMBERS)))
def test_a_score_that_is_no_number_leaves_the_one_before(recorder, train, warnings, value):
    with recorder(evaluate=lambda step: {"score": value}, eval_every="1 step") as rec:
        rec.record(score=torch.tensor(0.5))
        rec.record(score=value)
        train(rec, 2)
    assert (rec.status().scalars, len(warnings())) == ({"score": 0.5}, 1)


@pytest.mark.parametrize("count", [-1, math.nan, math.inf, torch.tensor(-1)])
def test_an_impossible_count_is_left_out(recorder, train, warnings, count):
    with recorder() as rec:
        for tokens in (5, count, count, 5):
            train(rec, 1, tokens=tokens)
    assert (rec.status().step, rec.status().tokens, len(warnings())) == (4, 10, 1)


def test_ever_new_names_for_text_do_not_flood_the_log(recorder, warnings):
    with recorder() as rec:
        for step in range(300):
            rec.step(**{f"sample {step}": "text"})
    assert len(warnings()) == MAX_WARNINGS
