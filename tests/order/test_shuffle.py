"""`shuffle=True` with a seed."""

import itertools

import numpy as np
import pytest
from support import flat

from surefeed import DataLoader
from surefeed._position.shuffle import Permutation


@pytest.mark.timeout(20)
def test_a_billion_indices():
    loader = DataLoader(range(10**9), batch_size=1000, shuffle=True, seed=0)
    values = flat(itertools.islice(loader, 5))
    assert len(set(values)) == 5000 and np.histogram(values, 10, (0, 10**9))[0].min() > 400


def test_permutations_are_whole_and_even():
    for size in [*range(40), 4097, 10_001]:
        assert sorted(Permutation(size, 1, 2).take(0, size)) == list(range(size))
    firsts = np.bincount([Permutation(5, 0, epoch).take(0, 1)[0] for epoch in range(1000)])
    assert firsts.min() > 150
