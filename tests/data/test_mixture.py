"""Mixtures: their proportions, their shares, and resumes on other ranks, workers and weights."""

import collections
import copy
import itertools
import random

import numpy as np
import pytest
import torch
from support import flat

from surefeed import DataLoader, LoaderWarning, Mixture, ShardStream

MILLION = 1_000_000


def rows(shard):
    source, number, size = shard
    return [MILLION * source + 10_000 * number + row for row in range(size)]


def sources(sizes, rank=0, replicas=1, **options):
    return [
        ShardStream(
            [(source, *shard) for shard in enumerate(own)], rows, sizes=own, rank=rank, num_replicas=replicas, **options
        )
        for source, own in enumerate(sizes)
    ]


def of_source(samples, source):
    return [sample for sample in samples if sample // MILLION == source]


def whole(sizes, source):
    return flat(rows((source, *shard)) for shard in enumerate(sizes[source]))


def take(batches, count):
    return flat(itertools.islice(batches, count))


@pytest.mark.parametrize("workers", [0, 3])
def test_the_proportions_hold_in_any_ten_thousand_samples(workers):
    mixture = Mixture(sources([[3000, 500], [40], [900] * 5], shuffle_buffer=50), np.array([7, 1, 2]))
    found = np.array(take(DataLoader(mixture, 100, num_workers=workers), 300)) // MILLION
    for source, share in enumerate([0.7, 0.1, 0.2]):
        counts = np.convolve(found == source, np.ones(10_000), "valid")
        assert abs(counts / 10_000 / share - 1).max() < 0.01


@pytest.mark.parametrize("seed", range(20))
def test_no_reader_repeats_a_sample_before_it_has_given_its_share(seed):
    chance = random.Random(seed)
    sizes = [[chance.choice([3, 50, 400]) + chance.randrange(30) for _ in range(chance.randint(1, 9))] for _ in "ab"]
    replicas, buffer = chance.randint(1, 4), chance.choice([0, 30])
    firsts = []
    for rank in range(replicas):
        mixture = Mixture(sources(sizes, rank, replicas, shuffle_buffer=buffer), [1, 2], seed=seed)
        reader, first = iter(mixture), collections.defaultdict(list)
        for _ in range(4 * max(map(sum, sizes))):
            sample = next(reader)
            if reader.state_dict()["readers"][sample // MILLION]["pass"] == 0:
                first[sample // MILLION].append(sample)
        firsts.append(first)
    for source, own in enumerate(sizes):
        assert sorted(flat(first[source] for first in firsts)) == whole(sizes, source)
        counts = [len(first[source]) for first in firsts]
        assert max(counts) - min(counts) <= 0.02 * sum(own) / replicas + len(own)


def test_a_source_with_fewer_samples_than_readers_serves_them_all():
    for rank in range(4):
        found = take(DataLoader(Mixture(sources([[2]], rank, 4)), 5, num_workers=2), 4)
        assert len(found) == 20 and set(found) == {0, 1}
    with pytest.raises(ValueError, match="Source 1 of the Mixture has no samples"):
        list(Mixture(sources([[5], [0, 0]]), length=10))


@pytest.mark.parametrize("workers", [0, 3])
def test_a_length_gives_all_ranks_the_same_whole_batches(workers):
    for rank in range(3):
        loader = DataLoader(Mixture(sources([[500, 3, 40]], rank, 3), length=200), 8, num_workers=workers)
        assert len(loader.dataset) == 67 and len(loader) == 9
        assert [len(batch) for batch in loader] == [8] * 8 + [3]
    assert len(flat(torch.utils.data.DataLoader(loader.dataset, 8, num_workers=2))) == 67


@pytest.mark.parametrize(("workers", "persistent"), [(0, False), (2, False), (2, True)])
def test_each_epoch_goes_on_where_the_last_has_stopped(workers, persistent):
    sizes = [[700, 300, 200]]

    def loader():
        mixture = Mixture(sources(sizes, shuffle_buffer=20), length=200)
        return DataLoader(mixture, 10, num_workers=workers, persistent_workers=persistent)

    with loader() as first, loader() as second:
        epochs = [flat(first) for _ in range(2)]
        second.load_state_dict(first.state_dict())
        epochs += [flat(first) for _ in range(2)]
        assert len(set(flat(epochs))) == 800 and [flat(second), flat(second)] == epochs[2:]
        first.set_epoch(0)
        assert flat(first) == epochs[0]


@pytest.mark.parametrize("seed", range(8))
def test_it_resumes_on_any_ranks_and_workers(seed):
    chance, sizes = random.Random(seed), [[900, 30, 2000, 70], [25, 4]]
    buffer, length = chance.choice([0, 40]), 1800

    def loaders(replicas, workers, weights=(3, 1)):
        mixtures = [
            Mixture(sources(sizes, rank, replicas, shuffle_buffer=buffer), weights, length=length)
            for rank in range(replicas)
        ]
        return [DataLoader(mixture, 10, num_workers=workers) for mixture in mixtures]

    shape = chance.randint(1, 3), chance.choice([0, 2])
    first = loaders(*shape)
    running = [iter(each) for each in first]
    seen = flat(take(batches, 30) for batches in running)
    states, rests = [each.state_dict() for each in first], [flat(batches) for batches in running]
    same = loaders(*shape)
    for each in same:
        each.load_state_dict(states)
    assert [flat(each) for each in same] == rests

    other = loaders(shape[0] % 3 + 1, chance.choice([0, 1, 3]), (1, 1))
    for each in other:
        each.load_state_dict(states)
    found = [flat(each) for each in other]
    assert {len(each) for each in found} == {-(-(length - len(seen)) // len(other))}
    large = of_source(seen + flat(found), 0)
    assert len(set(large)) == len(large) and abs(len(of_source(flat(found), 0)) / len(flat(found)) - 0.5) < 0.02
    assert set(of_source(flat(found), 1)) == set(whole(sizes, 1))


def test_a_resume_reads_nothing_again_that_lies_before_the_open_shards():
    read = []

    def loader():
        stream = ShardStream([(0, n, 10) for n in range(100)], lambda shard: read.append(shard) or rows(shard))
        return DataLoader(Mixture([stream]), 5)

    first = loader()
    batches = iter(first)
    take(batches, 501)
    second = loader()
    second.load_state_dict(first.state_dict())
    read.clear()
    assert take(second, 1) == take(batches, 1) and len(read) == 1


def test_states_that_do_not_fit():
    sizes = [[50, 60], [7]]
    loader = DataLoader(Mixture(sources(sizes, 0, 2, shuffle_buffer=9), length=60), 5)
    batches = iter(loader)
    take(batches, 2)
    state = loader.state_dict()
    with pytest.raises(ValueError, match="not of a Mixture with 1 sources"):
        DataLoader(Mixture(sources(sizes[:1], 0, 2)), 5).load_state_dict(state)
    with pytest.raises(ValueError, match="list of shards has changed"):
        DataLoader(Mixture(sources([[50], [7]], 0, 2)), 5).load_state_dict(state)
    damaged = copy.deepcopy(state)
    damaged["details"][0]["workers"][0]["state"][1]["readers"][0]["blocks"] += 1
    with pytest.raises(ValueError, match="damaged"):
        loader.load_state_dict(damaged)
    flat(batches)
    with pytest.warns(LoaderWarning, match="begins its sources anew"):
        DataLoader(Mixture(sources(sizes, 0, 3), length=60), 5).load_state_dict(loader.state_dict())


@pytest.mark.parametrize("weights", [[1], [1, -1], [0, 0], [1, float("nan")]])
def test_bad_weights(weights):
    with pytest.raises(ValueError, match="a number for each of the 2 sources"):
        Mixture(sources([[1], [1]]), weights)


@pytest.mark.parametrize("buffer", [0, 16])
@pytest.mark.parametrize("workers", [0, 2])
def test_the_rest_of_a_cut_off_shard_can_be_left_out(buffer, workers):
    def read(shard):
        yield from range(100 * shard, 100 * shard + 30)
        if shard == 2:
            raise EOFError("Compressed file ended before the end-of-stream marker was reached")

    def loader(**options):
        stream = ShardStream(range(5), read, shuffle=bool(buffer), shuffle_buffer=buffer)
        return DataLoader(stream, 7, num_workers=workers, **options)

    with pytest.raises(EOFError):
        flat(loader())
    first, states, batches = loader(max_skipped_samples=1), [], []
    with pytest.warns(LoaderWarning, match="The shard 2 is left out after 30 samples, as it raised EOFError"):
        for batch in first:
            batches.append(batch.tolist())
            states.append(first.state_dict())
        assert sorted(flat(batches)) == flat(range(100 * shard, 100 * shard + 30) for shard in range(5))
        for step in range(0, len(states), 1 + 2 * workers):
            first.load_state_dict(states[step])
            assert flat(first) == flat(batches[step + 1 :])
