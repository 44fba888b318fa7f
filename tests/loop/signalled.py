"""Trains with loader workers, and signals its own process group: signalled.py FOLDER MOMENT HOW."""

import subprocess
import sys
import time
from pathlib import Path

import torch
from torch.utils.data import DataLoader, Dataset

import trainmon

STEP = 9


def signal_everyone():
    for _ in range(4):
        # From another process, as Slurm's is: workers rightly obey a SIGTERM from the trainer.
        subprocess.run(["sh", "-c", "kill -TERM 0"])
        time.sleep(0.05)


class Numbers(Dataset):
    def __init__(self, signal_at=None):
        self.signal_at = signal_at

    def __len__(self):
        return 200

    def __getitem__(self, index):
        if index == self.signal_at:
            time.sleep(0.5)  # until the trainer waits for this very batch
            signal_everyone()
        return torch.full((3,), index / 100)


def build():
    torch.manual_seed(0)
    return torch.nn.Linear(3, 1)


def learn(model, batch, during_backward=lambda _: None):
    loss = model(batch).square().sum()
    loss.register_hook(during_backward)
    model.zero_grad()
    loss.backward()
    for weights in model.parameters():  # torch.optim would double the time to start
        weights.data -= 0.1 * weights.grad


def main(folder, moment, how):
    model = build()
    loader = DataLoader(
        Numbers(STEP - 1 if moment == "fetch" else None),
        num_workers=2,
        persistent_workers=how in ("persistent", "started early"),
        multiprocessing_context="spawn" if how == "spawn" else "fork",
    )
    if how == "started early":
        next(iter(loader))

    def write(checkpoint):
        if moment == "save":
            signal_everyone()
        torch.save(model.state_dict(), checkpoint / "model.pt")

    def during_backward(_):
        if moment == "backward" and rec.status().step == STEP - 1:
            signal_everyone()

    def save(step):
        return trainmon.Checkpoints(folder).save(step, write)

    every = f"{STEP} steps" if moment == "save" else None
    with trainmon.Recorder(save=save, save_every=every, serve=False) as rec:
        # A generator hides the loader from trainmon, as frameworks do.
        for batch in rec.batches(batch for batch in loader):
            learn(model, batch, during_backward)
            rec.step()
    return rec.exit_code


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]), *sys.argv[2:]))
