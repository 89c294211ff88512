import pytest
import torch
from torch.utils.data import RandomSampler

from surefeed import DataLoader
from surefeed._position import shuffle


def two_epochs(kind, size, **options):
    torch.manual_seed(3)
    loader = kind(range(size), 1000, sampler=RandomSampler(range(size), **options))
    return [(batch.tolist(), torch.rand(()).item()) for _ in range(2) for batch in loader]


@pytest.mark.parametrize("options", [{}, {"num_samples": 9000}, {"replacement": True}])
@pytest.mark.parametrize("size", [4097, 8192])
def test_the_order_and_the_draws_around_it_are_those_of_torch(size, options):
    assert two_epochs(DataLoader, size, **options) == two_epochs(torch.utils.data.DataLoader, size, **options)


def test_it_is_taken_with_this_torch_but_not_once_the_program_has_changed_the_sampler(monkeypatch):
    sampler = RandomSampler(range(5000))
    assert type(shuffle.iterate(sampler)) is not type(iter(sampler))
    monkeypatch.setattr(RandomSampler, "__iter__", lambda self: reversed(range(len(self))))
    assert next(shuffle.iterate(sampler)) == 4999
