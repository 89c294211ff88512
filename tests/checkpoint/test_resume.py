import io
import itertools
import json
import random
from pathlib import Path

import pytest
import torch
from support import Calling, Sharded, Stateful, flat, noise
from torch.utils import data

from surefeed import DataLoader, LoaderWarning


def through_a_file(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def check_every_step(make, remake=None):
    """A state from any step gives the rest of its epoch, and then the same next epoch."""
    loader, states = make(), []
    batches = iter(loader)
    states.append(loader.state_dict())
    first = []
    for batch in batches:
        first.append(batch.tolist())
        states.append(loader.state_dict())
    after, second = loader.state_dict(), [batch.tolist() for batch in loader]
    assert len(first) > 2
    for step, state in enumerate([*states, after]):
        resumed = (remake or make)()
        resumed.load_state_dict(through_a_file(state))
        assert resumed.state_dict() == state
        if state is not after:
            assert [batch.tolist() for batch in resumed] == first[step:], step
        assert [batch.tolist() for batch in resumed] == second, step


@pytest.mark.parametrize("seed", range(6))
def test_with_a_seed_values_are_exact_and_workers_may_change(Loader, seed):
    chance = random.Random(seed)
    options = {"batch_size": chance.choice([2, 3]), "shuffle": seed != 0, "drop_last": seed % 2 == 0, "seed": seed}
    dataset = Calling(noise, chance.randrange(10, 14))
    check_every_step(
        lambda: DataLoader(dataset, num_workers=seed % 3, **options),
        lambda: Loader(dataset, num_workers=(seed + 1) % 3, **options),
    )


class Counting(data.Sampler):
    """Its iterator has the state."""

    def __iter__(self):
        return _Count()


class _Count:
    done = 0

    def __iter__(self):
        return self

    def __next__(self):
        self.done += 1
        if self.done > 9:
            raise StopIteration
        return self.done * 4 % 9

    def state_dict(self):
        return {"done": self.done}

    def load_state_dict(self, state):
        self.done = state["done"]


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(
    "order",
    [
        lambda: {},
        lambda: {"shuffle": True, "generator": torch.Generator().manual_seed(1)},
        lambda: {"sampler": data.WeightedRandomSampler([1.0] * 9, 9, generator=torch.Generator().manual_seed(2))},
        lambda: {"sampler": data.DistributedSampler(range(9), 1, 0, seed=4)},
        lambda: {"sampler": Counting()},
    ],
)
def test_the_order_is_exact_with_any_seeded_sampler(order, workers):
    check_every_step(lambda: DataLoader(range(9), batch_size=2, num_workers=workers, **order()))


def test_the_rest_of_an_unseeded_shuffle_is_exact():
    loader = DataLoader(range(30), batch_size=2, shuffle=True, num_workers=1)
    batches = iter(loader)
    next(batches)
    state, resumed = loader.state_dict(), DataLoader(range(30), batch_size=2, shuffle=True)
    resumed.load_state_dict(state)
    assert flat(resumed) == flat(batches)


@pytest.mark.parametrize("workers", [0, 2])
def test_streams_with_a_state(Loader, workers):
    check_every_step(lambda: Loader(Stateful(noise, 9), batch_size=2, num_workers=workers, seed=0))


@pytest.mark.parametrize("workers", [0, 2])
def test_other_streams_are_replayed_with_a_warning(workers):
    with pytest.warns(LoaderWarning, match="loaded again and dropped"):
        check_every_step(lambda: DataLoader(Sharded(noise, 9), batch_size=2, num_workers=workers, seed=0))


def test_resume_with_concurrency_and_twice_in_a_row():
    def make():
        return DataLoader(range(40), batch_size=3, shuffle=True, seed=0, num_workers=2, concurrency=4, in_order=False)

    seen, state = [], {}
    for count in (3, 4, None):
        with make() as loader:
            loader.load_state_dict(state)
            seen += flat(itertools.islice(loader, count))
            state = loader.state_dict()
    assert sorted(seen) == list(range(40))


def test_what_was_handed_out_is_not_loaded_again():
    loaded = []
    make = lambda: DataLoader(Calling(lambda i: loaded.append(i) or i, 10), batch_size=2, shuffle=True)
    loader, resumed = make(), make()
    head = flat(itertools.islice(loader, 3))
    resumed.load_state_dict(loader.state_dict())
    assert head + flat(resumed) == loaded and sorted(loaded) == list(range(10))


def test_an_empty_state_starts_afresh_and_states_are_fresh_dicts():
    loader = DataLoader(range(10), shuffle=True, seed=0)
    first = flat(loader)
    loader.state_dict()["order"].clear()
    loader.load_state_dict(loader.state_dict())
    loader.load_state_dict({})
    assert flat(loader) == first


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"length": 11}, "length=11"),
        ({"batch_size": 3}, "batch_size=3"),
        ({"world_size": 2}, "world_size=2"),
        ({"seed": 1}, "seed=1"),
        ({"format": 2}, "format 2"),
        ({"format": None}, "'format'"),
        ({"batches": "2"}, "'batches'"),
        ({"batches": 99}, "'batches'"),
        ({"order": {}}, "order.origin"),
    ],
)
def test_a_state_that_does_not_fit_changes_nothing(change, words):
    loader = DataLoader(range(10), batch_size=2, seed=0)
    next(iter(loader))
    state = loader.state_dict()
    loader.load_state_dict(state)
    with pytest.raises(ValueError, match=words):
        loader.load_state_dict(state | change)
    assert flat(loader) == list(range(2, 10))


@pytest.mark.parametrize("change", [{"rank": 1}, {"num_workers": 3}])
def test_a_streams_state_needs_its_own_rank_and_workers(change):
    loader = DataLoader(Stateful())
    next(iter(loader))
    with pytest.raises(ValueError, match=next(iter(change))):
        loader.load_state_dict(loader.state_dict() | change)


def saved_loaders():
    import numpy as np

    import surefeed

    table = surefeed.ArrayDataset(np.arange(12))
    return {
        "seed": DataLoader(Calling(noise, 12), batch_size=2, shuffle=True, seed=5),
        "generator": DataLoader(range(12), batch_size=2, shuffle=True, generator=torch.Generator()),
        "stream": DataLoader(Stateful(int, 12), batch_size=2, num_workers=2),
        "chunks": DataLoader(table, batch_size=2, sampler=surefeed.ChunkSampler(table, seed=1)),
    }


@pytest.mark.parametrize("name", ["seed", "generator", "stream", "chunks"])
def test_states_of_format_1_still_open(name):
    saved = json.loads((Path(__file__).parent / "format_1.json").read_text())[name]
    loader = saved_loaders()[name]
    loader.load_state_dict(saved["state"])
    assert flat(loader) == saved["rest"]
