"""Resume on another number of ranks. tests/programs/many_ranks.py does it with real ones."""

import itertools
import random

import dask.array
import pytest
from support import flat
from torch.utils.data import DistributedSampler

from surefeed import ArrayDataset, ChunkSampler, DataLoader, EvaluationSampler


@pytest.mark.filterwarnings("ignore:This order decodes")
@pytest.mark.parametrize("seed", range(16))
def test_each_sample_comes_once_through_two_changes_and_later_epochs_are_a_new_runs(seed):
    chance = random.Random(seed)
    length = chance.randrange(150, 200)
    rows = ArrayDataset(dask.array.arange(length, chunks=9), cache_bytes=8 * 9 * chance.choice([8, 99]))

    def loaders(replicas, size):
        kind, dataset = (ChunkSampler, rows) if seed % 2 else (DistributedSampler, range(length))
        samplers = [kind(dataset, rank=rank, num_replicas=replicas, seed=5) for rank in range(replicas)]
        return [DataLoader(dataset, size, sampler=sampler, seed=0) for sampler in samplers]

    seen, state = [], None
    for steps in (chance.randrange(4), chance.randrange(1, 4), 2, None):
        shape = chance.choice([1, 2, 3, 4]), chance.choice([2, 3, 5])
        ranks, counts = loaders(*shape), set()
        for loader in ranks:
            loader.load_state_dict(state) if state else loader.set_epoch(3)
            counts.add(len(batches := list(itertools.islice(loader, steps))))
            seen += flat(batches)
        state = ranks[0].state_dict()
        assert len(counts) == 1
    assert set(seen) == set(range(length)) and len(seen) < length + shape[0]
    for resumed, new in zip(ranks, loaders(*shape)):
        new.set_epoch(4), seed % 2 or resumed.set_epoch(4)
        assert flat(resumed) == flat(new)


@pytest.mark.parametrize(
    ("saved", "loading", "words"),
    [
        ({"seed": None}, {"seed": None}, "saved with seed="),
        ({}, {"sampler": DistributedSampler(range(24), 3, 0, seed=9)}, "the sampler had"),
        ({"sampler": range(24)}, {"sampler": range(24), "batch_size": 3}, "needs a DistributedSampler"),
    ],
)
def test_where_it_cannot_be_done_the_error_says_why(saved, loading, words):
    def make(replicas, options):
        return DataLoader(
            range(24), **{"batch_size": 2, "seed": 0, "sampler": DistributedSampler(range(24), replicas, 0)} | options
        )

    next(iter(loader := make(2, saved)))
    with pytest.raises(ValueError, match=words):
        make(3, loading).load_state_dict(loader.state_dict())


@pytest.mark.parametrize("length", [0, 2, 10, 11])
def test_an_evaluation_sampler_gives_each_sample_to_one_rank_in_order(length):
    samplers = [EvaluationSampler(range(length), rank=rank, num_replicas=3) for rank in range(3)]
    assert flat(samplers) == list(range(length)) == list(EvaluationSampler(range(length)))
    assert [len(list(each)) for each in samplers] == [*map(len, samplers)] and max(map(len, samplers)) == -(
        -length // 3
    )
