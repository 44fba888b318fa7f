"""Takes a folder and a number of steps."""

import sys
import time

import torch
from transformers import Trainer, TrainingArguments


class Model(torch.nn.Linear):
    def forward(self, rows):
        time.sleep(0.01)
        return {"loss": super().forward(torch.dropout(rows, 0.5, True)).square().mean()}


torch.manual_seed(0)
model, data = Model(4, 1), [{"rows": row} for row in torch.randn(32, 4)]
arguments = TrainingArguments(
    sys.argv[1], max_steps=int(sys.argv[2]), save_strategy="no", report_to=[], use_cpu=True
)
Trainer(model, arguments, train_dataset=data).train()
print("weights:", model.weight.tolist())
