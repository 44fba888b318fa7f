"""Each example is stopped by SIGTERM and run again, mostly in this process, to save imports."""

import os
import runpy
import signal
import subprocess
import sys

import pytest

from tests.demo_support import latest, status, steps_in, weights_in
from tests.support import ROOT, free_port
from trainmon import Recorder

pytestmark = [
    pytest.mark.slow,
    pytest.mark.xdist_group("frameworks"),
    pytest.mark.filterwarnings("ignore:::.*lightning.*"),
]


def tiny_language_model(folder):
    """Returns the example's arguments."""
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

    words = Tokenizer(models.WordLevel({"one": 0, "two": 1}))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder / "model")
    config = GPT2Config(vocab_size=2, n_embd=8, n_layer=1, n_head=1, bos_token_id=0, eos_token_id=0)
    GPT2LMHeadModel(config).save_pretrained(folder / "model")
    (folder / "text").write_text(("one two " * 16 + "\n") * 40)  # 9 batches, and it declares 18
    return ["text", "--model", "model", "--epochs", "2"]


@pytest.mark.parametrize(
    "example", ["plain_loop", "accelerate_loop", "transformers_trainer", "lightning_trainer"]
)
def test_saves_on_sigterm_and_resumes(example, tmp_path, monkeypatch):
    import torch
    from accelerate.state import AcceleratorState

    torch.set_num_threads(1)
    script = str(ROOT / "examples" / f"{example}.py")
    arguments = tiny_language_model(tmp_path) if example == "transformers_trainer" else []
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", [script, *arguments])
    recorders, plain_step = [], Recorder.step

    def step(recorder, **numbers):
        recorders.append(recorder)
        if len(recorders) == 5:
            os.kill(os.getpid(), signal.SIGTERM)
        if len(recorders) == 12:
            recorder.request_stop()
        return plain_step(recorder, **numbers)

    def run():
        AcceleratorState._reset_state(reset_partial_state=True)  # as in a new process
        with pytest.raises(SystemExit) as exited:
            runpy.run_path(script, run_name="__main__")
        return exited.value.code, recorders[-1].status()

    monkeypatch.setattr(Recorder, "step", step)
    code, first = run()
    assert (code, first.step, first.last_checkpoint.step) == (75, 5, 5)
    code, second = run()
    assert (code, second.step, second.last_checkpoint.step) == (0, 12, 12)
    assert (second.run_id, second.counters.steps) == (first.run_id, 7)
    assert second.samples * 5 == first.samples * 12
    assert "loss" in second.scalars


# Runs an example in each folder in turn, up to a step. An epoch has 64 steps on one process.
IN_PARTS = """
import contextlib, os, runpy, sys
from accelerate import Accelerator
from accelerate.state import GradientState

Accelerator.end_training = lambda self: None  # the next part needs the process group
script, top = sys.argv[1], os.getcwd()
for folder, stop in [("straight", 140), *(("in parts", n) for n in (5, 64, 70, 140))]:
    os.environ["TRAINMON_TOTAL_STEPS"] = str(stop)
    os.makedirs(f"{top}/{folder}", exist_ok=True)
    os.chdir(f"{top}/{folder}")
    GradientState._reset_state()  # as in a new process
    with contextlib.suppress(SystemExit):
        runpy.run_path(script, run_name="__main__")
"""


@pytest.mark.parametrize(
    ("example", "ranks"), [("plain_loop", 1), ("accelerate_loop", 1), ("accelerate_loop", 2)]
)
def test_resumes_bit_for_bit(example, ranks, tmp_path, monkeypatch):
    monkeypatch.setenv("ACCELERATE_USE_CPU", "true")
    command = [sys.executable, "-c", IN_PARTS, ROOT / "examples" / f"{example}.py"]
    if ranks > 1:
        torchrun = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
        command = [*torchrun, f"--master-port={free_port()}", "--no-python", *command]
    ended = subprocess.run(command, cwd=tmp_path, stderr=subprocess.PIPE, text=True)
    assert (ended.returncode, ended.stderr.count("resumed at step")) == (0, 3), ended.stderr
    assert "bit for bit" not in ended.stderr
    assert status()["world_size"] == ranks
    straight, in_parts = (latest(tmp_path / f"{f}/checkpoints") for f in ("straight", "in parts"))
    assert steps_in(in_parts) == 140
    assert weights_in(in_parts) == weights_in(straight)
