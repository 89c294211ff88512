"""The rule itself: datasets and streams are built from users' habits in any mix, and workers must give what none do."""

import random

import numpy as np
import pytest
import torch
from torch.utils.data import DistributedSampler, IterableDataset, Subset, get_worker_info

from surefeed import DataLoader

SIZE = 36
DRAWS = {
    "torch": lambda _: torch.rand((), dtype=torch.float64).item(),
    "numpy": lambda _: np.random.rand(),
    "random": lambda _: random.random(),
    "transform": lambda dataset: dataset.transforms[-1](),
}


class Noise:
    def __init__(self, kind):
        self.generator = kind(0)

    def __call__(self):
        return self.generator.random()


class Habits:
    def __init__(self, chance):
        self.draw, self.label = chance.choice(sorted(DRAWS)), np.zeros(1)
        self.transforms = [abs] * 40 + [Noise(chance.choice([random.Random, np.random.default_rng]))]
        self.shuffles = chance.choice(["random", "numpy", "torch", "own", "count"])
        self.shards = chance.random() < 0.6
        self.own, self.epoch = random.Random(1), 0

    def __len__(self):
        return SIZE

    def sample(self, index):
        return int(index), float(self.label[0]), DRAWS[self.draw](self)


class Indexed(Habits):
    __getitem__ = Habits.sample


class Stream(Habits, IterableDataset):
    def __iter__(self):
        order = list(range(SIZE))
        self.epoch += 1
        if self.shuffles == "random":
            random.shuffle(order)
        elif self.shuffles == "numpy":
            np.random.shuffle(order)
        elif self.shuffles == "torch":
            order = torch.randperm(SIZE).tolist()
        elif self.shuffles == "own":
            self.own.shuffle(order)
        else:
            random.Random(self.epoch).shuffle(order)
        info = get_worker_info() if self.shards else None
        for index in order[info.id :: info.num_workers] if info else order:
            yield self.sample(index)


def epochs(seed, workers):
    chance = random.Random(seed)
    torch.manual_seed(seed)
    inner = dataset = chance.choice([Indexed, Stream])(chance)
    options = {"seed": chance.choice([None, None, 1]), "persistent_workers": chance.random() < 0.5 and workers > 0}
    if isinstance(dataset, Indexed):
        dataset = chance.choice([dataset, Subset(dataset, range(SIZE))])
        options |= chance.choice([{"shuffle": True}, {"sampler": DistributedSampler(dataset, 1, 0)}])
    with DataLoader(dataset, 5, num_workers=workers, collate_fn=list, **options) as loader:
        for epoch in range(3):
            inner.label[0] = epoch
            batches = list(loader)
            assert len(batches) == len(loader)
            yield [sample for batch in batches for sample in batch]


@pytest.mark.parametrize("seed", range(40))
def test_workers_give_what_none_do(seed):
    ours, reference = (list(epochs(seed, workers)) for workers in (2 + seed % 2, 0))
    assert [sorted(s[:2] for s in epoch) for epoch in ours] == [sorted(s[:2] for s in epoch) for epoch in reference]
    assert len({sample[2] for epoch in ours for sample in epoch}) == 3 * SIZE
    assert len({tuple(sample[0] for sample in epoch) for epoch in ours}) == 3
