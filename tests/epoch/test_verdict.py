"""One loop of each kind. Each cause is many times larger than all else, so a busy machine changes no verdict."""

import time

import cuda_model
import pytest
import torch
from support import Calling

import surefeed
from surefeed import DataLoader
from surefeed._base import cuda
from surefeed._epoch.stats import Figures, Setup, judge


def computing(index):
    until = time.process_time() + 0.02
    while time.process_time() < until:
        pass
    return index


def waiting(index):
    return time.sleep(0.02) or index


class Mining:
    def __iter__(self):
        return map(waiting, range(32))


class Lone(torch.utils.data.IterableDataset):
    def __iter__(self):
        return map(waiting, range(64))


LOOPS = {
    "The loader is not the limit": lambda: DataLoader(range(8)),
    "The limit is the sampler": lambda: DataLoader(range(32), 4, sampler=Mining(), num_workers=1),
    "The limit is starting workers": lambda: DataLoader(
        range(8), num_workers=1, worker_init_fn=lambda _: time.sleep(1)
    ),
    "The limit is the samples' CPU time": lambda: DataLoader(Calling(computing, 32), 4),
    "The limit is the samples' waiting": lambda: DataLoader(Calling(waiting, 64), 4, num_workers=1),
    "The limit is collation": lambda: DataLoader(range(32), collate_fn=waiting),
    "The limit is the stream's single reader": lambda: DataLoader(Lone(), 4, num_workers=2),
    "The limit is the copy to the device": lambda: DataLoader(range(32), device="cuda:0"),
}


@pytest.mark.parametrize("words", LOOPS)
def test_the_limit_is_named(words, monkeypatch):
    monkeypatch.setattr(cuda, "runtime", model := cuda_model.Model(0))
    monkeypatch.setattr(model, "hand_over", lambda *_: time.sleep(0.02))
    loader = LOOPS[words]()
    for _ in loader:
        time.sleep(0.2 * ("not the limit" in words))
    assert loader.stats().verdict.startswith(words) and words in str(loader.stats()).splitlines()[0]


@pytest.mark.parametrize("pool_seconds, cores, is_named", [(8, 2, True), (0, 2, False), (8, 64, False)])
def test_pools_of_threads_are_named_where_they_take_each_others_cores(pool_seconds, cores, is_named):
    figures = Figures(100, 10, seconds=5, wait_seconds=5, fetch_seconds=10, pool_seconds=pool_seconds)
    assert ("OPENBLAS_NUM_THREADS=1" in judge(figures, Setup(workers=2, cores=cores)).text) == is_named


def test_the_last_epoch_stands_beside_the_totals():
    loader = DataLoader(range(10), 2)
    list(loader), next(iter(loader)), iter(loader)
    numbers = loader.stats().as_dict()
    assert (numbers["samples"], numbers["last_epoch/samples"]) == (12, 2)
    assert {type(value) for value in numbers.values()} == {int, float} and surefeed.__version__[0].isdigit()
