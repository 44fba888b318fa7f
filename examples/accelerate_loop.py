"""A loop with Accelerate and gradient accumulation, for `python` or `accelerate launch`."""

import sys

import torch
from accelerate import Accelerator
from torch.utils.data import DataLoader, TensorDataset

import trainmon

accelerator = Accelerator(gradient_accumulation_steps=4)
torch.manual_seed(0)
inputs = torch.randn(2048, 16)
dataset = TensorDataset(inputs, inputs.sum(1, keepdim=True))
loader = DataLoader(dataset, batch_size=8, shuffle=True)
activation = torch.nn.Sequential(torch.nn.ReLU(), torch.nn.Dropout(0.1))
model = torch.nn.Sequential(torch.nn.Linear(16, 64), activation, torch.nn.Linear(64, 1))
optimizer = torch.optim.AdamW(model.parameters())
model, optimizer, loader = accelerator.prepare(model, optimizer, loader)

state = {"model": model, "optimizer": optimizer}
if accelerator.scaler:  # with fp16
    state["scaler"] = accelerator.scaler
rec = trainmon.Recorder(total_epochs=100, state=state, checkpoints="checkpoints", save_every="15m")
samples = 0
with rec:
    for _ in rec.epochs():
        for x, y in rec.batches(loader):
            with accelerator.accumulate(model):
                loss = torch.nn.functional.mse_loss(model(x), y)
                accelerator.backward(loss)
                optimizer.step()
                optimizer.zero_grad()
            samples += len(x)
            if accelerator.sync_gradients:  # the optimizer has really stepped
                rec.step(loss=loss, samples=samples)
                samples = 0
accelerator.end_training()
sys.exit(rec.exit_code)
