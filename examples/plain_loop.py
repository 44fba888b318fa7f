"""A plain PyTorch loop. Stop it with `trainmon stop` or SIGTERM, and run it again to resume."""

import sys

import torch
from torch.utils.data import DataLoader, TensorDataset

import trainmon

torch.manual_seed(0)
inputs = torch.randn(2048, 16)
loader = DataLoader(TensorDataset(inputs, inputs.sum(1, keepdim=True)), batch_size=32)
model = torch.nn.Sequential(torch.nn.Linear(16, 64), torch.nn.ReLU(), torch.nn.Linear(64, 1))
optimizer = torch.optim.AdamW(model.parameters())
checkpoints = trainmon.Checkpoints("checkpoints")


def save(step):
    state = {name: part.state_dict() for name, part in parts.items()}
    return checkpoints.save(step, lambda folder: torch.save(state, folder / "state.pt"))


rec = trainmon.Recorder(total_epochs=100, save=save, save_every="15m")
parts = {"model": model, "optimizer": optimizer, "recorder": rec}
if latest := checkpoints.latest():
    for name, state in torch.load(latest / "state.pt").items():
        parts[name].load_state_dict(state)

with rec:
    for _ in rec.epochs():
        for x, y in rec.batches(loader):
            loss = torch.nn.functional.mse_loss(model(x), y)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            rec.step(loss=loss, samples=len(x))
sys.exit(rec.exit_code)
