"""Right programs stay right. They are built from users' habits and harmless edits, and must give torch's samples."""

import contextlib
import itertools
import logging
import multiprocessing
import random
import warnings

import numpy as np
import pytest
import torch
from torch.utils.data import IterableDataset, get_worker_info

import surefeed

ROWS = 60


def in_helper(order):
    return order


class Stream(IterableDataset):
    """Each habit is one choice. Every mix gives each worker samples of its own, or repeats on purpose."""

    def __init__(self, chance):
        self.order = chance.choice(["fixed", "own", "local", "counted"])
        self.share = chance.choice(["info", "init", "ticket", "quota", "resampled", "endless"])
        self.after = chance.choice(["nothing", "random", "numpy", "torch"])
        self.form = chance.choice(["row", "numbered", "labelled", "noisy", "dict"])
        self.logs, self.helper = chance.random() < 0.5, chance.choice([in_helper, list])
        self.own, self.epoch, self.place = random.Random(1), 0, None
        self.tickets = multiprocessing.Value("i", 0) if self.share == "ticket" else None

    def rows(self):
        rows, self.epoch = list(range(ROWS)), self.epoch + 1
        if self.order != "fixed":
            {"own": self.own, "local": random.Random(7), "counted": random.Random(self.epoch)}[self.order].shuffle(rows)
        return self.helper(rows)

    def mine(self, rows):
        if self.share == "ticket":
            with self.tickets.get_lock():
                self.tickets.value += 1
                return rows[self.tickets.value % 2 :: 2]
        if self.share == "init":
            return rows[self.place[0] :: self.place[1]]
        info = get_worker_info()
        if self.share == "quota":
            return random.sample(range(400), 30 + info.id)
        if self.share == "resampled":
            return [row for start in random.Random(info.seed).choices(range(6), k=8) for row in rows[start::6]]
        return rows[info.id :: info.num_workers]

    def __iter__(self):
        if self.logs:
            logging.debug("worker %d starts", get_worker_info().id)
        mine = self.mine(self.rows()) if self.share != "endless" else []
        if self.after != "nothing":
            shuffles = {"random": lambda n: random.sample(range(n), n), "numpy": np.random.permutation}
            mine = [mine[place] for place in shuffles.get(self.after, torch.randperm)(len(mine))]
        return self.samples(mine) if self.share != "endless" else self.for_ever()

    def samples(self, mine):
        for number, row in enumerate(mine):
            yield self.sample(number, row)

    def for_ever(self):
        while True:
            yield from self.samples(np.random.permutation(ROWS).tolist())

    def sample(self, number, row):
        noise = random.random() if self.form in ("noisy", "dict") else 0.0
        forms = {"row": row, "numbered": (number, row), "labelled": (row, number % 3), "noisy": (row, noise)}
        return forms.get(self.form, {"step": number, "x": (row, noise)})


class Wrapper(IterableDataset):
    def __init__(self, inner):
        self.inner = inner

    def __iter__(self):
        alias = self.inner
        yield from alias


def take_place(worker):
    info = get_worker_info()
    getattr(info.dataset, "inner", info.dataset).place = worker, info.num_workers


def epochs(kind, seed):
    chance = random.Random(seed)
    torch.manual_seed(seed)
    stream = Stream(chance)
    workers = 2 if stream.share == "ticket" else chance.choice([2, 3])
    options = {"worker_init_fn": take_place} if stream.share == "init" else {}
    options |= {"persistent_workers": chance.random() < 0.3, "drop_last": chance.random() < 0.3}
    dataset = Wrapper(stream) if chance.random() < 0.4 else stream
    loader = kind(dataset, chance.choice([1, 4, 7]), num_workers=workers, collate_fn=list, **options)
    with contextlib.closing(loader) if kind is surefeed.DataLoader else contextlib.nullcontext():
        found = [*itertools.islice(loader, 150)] if stream.share == "endless" else [list(loader), list(loader)]
    if stream.share != "ticket":
        return found
    return [sum(map(len, epoch)) for epoch in found]  # who gets which ticket is a race


@pytest.mark.parametrize("seed", range(80))
def test_a_right_stream_gives_torchs_batches(seed):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "This stream begins each epoch|Most of this stream's samples")
        assert epochs(surefeed.DataLoader, seed) == epochs(torch.utils.data.DataLoader, seed)


class Table:
    def __init__(self, chance, seed):
        kind = chance.choice([random.Random, np.random.default_rng, np.random.RandomState])
        self.habit, self.seed, self.rows = chance.choice(["split", "in step", "init"]), seed, None
        self.generators = [kind(seed), kind(seed)]

    def __len__(self):
        return 24

    def __getitem__(self, index):
        first, second = self.generators
        if self.habit == "split":
            self.rows = self.rows or sorted(range(24), key=lambda _: first.random())
            return self.rows[index]
        return first.random() - second.random() if self.habit == "in step" else first.random()


def seed_table(worker):
    table = get_worker_info().dataset
    first = table.generators[0]
    if isinstance(first, np.random.Generator):
        first.bit_generator.state = np.random.default_rng(table.seed + worker).bit_generator.state
    else:
        first.seed(table.seed + worker)


@pytest.mark.parametrize("seed", range(20))
def test_a_right_dataset_with_generators_gives_torchs_samples(seed):
    def run(kind):
        chance = random.Random(seed)
        table = Table(chance, seed)
        options = {"worker_init_fn": seed_table} if table.habit == "init" else {}
        loader = kind(table, 4, num_workers=chance.choice([1, 2, 3]), collate_fn=list, **options)
        return [list(loader) for _ in range(3)]

    assert run(surefeed.DataLoader) == run(torch.utils.data.DataLoader)
