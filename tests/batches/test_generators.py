import contextvars
import functools
import itertools
import random
import threading

import numpy as np
import pytest
import torch
from support import Calling, Sharded, flat

from surefeed import DataLoader


class Jitter:
    def __init__(self, seed=0):
        self.legacy, self.new, self.plain = (
            np.random.RandomState(seed),
            np.random.default_rng(seed),
            random.Random(seed),
        )
        self.parts = [{"torch": torch.Generator().manual_seed(seed)}]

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


def in_a_function_attribute():
    def draw():
        return draw.rng.random()

    draw.rng = random.Random(0)
    return draw


def in_a_cache(size):
    made = functools.lru_cache(size)(random.Random)
    made(0)
    return lambda: made(0).random()


def in_a_thread_local():
    local = threading.local()
    local.rng = random.Random(0)
    return lambda: local.rng.random()


def in_a_context_variable():
    variable = contextvars.ContextVar("rng", default=random.Random(0))  # noqa: B039
    return lambda: variable.get().random()


def behind_keys_that_look_alike():
    keys = [object(), object(), "long" * 20 + "1", "long" * 20 + "2"]
    table = {key: random.Random(0) for key in keys}
    return lambda: (table[keys[0]].random(), table[keys[2]].random())


HIDDEN = {
    "function attribute": in_a_function_attribute,
    "cache": lambda: in_a_cache(None),
    "bounded cache": lambda: in_a_cache(4),
    "thread-local": in_a_thread_local,
    "context variable": in_a_context_variable,
    "keys that look alike": behind_keys_that_look_alike,
    "iterator": lambda: iter(random.Random(0).random, None).__next__,
    "itertools": lambda: functools.partial(next, itertools.starmap(random.Random(0).random, itertools.repeat(()))),
    "bit generator": lambda: functools.partial(lambda bits: np.random.Generator(bits).random(), np.random.PCG64(0)),
}


@pytest.mark.parametrize("name", HIDDEN)
def test_a_generator_is_found_wherever_it_is_held(name, context):
    def draws(**options):
        loader = DataLoader(Calling(lambda _: np.array(draw(), ndmin=1)), 2, **options)
        return flat(loader) + flat(loader)

    draw, workers = HIDDEN[name](), {"num_workers": 2, "multiprocessing_context": context}
    assert {len(set(column)) for column in zip(*draws(**workers))} == {16 - 3}  # but for each worker's first draw
    seeded = draws(seed=0)
    assert {len(set(column)) for column in zip(*seeded)} == {16} and draws(seed=0, **workers) == seeded


def test_numpys_global_bit_generator_is_seeded_as_under_torch():
    bits = np.random.mtrand._rand._bit_generator
    dataset, found = Calling(lambda _: np.random.Generator(bits).random()), []
    for kind in (DataLoader, torch.utils.data.DataLoader):
        torch.manual_seed(0)
        found.append(flat(kind(dataset, 2, num_workers=2)))
    assert found[0] == found[1]


def test_each_of_many_parts_is_reached():
    parts = torch.utils.data.ConcatDataset([Calling(Jitter(seed), 1) for seed in range(150)])
    assert len(set(flat(flat(DataLoader(parts, 10, seed=0, num_workers=1))))) == 600


@pytest.mark.parametrize("seed", [None, 0])
def test_a_streams_own_generators_are_never_touched(seed):
    jitter = Jitter()
    stream = Sharded(lambda index: np.append(jitter(0), index))
    expected = flat(torch.utils.data.DataLoader(stream, 2, num_workers=2))
    assert flat(DataLoader(stream, 2, num_workers=2, seed=seed)) == expected


def test_only_a_workers_first_draw_comes_again_also_in_a_loader_that_is_built_anew():
    dataset = Calling(Jitter())
    draws = [row for _ in range(3) for row in flat(DataLoader(dataset, 2, num_workers=2))]
    assert [len(set(column)) for column in zip(*draws)] == [24 - 5] * 4
    assert draws[:2] == flat(DataLoader(Calling(Jitter(), 2)))


def test_a_later_part_may_build_its_split_on_first_use():
    class Split:
        rng, rows = np.random.default_rng(0), None

        def __call__(self, index):
            self.rows = self.rng.permutation(20) if self.rows is None else self.rows
            return int(self.rows[index])

    parts = torch.utils.data.ConcatDataset([range(20, 30), Calling(Split(), 20)])
    assert sorted(flat(DataLoader(parts, 2, num_workers=2))) == list(range(30))


def test_with_a_seed_a_generators_own_state_counts_and_a_resume_keeps_it():
    def loader(own_seed):
        rng = np.random.default_rng(own_seed)
        return DataLoader(Calling(lambda _: rng.random()), 2, seed=0)

    assert flat(loader(1)) == flat(loader(1)) and not set(flat(loader(1))) & set(flat(loader(2)))
    first, resumed = loader(None), loader(None)
    next(batches := iter(first))
    resumed.load_state_dict(first.state_dict())
    assert flat(resumed) == flat(batches)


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
            assert len(set(flat(loader) + flat(loader))) >= 31  # two crops may meet by chance
        stream = Sharded(dataset.function, 16)
        assert len(set(flat(DataLoader(stream, 2, num_workers=2)))) == 16
