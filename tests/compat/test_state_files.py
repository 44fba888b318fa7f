"""A checkpoint in format 1 of what `state=` writes. It was made by `train(folder, stop_at=4)`."""

import random
import shutil
import signal
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import DataLoader

from trainmon import Recorder

STORED = Path(__file__).with_name("state-files-1")


def train(folder, stop_at=None):
    """Whole numbers alone, so that no release of torch rounds them in another way."""
    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(0)
    model, notes = torch.nn.Linear(1, 1, bias=False), {"seen": [], "sum": np.zeros(1)}
    torch.nn.init.zeros_(model.weight)
    optimizer = torch.optim.SGD(model.parameters(), lr=1, momentum=1)
    loader = DataLoader(range(6), 2, shuffle=True, generator=torch.Generator().manual_seed(1))
    state = {"model": model, "optimizer": optimizer, "notes": notes}
    with Recorder(total_epochs=3, state=state, checkpoints=folder, serve=False) as rec:
        for _ in rec.epochs():
            for batch in rec.batches(loader):
                notes["seen"] += batch.tolist()
                notes["sum"] += random.randrange(9) + np.random.randint(9)
                optimizer.zero_grad()
                model(batch.float().sum(0, keepdim=True) + torch.randint(9, ())).backward()
                optimizer.step()
                if len(notes["seen"]) / 2 == stop_at:
                    signal.raise_signal(signal.SIGTERM)
                rec.step()
    return rec.status().counters.steps, model.weight.item(), notes["seen"], notes["sum"].item()


def test_it_resumes_bit_for_bit(tmp_path):
    steps, *resumed = train(shutil.copytree(STORED, tmp_path / "stored"))
    assert (steps, *resumed) == (5, *train(tmp_path / "undisturbed")[1:])
