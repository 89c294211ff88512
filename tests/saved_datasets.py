"""The datasets whose states lie in `format_3_cures.json`."""

import random

import numpy as np
from support import Sharded, own_share
from torch.utils.data import DistributedSampler, IterableDataset

from surefeed import DataLoader


class Whole(IterableDataset):
    def __iter__(self):
        return iter(random.sample(range(20), 20))


class ShuffledThenShared(IterableDataset):
    def __iter__(self):
        rows = list(range(24))
        random.shuffle(rows)
        for place in own_share(24):
            yield rows[place]


class CountsEpochs(IterableDataset):
    def __init__(self):
        self.epoch, self.rng = 0, np.random.default_rng(1)

    def __iter__(self):
        self.epoch += 1
        rows = self.rng.permutation(24) + 100 * self.epoch
        for place in own_share(24):
            yield int(rows[place])


class Long(Sharded):
    def __len__(self):
        return self.length


class Held:
    def __init__(self):
        self.rng = np.random.default_rng(3)

    def __len__(self):
        return 12

    def __getitem__(self, index):
        return self.rng.random()


LOADERS = {
    "unsharded": lambda: DataLoader(Whole(), 2, num_workers=2),
    "shuffled then shared": lambda: DataLoader(ShuffledThenShared(), 2, num_workers=2),
    "shuffled then shared, with seed": lambda: DataLoader(ShuffledThenShared(), 2, num_workers=2, seed=4),
    "counts epochs": lambda: DataLoader(CountsEpochs(), 2, num_workers=2),
    "joined tails": lambda: DataLoader(Long(int, 30), 4, num_workers=2, drop_last=True),
    "held generator": lambda: DataLoader(Held(), 2, num_workers=2, seed=4),
    "no set_epoch": lambda: DataLoader(range(12), 2, sampler=DistributedSampler(range(12), 1, 0)),
}
