import random

import numpy as np
import pytest
import torch
from torch.utils.data import BatchSampler, DataLoader, RandomSampler

from tests.runtime.test_console import Terminal, fresh_process
from tests.support import eventually
from trainmon.runtime.counting import count_batches


class Noisy:
    def __len__(self):
        return 8

    def __getitem__(self, index):
        return index + random.random() + np.random.rand() + torch.rand(()).item()


class Packed:
    def __len__(self):
        return 9846

    def __iter__(self):
        return iter(range(4283))


def seeded():
    return torch.Generator().manual_seed(1)


def test_it_counts_what_comes_and_not_what_is_declared(capsys):
    assert (count_batches(Packed()), count_batches([])) == (4283, 0)
    assert capsys.readouterr() == ("", "")


def test_a_generator_is_refused_untouched():
    batches = (n for n in range(3))
    with pytest.raises(TypeError, match="would use up this generator"):
        count_batches(batches)
    assert list(batches) == [0, 1, 2]


@pytest.mark.parametrize(
    "options",
    [
        lambda: {"shuffle": True},
        lambda: {"shuffle": True, "generator": seeded()},
        lambda: {"sampler": RandomSampler(Noisy(), generator=seeded())},
        lambda: {
            "batch_sampler": BatchSampler(RandomSampler(Noisy(), generator=seeded()), 1, False)
        },
        pytest.param(
            lambda: {"shuffle": True, "num_workers": 1, "persistent_workers": True},
            marks=pytest.mark.slow,
        ),
    ],
)
def test_training_sees_the_same_batches_after_a_count(options):
    def two_epochs(count):
        for seed in (random.seed, np.random.seed, torch.manual_seed):
            seed(0)
        loader = DataLoader(Noisy(), **options())
        if count:
            assert count_batches(loader) == 8
        return [batch.item() for _ in range(2) for batch in loader], loader.persistent_workers

    assert two_epochs(count=True) == two_epochs(count=False)


def test_a_terminal_shows_the_count_while_it_lasts():
    class Slow:
        def __iter__(self):
            yield from range(3)
            eventually(lambda: "3 batches" in stderr.getvalue())

    with fresh_process(Terminal()) as stderr:
        assert count_batches(Slow()) == 3
    assert stderr.lines() == [""]
