"""Fine-tunes a language model on a text file, packed into full sequences as it is read.

    python transformers_trainer.py book.txt --model distilbert/distilgpt2

Like many packed datasets, this one declares its number of lines, which is far more than it yields.
trainmon says so after the first pass, and corrects the plan and the ETA.
"""

import argparse
import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

from trainmon.integrations.transformers import TrainmonCallback


class Packed(torch.utils.data.IterableDataset):
    def __init__(self, lines, tokenizer, length=64):
        self.lines, self.tokenizer, self.length = lines, tokenizer, length

    def __len__(self):
        return len(self.lines)

    def __iter__(self):
        ids = []
        for line in self.lines:
            ids += self.tokenizer(line)["input_ids"]
            while len(ids) >= self.length:
                sequence, ids = torch.tensor(ids[: self.length]), ids[self.length :]
                yield {"input_ids": sequence, "labels": sequence}


parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("text", type=Path)
parser.add_argument("--model", default="distilbert/distilgpt2")
parser.add_argument("--epochs", type=int, default=3)
options = parser.parse_args()

tokenizer = AutoTokenizer.from_pretrained(options.model)
lines = options.text.read_text(encoding="utf-8").splitlines(keepends=True)
held_out = len(lines) // 10
monitor = TrainmonCallback(save_every="15m")
trainer = Trainer(
    AutoModelForCausalLM.from_pretrained(options.model),
    TrainingArguments(
        "checkpoints",
        num_train_epochs=options.epochs,
        per_device_train_batch_size=2,
        eval_strategy="epoch",
        save_total_limit=2,
        include_num_input_tokens_seen="all",
    ),
    train_dataset=Packed(lines[held_out:], tokenizer),
    eval_dataset=list(Packed(lines[:held_out], tokenizer)),
    callbacks=[monitor],
)
trainer.train(resume_from_checkpoint=monitor.latest(trainer))
sys.exit(monitor.recorder.exit_code)
