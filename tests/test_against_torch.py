"""Seeded properties: with the same torch seed, both loaders give the same batches and leave the same generators."""

import collections
import itertools
import random

import numpy as np
import pytest
import torch
from support import Calling, Sharded, assert_same, noise
from torch.utils import data

import surefeed

Pair = collections.namedtuple("Pair", "left right")
LEAVES = [
    lambda i: i,
    lambda i: i / 3,
    lambda i: i % 2 == 0,
    lambda i: f"text {i}",
    lambda i: b"%d" % i,
    lambda i: np.float32(i),
    lambda i: np.full((2, 3), i, "i2"),
    lambda i: np.random.rand(70, 70),
    lambda i: torch.rand(100, 100).T,
    lambda i: torch.rand(3, 64, 64),
    lambda i: torch.full((2,), i, dtype=torch.bfloat16),
    lambda i: torch.empty(0, 3),
    lambda i: torch.tensor(i),
    noise,
]


def random_form(chance, depth=2):
    if not depth or chance.random() < 0.25:
        return chance.choice(LEAVES)
    parts = [random_form(chance, depth - 1) for _ in range(2)]
    build = chance.choice([list, tuple, lambda v: Pair(*v), lambda v: dict(zip("ab", v)), _ordered])
    return lambda i: build([part(i) for part in parts])


def _ordered(values):
    return collections.OrderedDict(zip((2, 1), values))


class Drawing:
    """A sampler that draws from the global generator as it goes."""

    def __init__(self, length):
        self.length = length

    def __iter__(self):
        for _ in range(self.length):
            yield int(torch.randint(self.length, ()))


def random_options(chance):
    length, form = chance.randrange(1, 24), random_form(chance)
    options = {"num_workers": chance.choice([0, 1, 2, 3]), "batch_size": chance.choice([None, 1, 3, 4])}
    options["drop_last"] = bool(options["batch_size"]) and chance.random() < 0.3
    if options["num_workers"]:
        options |= {"persistent_workers": chance.random() < 0.4, "prefetch_factor": chance.choice([None, 1, 3])}
    if chance.random() < 0.3:
        options["generator"] = torch.Generator().manual_seed(5)
    if chance.random() < 0.2:
        options["collate_fn"] = lambda samples: (samples, torch.rand(1))
    if chance.random() < 0.25:
        return options | {"dataset": Sharded(form, length)}
    orders = [
        {},
        {"shuffle": True},
        {"sampler": data.WeightedRandomSampler([1.0] * length, 9)},
        {"sampler": data.SubsetRandomSampler(range(length))},
        {"sampler": Drawing(length)},
        {"sampler": data.DistributedSampler(range(length), 2, 1)},
        {"batch_sampler": data.BatchSampler(Drawing(length), 2, False), "batch_size": 1, "drop_last": False},
    ]
    return options | chance.choice(orders) | {"dataset": Calling(form, length)}


def observe(kind, options, limits):
    torch.manual_seed(1), np.random.seed(1), random.seed(1)
    loader, seen = kind(**options), []
    for epoch, limit in enumerate(limits):
        if isinstance(options.get("sampler"), data.DistributedSampler):
            options["sampler"].set_epoch(epoch)
        seen.append([(batch, torch.rand(())) for batch in itertools.islice(loader, limit)])
    return seen, torch.rand(()), np.random.rand(), random.random()


@pytest.mark.filterwarnings("ignore::surefeed.LoaderWarning", "error::surefeed.FallbackWarning")
@pytest.mark.parametrize("seed", range(80))
def test_same_batches_and_draws(seed):
    options = [random_options(random.Random(seed)) for _ in range(2)]
    limits = (None, 2, None)
    assert_same(observe(surefeed.DataLoader, options[0], limits), observe(data.DataLoader, options[1], limits))


@pytest.mark.parametrize("persistent", [False, True])
def test_same_draws_when_the_schedule_could_deepen(persistent):
    options = {"dataset": Calling(lambda i: random.random(), 900), "shuffle": True, "batch_size": None}
    options |= {"num_workers": 2, "persistent_workers": persistent}
    assert_same(observe(surefeed.DataLoader, options, (600, 50)), observe(data.DataLoader, options, (600, 50)))
