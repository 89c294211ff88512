import functools
import io
import itertools
import json
import random
import time
from pathlib import Path

import numpy as np
import pytest
import saved_datasets
import torch
from support import Calling, Sharded, Stateful, flat, noise
from torch.utils import data

import surefeed
from surefeed import DataLoader, LoaderWarning, Mixture, ShardStream


def through_a_file(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def check_every_step(make, remake=None, live=False):
    """A state from any step of two epochs gives the rest of its epoch, and then the same next epoch."""
    loader, states, epochs = make(), [], []
    for epoch in range(3):
        batches = iter(loader)
        epochs.append([])
        states.append((epoch, 0, loader.state_dict()))
        for batch in batches:
            epochs[-1].append(batch.tolist())
            states.append((epoch, len(epochs[-1]), loader.state_dict()))
        states.append((epoch, None, loader.state_dict()))
    assert len(epochs[0]) > 2
    for epoch, step, state in states:
        if epoch == 0 or (epoch == 1 and step in (1, None)):
            resumed = loader if live else (remake or make)()
            resumed.load_state_dict(through_a_file(state))
            assert resumed.state_dict() == state
            if step is not None:
                assert [batch.tolist() for batch in resumed] == epochs[epoch][step:], (epoch, step)
            assert [batch.tolist() for batch in resumed] == epochs[epoch + 1], (epoch, step)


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
        lambda: {"sampler": data.DistributedSampler(range(9), 1, 0, seed=4), "seed": 0},
        lambda: {"sampler": Counting()},
    ],
)
def test_the_order_is_exact_with_any_seeded_sampler(order, workers):
    check_every_step(lambda: DataLoader(range(9), batch_size=2, num_workers=workers, **order()))


class Buckets:
    """It draws from NumPy's global generator at its start, and from `random`'s as it goes."""

    def __iter__(self):
        indices = np.random.permutation(9).tolist()
        while indices:
            yield [indices.pop(random.randrange(len(indices))) for _ in range(min(2, len(indices)))]


def chunks():
    rows = surefeed.ArrayDataset(np.arange(9))
    return {"dataset": rows, "sampler": surefeed.ChunkSampler(rows)}


SAMPLERS = {
    "shuffle": lambda: {"shuffle": True},
    "random": lambda: {"sampler": data.RandomSampler(range(9))},
    "weighted": lambda: {"sampler": data.WeightedRandomSampler([1.0] * 9, 9)},
    "subset": lambda: {"sampler": data.SubsetRandomSampler(range(9))},
    "buckets": lambda: {"batch_sampler": Buckets(), "batch_size": 1},
    "chunks": chunks,
}


@pytest.mark.parametrize("live", [False, True])
@pytest.mark.parametrize("name", SAMPLERS)
def test_a_seed_reaches_every_kind_of_sampler_in_new_and_live_loaders(name, live):
    def make(seed=0):
        options = {"dataset": Calling(noise, 9), "batch_size": 2, "num_workers": int(live), "persistent_workers": live}
        torch.rand(3), np.random.rand(), random.random()
        return DataLoader(seed=seed, **options | SAMPLERS[name]())

    check_every_step(make, live=live)
    loader = make()
    first, second = flat(loader), flat(loader)
    loader.load_state_dict({})
    assert flat(loader) == first != second and (name == "chunks" or first != flat(make(seed=1)))


def test_a_state_dict_that_raises_reaches_the_caller(Loader):
    class Failing(Stateful):
        def state_dict(self):
            return {"done": self.done, "shards": {}["table"] if self.done == 3 else None}

    for workers in (0, 1):
        batches = iter(loader := Loader(Failing(), batch_size=None, num_workers=workers))
        assert list(itertools.islice(batches, 3)) == [0, 1, 2]
        with pytest.raises(RuntimeError, match=r"state_dict.*KeyError: 'table'") as caught:
            loader.state_dict()
        assert type(caught.value.__cause__) is KeyError and next(batches) == 3 and loader.state_dict()["batches"] == 4


@pytest.mark.parametrize(
    ("path", "value"),
    [
        ("order origin", None),
        ("order origin generators torch", "0000"),
        ("order origin generators", {}),
        ("order origin epochs", []),
        ("order origin states", [None, [1]]),
        ("order state", []),
        ("workers", []),
        ("rank_seeds", [1]),
        ("earlier", [[2]]),
    ],
)
def test_damage_within_a_state_is_refused_on_loading(path, value):
    loader = DataLoader(range(10), batch_size=2, shuffle=True)
    next(iter(loader))
    *parents, last = path.split()
    functools.reduce(dict.get, parents, (state := loader.state_dict())["details"][0])[last] = value
    with pytest.raises(ValueError, match=f"damaged.*{last}"):
        loader.load_state_dict(state)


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
    loader.state_dict()["details"][0]["order"].clear()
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
        ({"format": 5}, "format 5"),
        ({"format": None}, "'format'"),
        ({"batches": "2"}, "'batches'"),
        ({"batches": 99}, "'batches'"),
        ({"details": ({},)}, "is missing"),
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


