"""Datasets that can only be read in order."""

from torch.utils.data import IterableDataset

BATCH = 2


class Stream(IterableDataset):
    def __init__(self, items):
        self.items = items

    def __iter__(self):
        return iter(self.items)


class SizedStream(Stream):
    """Yields one number of batches, and declares another. Each framework gives it its `rows`."""

    def __init__(self, batches, *, declares):
        super().__init__(self.rows(batches))
        self.declares = declares

    def __len__(self):
        return self.declares * BATCH
