"""The types of `**settings` match the settings, and a type checker holds users to them."""

import inspect
import re
import subprocess
import sys
from typing import get_type_hints

import pytest

from tests.support import ROOT
from trainmon import Recorder
from trainmon.loop.keywords import CallbackSettings, RareSettings
from trainmon.loop.settings import Settings

SPELT_OUT = {
    name: parameter.annotation
    for name, parameter in inspect.signature(Recorder).parameters.items()
    if parameter.kind is not parameter.VAR_KEYWORD
}

IMPORTS = """\
import datetime, signal, trainmon
from trainmon.integrations import lightning, transformers
"""
RIGHT = [
    "trainmon.Recorder(history=False, on_divergence='stop', peak_flops=312e12, watch=None)",
    "trainmon.Recorder(signals=[signal.SIGTERM, 'USR2'], notify=['ntfy://a'], push=False)",
    "trainmon.Recorder(stall_after='10m', mtbf=datetime.timedelta(days=2))",
    "lightning.TrainmonCallback('a', keep=1, save_every=['15m', '1 epoch'], requeue=True)",
    "transformers.TrainmonCallback(save_every_minutes=5, log=print, requeue=True)",
]
WRONG = {
    "trainmon.Recorder(stall_afer='10m')": "call-arg",
    "trainmon.Recorder(stall_after=600)": "arg-type",
    "trainmon.Recorder(on_divergence='halt')": "arg-type",
    "lightning.TrainmonCallback(save=print)": "call-arg",
    "lightning.TrainmonCallback(save_every=500)": "arg-type",
    "transformers.TrainmonCallback(save_steps=500)": "call-arg",
    "transformers.TrainmonCallback(requeue='yes')": "arg-type",
}


def test_the_recorder_types_each_setting_that_it_does_not_spell_out():
    assert RareSettings.__optional_keys__ == Settings.model_fields.keys() - SPELT_OUT.keys()


def test_a_callback_takes_the_recorders_arguments_except_those_that_save_or_evaluate():
    apart = {"name", "state", "checkpoints", "save", "evaluate"}
    passed_on = {name: kind for name, kind in SPELT_OUT.items() if name not in apart}
    assert get_type_hints(CallbackSettings) == passed_on | get_type_hints(RareSettings)
    assert not CallbackSettings.__required_keys__


@pytest.mark.slow
def test_mypy_rejects_a_wrong_name_and_a_wrong_type(tmp_path, monkeypatch):
    pytest.importorskip("mypy", reason="`make test-lowest` lacks it")
    script = IMPORTS + "\n".join([*RIGHT, *WRONG])
    monkeypatch.setenv("MYPYPATH", str(ROOT))
    # Reading torch and the frameworks would take minutes, and the signatures use neither.
    options = ["--no-site-packages", "--ignore-missing-imports", "--follow-imports=silent"]
    command = [sys.executable, "-m", "mypy", *options, "-c", script]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    errors = re.findall(r"^<string>:(\d+): error: .*\[(.+)\]$", done.stdout, re.MULTILINE)
    assert {script.splitlines()[int(line) - 1]: code for line, code in errors} == WRONG, done
