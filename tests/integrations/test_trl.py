"""TRL's SFTTrainer, which packs the texts into rows before the Trainer sees them."""

import random

import pytest
import torch

from tests.integrations.support import terminate, warnings

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("frameworks")]

WORDS = ["<pad>", "<end>", *"abcdefgh"]
TEXTS, TEXT_TOKENS, ROW_TOKENS = 48, 6, 16  # so two whole texts fit in a row


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)  # TRL reports its use


def make_tokenizer():
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    words = Tokenizer(models.WordLevel({word: index for index, word in enumerate(WORDS)}))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="<end>")


def make_job(hf, folder, settings, **args):
    """Two epochs, in steps of two batches of two rows."""
    from datasets import Dataset
    from transformers import LlamaConfig, LlamaForCausalLM
    from trl import SFTConfig, SFTTrainer

    draw = random.Random(0)
    texts = [" ".join(draw.choices(WORDS[2:], k=TEXT_TOKENS - 1)) for _ in range(TEXTS)]
    size = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    ids = {"vocab_size": len(WORDS), "pad_token_id": 0, "bos_token_id": None, "eos_token_id": 1}
    job = hf.Job(folder, settings)
    torch.manual_seed(0)
    job.model = LlamaForCausalLM(
        LlamaConfig(**size, **ids, num_attention_heads=1, attention_dropout=0.1)
    )
    job.trainer = SFTTrainer(
        job.model,
        SFTConfig(
            str(folder),
            packing=True,
            max_length=ROW_TOKENS,
            pad_to_multiple_of=ROW_TOKENS,
            num_train_epochs=2,
            per_device_train_batch_size=2,
            gradient_accumulation_steps=2,
            learning_rate=0.01,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
            use_cpu=True,
            bf16=False,
            **args,
        ),
        train_dataset=Dataset.from_dict({"text": texts}),
        eval_dataset=Dataset.from_dict({"text": texts[:8]}),
        processing_class=make_tokenizer(),
        callbacks=[*filter(None, [job.callback]), job.script],
    )
    return job


@pytest.mark.parametrize(
    ("args", "counted", "steps", "samples", "tokens"),
    [
        ({}, "all", 6, 24, 24 * ROW_TOKENS),
        ({}, "non_padding", 6, 24, TEXTS * TEXT_TOKENS),
        ({"packing_strategy": "wrapped"}, "all", 5, 18, TEXTS * TEXT_TOKENS),
        ({"padding_free": True}, "non_padding", 6, 12, TEXTS * TEXT_TOKENS),
    ],
    ids=["with padding", "without padding", "texts that span rows", "one row a batch"],
)
def test_the_plan_and_the_counts_are_of_packed_rows(
    hf, tmp_path, args, counted, steps, samples, tokens
):
    """The expected figures are those of one epoch."""
    job = make_job(hf, tmp_path, {}, include_num_input_tokens_seen=counted, **args)
    job.look_after(1)
    status = job.train()

    assert job.statuses[1].total_steps == status.step == job.global_step == 2 * steps
    assert (status.samples, status.tokens) == (2 * samples, 2 * tokens)
    assert "mean_token_accuracy" in status.scalars
    assert (status.stop_reason, warnings(status)) == ("completed", [])


def test_a_signal_saves_and_the_resumed_run_ends_as_one_without_trainmon(hf, tmp_path):
    def job():
        settings = {"eval_every": "5 steps"}
        return make_job(hf, tmp_path / "cut", settings, include_num_input_tokens_seen="all")

    bare = make_job(hf, tmp_path / "bare", None)
    bare.train()
    first = job()
    first.at[8] = terminate
    stopped = first.carry_on()
    assert (stopped.stop_reason, first.recorder.exit_code) == ("signal", 75)
    assert (first.checkpoints(), stopped.tokens) == ([8], 8 * 4 * ROW_TOKENS)

    second = job()
    status = second.carry_on()
    assert (first.trained + second.trained, second.weights()) == (bare.trained, bare.weights())
    assert first.evaluations + second.evaluations == [5, 10]
    assert (status.run_id, status.samples, status.tokens) == (stopped.run_id, 48, 48 * ROW_TOKENS)
    assert (status.stop_reason, warnings(status)) == ("completed", [])
