import random

import numpy as np
import pytest
import torch
from support import Calling, Sharded, flat, own_share

from surefeed import DataLoader


class Jitter:
    def __init__(self):
        self.legacy, self.new, self.plain = np.random.RandomState(0), np.random.default_rng(0), random.Random(0)
        self.parts = [{"torch": torch.Generator().manual_seed(0)}]

    def __call__(self, _):
        last = torch.rand((), generator=self.parts[0]["torch"], dtype=torch.float64)
        return np.array([self.legacy.rand(), self.new.random(), self.plain.random(), last])


def test_with_a_seed_each_is_seeded_for_each_batch_and_the_trainers_are_left_alone(Loader):
    def epochs(**options):
        loader = Loader(Calling(jitter), 2, seed=1, **options)
        return flat(loader) + flat(loader)

    jitter = Jitter()
    found = epochs()
    assert len(set(flat(found))) == 64 and found == epochs(num_workers=2) == epochs(
        num_workers=1, persistent_workers=True
    )
    assert (jitter(0) == Jitter()(0)).all()


def test_each_of_many_parts_is_reached():
    parts = torch.utils.data.ConcatDataset([Calling(Jitter(), 1) for _ in range(150)])
    assert len(set(flat(flat(DataLoader(parts, 10, seed=0, num_workers=1))))) == 600


def test_a_streams_transform_is_seeded_and_its_own_shuffle_is_not():
    class Shuffled(Sharded):
        def __iter__(self):
            order = self.shuffler.permutation(self.length)
            return (np.append(self.function(0), order[at]) for at in own_share(self.length))

    stream = Shuffled(Jitter())
    stream.shuffler = np.random.default_rng(0)
    rows = np.array(flat(DataLoader(stream, 2, num_workers=2, seed=0)))
    assert sorted(rows[:, 4]) == list(range(20)) and len(set(rows[:, :4].flat)) == 80


@pytest.mark.filterwarnings("ignore::UserWarning:albumentations")
def test_albumentations(monkeypatch):
    monkeypatch.setenv("NO_ALBUMENTATIONS_UPDATE", "1")
    import albumentations

    crop, picture = albumentations.RandomCrop(1, 1), np.arange(500 * 500, dtype="f4").reshape(500, 500)
    for transform in (crop, albumentations.Compose([crop])):
        dataset = Calling(lambda _, transform=transform: transform(image=picture)["image"].item(), 16)
        for seed in (None, 0):
            torch.manual_seed(0)
            loader = DataLoader(dataset, 2, num_workers=2, seed=seed)
            assert len(set(flat(loader) + flat(loader))) == 32