def check_saved_state(file, name, loader):
    saved = json.loads((Path(__file__).parent / file).read_text())[name]
    loader.load_state_dict(saved["state"])
    assert flat(loader) == saved["rest"]


def saved_loaders():
    table = surefeed.ArrayDataset(np.arange(12))
    return {
        "seed": DataLoader(Calling(noise, 12), batch_size=2, shuffle=True, seed=5),
        "generator": DataLoader(range(12), batch_size=2, shuffle=True, generator=torch.Generator()),
        "stream": DataLoader(Stateful(int, 12), batch_size=2, num_workers=2),
        "chunks": DataLoader(table, batch_size=2, sampler=surefeed.ChunkSampler(table, seed=1)),
    }


@pytest.mark.parametrize("name", ["seed", "generator", "stream", "chunks"])
def test_states_of_format_1_still_open(name):
    check_saved_state("format_1.json", name, saved_loaders()[name])


def saved_in_format_3():
    def shards(rank, replicas, workers):
        stream = surefeed.ShardStream([9, 20, 14], range, shuffle_buffer=6, rank=rank, num_replicas=replicas)
        return DataLoader(stream, 2, num_workers=workers)

    return {
        "shards": shards(1, 2, 2),
        "resharded": shards(0, 1, 0),
        "replayed": DataLoader(Sharded(), 2, num_workers=2),
    }


@pytest.mark.filterwarnings("ignore:This stream has no exact state")
@pytest.mark.parametrize("name", ["shards", "resharded", "replayed"])
def test_states_of_format_3_still_open(name):
    check_saved_state("format_3.json", name, saved_in_format_3()[name])


class LargeState:
    def __init__(self):
        self.total, self.asked = 0, torch.zeros(()).share_memory_()

    def __len__(self):
        return 80

    def __getitem__(self, index):
        self.total += index + random.randrange(5)
        return self.total

    def state_dict(self):
        self.asked += 1
        return {"total": self.total, "table": " " * 40_000, "costly": time.sleep(0.02)}

    def load_state_dict(self, state):
        self.total = state["total"]


@pytest.mark.parametrize("stop", [7, 40])
def test_a_large_state_of_a_map_style_dataset_is_seldom_taken_and_resumes_exactly(stop):
    def make():
        return DataLoader(LargeState(), 2, shuffle=True, seed=0, num_workers=2, persistent_workers=True)

    with make() as first, make() as second:
        batches = iter(first)
        list(itertools.islice(batches, stop + (stop == 40)))
        second.load_state_dict(first.state_dict())
        assert flat(second) == (flat(batches) or flat(first)) and first.dataset.asked < 20


def mixture(workers):
    sources = [
        ShardStream(range(n, 4), lambda shard: range(9 * shard, 9 * shard + 9), shuffle_buffer=4) for n in (0, 3)
    ]
    return DataLoader(Mixture(sources, [2, 1], length=30), 2, num_workers=workers)


def saved_in_format_4():
    large = DataLoader(LargeState(), 8, seed=0, num_workers=1)
    return {"mixture": mixture(2), "large state": large} | {
        **saved_loaders(),
        **saved_in_format_3(),
        **{name: make() for name, make in saved_datasets.LOADERS.items()},
    }


@pytest.mark.filterwarnings("ignore::surefeed.LoaderWarning")
@pytest.mark.parametrize("name", json.loads((Path(__file__).parent / "format_4.json").read_text()))
def test_states_of_format_4_still_open(name):
    check_saved_state("format_4.json", name, saved_in_format_4()[name])


@pytest.mark.filterwarnings("ignore:This stream has no exact state")
@pytest.mark.parametrize("name", saved_datasets.LOADERS)
def test_states_of_format_3_go_on_as_their_epoch_began(name):
    check_saved_state("format_3_cures.json", name, saved_datasets.LOADERS[name]())


def test_a_sampler_with_another_order_is_refused():
    class Unseeded:
        def __iter__(self):
            return iter(np.random.default_rng().permutation(100).tolist())

    loader = DataLoader(range(100), 10, sampler=Unseeded())
    next(iter(loader))
    loader.load_state_dict(loader.state_dict())
    with pytest.raises(ValueError, match="another order"):
        iter(loader)


def saved_in_format_2():
    def bad(index):
        return 1 // (index != 1) * index

    return {
        "weighted": DataLoader(range(12), 2, sampler=data.WeightedRandomSampler([1.0] * 12, 12), seed=3),
        "resharded": DataLoader(range(30), 2, sampler=data.DistributedSampler(range(30), 3, 1), seed=0),
        "skipped": DataLoader(Calling(bad), 2, sampler=[1, 0, 2, 1, 3, 4], max_skipped_samples=1),
    }


@pytest.mark.parametrize("name", ["weighted", "resharded", "skipped"])
def test_states_of_format_2_still_open(name):
    check_saved_state("format_2.json", name, saved_in_format_2()[name])
