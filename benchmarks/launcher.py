"""What `trainmon run` adds to a step of a plain loop, as a share of a step that is next to nothing.

Usage: python benchmarks/launcher.py [PAIRS]   (default: 9)
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time

EPOCHS, BATCHES = 20, 500


def train() -> float:
    """The seconds of a step in the quickest epoch, as other work can only slow one."""
    import torch

    torch.set_num_threads(1)
    model = torch.nn.Linear(8, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    loader = torch.utils.data.DataLoader(torch.randn(8 * BATCHES, 8), batch_size=8)
    epochs = []
    for _ in range(EPOCHS):
        began = time.perf_counter()
        for batch in loader:
            optimizer.zero_grad()
            model(batch).square().mean().backward()
            optimizer.step()
        epochs.append(time.perf_counter() - began)
    return min(epochs) / BATCHES


def step_seconds(*launcher: str) -> float:
    command = [sys.executable, *launcher, __file__, "train"]
    return float(subprocess.run(command, capture_output=True, check=True).stdout)


if __name__ == "__main__":
    if sys.argv[1:] == ["train"]:
        print(train())
        sys.exit()
    with tempfile.TemporaryDirectory() as os.environ["TRAINMON_DIR"]:
        count = int(sys.argv[1]) if sys.argv[1:] else 9
        pairs = [(step_seconds(), step_seconds("-m", "trainmon", "run")) for _ in range(count)]
    plain, watched = (statistics.median(side) * 1e6 for side in zip(*pairs, strict=True))
    low, *_, high = ratios = sorted(ours / theirs for theirs, ours in pairs)
    print(f"{watched:.0f} µs a step against {plain:.0f} µs")
    print(f"ratio {statistics.median(ratios):.2f} ({low:.2f} to {high:.2f})")
