import itertools
import os
import random
import signal
import tracemalloc

import dask.array
import numpy as np
import pytest
import torch
import zarr
from support import first_time, flat

from surefeed import ArrayDataset, ChunkSampler, DataLoader, LoaderWarning

pytest.importorskip("zarr", "3", reason="the arrays are written by Zarr 3")


@pytest.fixture(scope="module")
def numbers(tmp_path_factory):
    """120 chunks of 16 rows, each of 8 bytes."""
    folder = tmp_path_factory.mktemp("numbers")
    zarr.create_array(folder, data=np.arange(1920), chunks=(16,))
    return lambda chunks_cached=40: ArrayDataset(folder, cache_bytes=chunks_cached * 16 * 8)


def decodes(dataset):
    return int(dataset._table.caches[0].store.head["decodes"])


@pytest.mark.parametrize("seed", range(30))
def test_ranks_share_out_every_index_in_equal_lengths(seed):
    chance = random.Random(seed)
    length, rows, replicas = chance.randrange(1, 300), chance.randrange(1, 20), chance.choice([1, 2, 3, 7])
    source = np.arange(length) if seed % 5 == 0 else dask.array.arange(length, chunks=rows)
    dataset = ArrayDataset(source, cache_bytes=8 * rows * chance.choice([1, 5, 999]))
    dataset = dataset[chance.choice([slice(None), slice(4, None), slice(None, None, -3)])]
    for drop_last in (False, True):
        samplers = [
            ChunkSampler(dataset, seed=seed, rank=r, num_replicas=replicas, drop_last=drop_last)
            for r in range(replicas)
        ]
        orders, size = [list(sampler) for sampler in samplers], len(dataset)
        share = size // replicas if drop_last else -(-size // replicas)
        assert {*map(len, orders), *map(len, samplers)} == {share}
        seen = set(flat(orders))
        assert seen <= set(range(size)) and len(seen) == min(size, share * replicas)


def test_ranks_meet_only_at_the_seams(numbers):
    chunks = [{index // 16 for index in ChunkSampler(numbers(), rank=r, num_replicas=7)} for r in range(7)]
    assert sum(map(len, chunks)) <= 120 + 7


def test_epochs(numbers):
    sampler = ChunkSampler(numbers(), seed=np.int32(3))
    first, second = list(sampler), list(sampler)
    sampler.set_epoch(0)
    assert first == list(sampler) != second == list(sampler) != list(ChunkSampler(numbers(), seed=4))
    assert first[:6] == [1605, 1191, 846, 1187, 1038, 1325]


def test_a_window_is_as_wide_as_the_cache_allows(numbers):
    def chunks_in_head(cached):
        return len({index // 16 for index in itertools.islice(ChunkSampler(numbers(cached)), 200)})

    assert 16 <= chunks_in_head(40) <= 18 and chunks_in_head(120) > 90


@pytest.mark.parametrize("kind", [DataLoader, torch.utils.data.DataLoader])
@pytest.mark.parametrize("workers", [0, 3])
def test_each_chunk_is_decoded_about_once(numbers, kind, workers):
    dataset = numbers()
    loader, expected = kind(dataset, 8, sampler=ChunkSampler(dataset), num_workers=workers), ChunkSampler(numbers())
    for _ in range(2):
        assert flat(loader) == list(expected)
    assert 160 <= decodes(dataset) <= 1.15 * 240


def test_torchs_spawned_workers_share_the_cache(numbers):
    dataset = numbers()
    loader = torch.utils.data.DataLoader(dataset, 8, num_workers=1, multiprocessing_context="spawn")
    assert flat(loader) == list(range(1920)) and decodes(dataset) == 120


@pytest.mark.parametrize("workers", [0, 2])
def test_resume(numbers, workers):
    def make():
        dataset = numbers(20)[:410]
        return DataLoader(dataset, 32, sampler=ChunkSampler(dataset), num_workers=workers)

    loader, states, first = make(), [], []
    for batch in loader:
        first.append(batch)
        states.append(loader.state_dict())
    second = flat(loader)
    for step, state in enumerate(states, 1):
        resumed = make()
        resumed.load_state_dict(state)
        assert flat(resumed) == flat(first[step:]) and flat(resumed) == second


def test_a_state_from_another_cache_size_is_refused(numbers):
    with pytest.raises(ValueError, match="cache_bytes"):
        ChunkSampler(numbers(10)).load_state_dict(ChunkSampler(numbers(40)).state_dict())


def test_memory_does_not_grow_with_the_array(tmp_path):
    zarr.create_array(tmp_path, shape=(10**9,), chunks=(10_000,), dtype="u1")
    sampler = ChunkSampler(ArrayDataset(tmp_path, cache_bytes=10**7))
    tracemalloc.start()
    head = list(itertools.islice(sampler, 5000))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(set(head)) == 5000 and peak < 3e6


def test_a_plain_shuffle_is_right_and_warns_once(numbers):
    with pytest.warns(LoaderWarning, match=r"decodes about \d+ times.*ChunkSampler") as said:
        values = flat(DataLoader(numbers(3)[:640], 32, shuffle=True, num_workers=2, concurrency=2))
    assert sorted(values) == list(range(640)) and len(said) == 1


def test_a_chunk_larger_than_the_cache_warns():
    with pytest.warns(LoaderWarning, match=r"8\.0 times cache_bytes"):
        dataset = ArrayDataset(dask.array.arange(200, chunks=100), cache_bytes=100)
    assert sorted(flat(DataLoader(dataset, 50, sampler=ChunkSampler(dataset)))) == list(range(200))


def test_a_worker_that_dies_while_decoding_blocks_no_other(tmp_path):
    def decode(block):
        if len(block) and block[0] in (40, 160) and first_time(tmp_path / str(block[0])):
            os.kill(os.getpid(), signal.SIGKILL)
        return block

    dataset = ArrayDataset(
        dask.array.arange(300, chunks=10).map_blocks(decode, dtype=int, meta=np.arange(0)), cache_bytes=800
    )
    with pytest.warns(LoaderWarning, match="SIGKILL"):
        values = flat(DataLoader(dataset, 10, sampler=ChunkSampler(dataset), num_workers=2, timeout=60))
    assert sorted(values) == list(range(300))


def test_a_subset_is_refused_with_the_fix(numbers):
    with pytest.raises(TypeError, match=r"dataset\[:n\]"):
        ChunkSampler(torch.utils.data.Subset(numbers(), [0]))
