"""The demo's text, and the loaders that cut it into batches."""

from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, DistributedSampler

from trainmon.cli.demo_model import CONTEXT

BATCH_SIZE = 16  # on each rank
MAX_BYTES = 2**30
MAX_HELD_OUT_BYTES = 32 * 1024

Batch = tuple[Tensor, Tensor]


def read_text(path: Path | None) -> bytes:
    if path is None:
        return "\n".join(topics.values()).encode()
    with path.open("rb") as file:
        text = file.read(MAX_BYTES + 1)
    if len(text) > MAX_BYTES:
        raise ValueError(f"{path} is too large: the demo takes up to 1 GiB")
    return text


class Passages(Dataset[Batch]):
    """Runs of bytes, each with the same run one byte later as its target."""

    def __init__(self, text: bytes) -> None:
        self._text = text

    def __len__(self) -> int:
        return (len(self._text) - 1) // CONTEXT

    def __getitem__(self, index: int) -> Batch:
        passage = torch.tensor(list(self._text[index * CONTEXT : (index + 1) * CONTEXT + 1]))
        return passage[:-1], passage[1:]


def loaders(
    text: bytes, workers: int, rank: int, world_size: int
) -> tuple[DataLoader[Batch], DataLoader[Batch]]:
    """One for training and one for the last tenth of the text, which is held out."""
    needed = 2 * world_size * BATCH_SIZE * CONTEXT
    if len(text) < needed:
        raise ValueError(f"the data is too small: {len(text):,} bytes, and {needed:,} are needed")
    split = len(text) - min(len(text) // 10, MAX_HELD_OUT_BYTES)
    training, held_out = Passages(text[:split]), Passages(text[split:])
    # Its order depends on the epoch alone, so a resumed run sees the same batches.
    sampler: DistributedSampler[int] = DistributedSampler(training, world_size, rank)
    return (
        DataLoader(
            training,
            BATCH_SIZE,
            sampler=sampler,
            drop_last=True,
            num_workers=workers,
            persistent_workers=workers > 0,
        ),
        DataLoader(held_out, BATCH_SIZE),
    )
