import random

import numpy as np
import pytest
import torch
from support import Calling, Sharded, flat, noise

from surefeed import DataLoader


def test_any_number_of_workers_gives_the_same_epochs(Loader):
    def epochs(**options):
        loader = Loader(Calling(noise, 40), batch_size=3, shuffle=True, seed=7, **options)
        return [flat(loader) for _ in range(2)]

    first, second = expected = epochs()
    assert sorted(row[0] for row in first) == list(range(40))
    assert [row[0] for row in first] != [row[0] for row in second]
    assert len({value for row in first + second for value in row[1:]}) == 240
    for options in ({"num_workers": 1}, {"num_workers": 8}, {"num_workers": 2, "persistent_workers": True}):
        assert epochs(**options) == expected


def test_the_derivation_is_frozen():
    rows = flat(DataLoader(Calling(noise, 10), batch_size=4, shuffle=True, seed=0))
    assert [int(row[0]) for row in rows] == [2, 7, 5, 8, 0, 3, 4, 9, 6, 1]
    assert rows[0][1:] == pytest.approx([0.55047226, 0.34959551, 0.62739466], abs=1e-7)


def test_the_training_processs_generators_are_left_alone():
    def draws(use_loader):
        torch.manual_seed(0), np.random.seed(0), random.seed(0)
        return [noise(0).tolist() for _ in (DataLoader(Calling(noise, 3), seed=1) if use_loader else range(3))]

    assert draws(True) == draws(False)


def test_set_epoch_picks_the_epoch():
    loader = DataLoader(Calling(noise), shuffle=True, seed=0)
    epochs = [flat(loader) for _ in range(3)]
    loader.set_epoch(np.int64(1))
    assert [flat(loader), flat(loader)] == epochs[1:]


def test_set_epoch_reaches_the_sampler_and_persistent_workers(Loader):
    class Knowing(Calling):
        def set_epoch(self, epoch):
            self.function = lambda index: 10 * epoch + index

    sampler = torch.utils.data.DistributedSampler(range(4), 1, 0, shuffle=False)
    loader = Loader(Knowing(int, 4), sampler=sampler, num_workers=2, persistent_workers=True)
    for epoch in (3, 5):
        loader.set_epoch(epoch)
        assert flat(loader) == [10 * epoch + index for index in range(4)] and sampler.epoch == epoch


def test_a_streams_draws_repeat_and_differ_between_workers(Loader):
    one, other = (flat(Loader(Sharded(noise), batch_size=2, num_workers=2, seed=3)) for _ in range(2))
    assert one == other and len({row[1] for row in one}) == 20
