"""Each example is stopped by SIGTERM and run again. They run in this process, to save imports."""

import os
import runpy
import signal
import sys

import pytest

from tests.support import ROOT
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
