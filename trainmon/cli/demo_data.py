"""The demo's text, and the loaders that cut it into batches."""

import hashlib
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


class TextHash:
    """An entry for `state` that refuses a checkpoint of other data."""

    def __init__(self, text: bytes) -> None:
        self._digest = hashlib.sha256(text).hexdigest()

    def state_dict(self) -> str:
        return self._digest

    def load_state_dict(self, digest: str) -> None:
        if digest != self._digest:
            raise ValueError("it was trained on other data, and needs the same --data")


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
    sampler: DistributedSampler[int] = DistributedSampler(training, world_size, rank)
    return (
        # The workers are not persistent, since no checkpoint can hold their random state.
        DataLoader(training, BATCH_SIZE, sampler=sampler, drop_last=True, num_workers=workers),
        DataLoader(held_out, BATCH_SIZE),
    )
