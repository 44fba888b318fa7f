"""A plain PyTorch loop. Stop it or kill it, and run it again: it ends with the same weights."""

import sys

import torch
from torch.utils.data import DataLoader, TensorDataset

import trainmon

torch.manual_seed(0)
inputs = torch.randn(2048, 16)
dataset = TensorDataset(inputs, inputs.sum(1, keepdim=True))
loader = DataLoader(dataset, batch_size=32, shuffle=True)
activation = torch.nn.Sequential(torch.nn.ReLU(), torch.nn.Dropout(0.1))
model = torch.nn.Sequential(torch.nn.Linear(16, 64), activation, torch.nn.Linear(64, 1))
optimizer = torch.optim.AdamW(model.parameters())

state = {"model": model, "optimizer": optimizer}
rec = trainmon.Recorder(total_epochs=100, state=state, checkpoints="checkpoints", save_every="15m")
with rec:
    for _ in rec.epochs():
        for x, y in rec.batches(loader):
            loss = torch.nn.functional.mse_loss(model(x), y)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            rec.step(loss=loss, samples=len(x))
sys.exit(rec.exit_code)
