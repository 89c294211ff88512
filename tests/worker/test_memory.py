import multiprocessing
import os
import time

import numpy as np
import pytest
import torch
from support import Calling, Sharded, Stateful, flat, noise

from surefeed import DataLoader, LoaderWarning, ShardStream
from surefeed._epoch import tuner


def leaking():
    leaked = []
    return lambda index: (
        leaked.append(np.ones(20_000_000, "u1")) or torch.cat([noise(index), torch.tensor([os.getpid()])])
    )


@pytest.mark.parametrize("kind", [Calling, Stateful])
def test_a_worker_that_outgrows_its_limit_is_replaced_with_the_same_draws(Loader, kind):
    def rows(**options):
        torch.manual_seed(0)
        loader = Loader(kind(leaking(), 40), batch_size=2, num_workers=2, max_restarts=0, **options)
        found = flat(loader)
        return [row[:4] for row in found], len({row[4] for row in found}), loader.stats().restarts

    (plain, two, _), (limited, many, restarts) = rows(), rows(max_worker_bytes=150e6)
    assert limited == plain and (two, restarts) == (2, 0) and 4 <= many <= 12


@pytest.mark.parametrize("kind", [Calling, Stateful])
def test_a_persistent_worker_that_passes_the_limit_in_a_batch_that_no_one_takes(kind):
    options = {"num_workers": 1, "persistent_workers": True, "prefetch_factor": 5, "timeout": 20}
    with DataLoader(kind(int, 4), max_worker_bytes=1, **options) as loader:
        assert flat(loader) == [0, 1, 2, 3]
        time.sleep(0.3)
        next(iter(loader))
        time.sleep(0.3)
        assert flat(loader) == [0, 1, 2, 3]


def test_the_state_that_a_replacement_was_given_does_not_reach_the_next_epoch():
    """It is replaced as the epoch is cut short, so its generator never begins."""
    options = {"num_workers": 1, "persistent_workers": True, "prefetch_factor": 1, "max_worker_bytes": 1}
    with DataLoader(Stateful(int, 6), **options) as loader:
        batches = iter(loader)
        assert batches._epoch._dispatcher.next_within(60)
        assert flat(loader) == list(range(6))


def test_a_stream_with_no_state_says_that_it_cannot_be_replaced():
    with pytest.warns(LoaderWarning, match="can't be replaced.*state_dict") as said:
        rows = flat(DataLoader(Sharded(leaking(), 8), num_workers=1, max_worker_bytes=60_000_000))
    assert [row[0] for row in rows] == list(range(8)) and len(said) == 1


def test_growth_gets_one_warning_that_names_the_records(monkeypatch):
    monkeypatch.setattr(tuner, "_WARN_BYTES", 50_000_000)

    class Records(Calling):
        def __getitem__(self, index):
            return sum(len(record["text"]) for record in self.records[index :: self.length])

    dataset = Records(None, 60)
    dataset.names, dataset.records = ["a"] * 20_000, [{"text": f"{i:0400}"} for i in range(300_000)]
    with pytest.warns(LoaderWarning, match=r"dataset\.records.*SharedList") as said:
        assert sum(flat(DataLoader(dataset, num_workers=2))) == 400 * 300_000
    assert len(said) == 1


def test_a_loop_that_waits_for_large_batches_needs_two_slabs_for_each_worker():
    """A third slab is right if either process is held up before the worker hears of a release, so one pass may miss."""

    def most_shared_bytes():
        freed = multiprocessing.get_context("fork").Semaphore(1)  # the worker never runs ahead of the loop
        dataset = Calling(lambda _: freed.acquire() and (time.sleep(0.1) or torch.zeros(1 << 20)), 12)
        loader, most = DataLoader(dataset, 1, num_workers=1, prefetch_factor=2), 0
        for batch in loader:
            most = max(most, loader.stats().shared_memory_bytes)
            del batch
            freed.release()
        return most

    assert 2 * 4 << 20 in (most_shared_bytes() for _ in range(5))


def test_a_replaced_worker_loses_nothing_that_it_has_read_ahead():
    def slowly(thing):
        time.sleep(0.01)
        return thing

    stream = ShardStream(range(4), lambda shard: range(shard, 24, 4), transform=slowly)
    options = {"num_workers": 1, "concurrency": 3, "max_worker_bytes": 1}
    loader = DataLoader(stream, 3, collate_fn=lambda rows: torch.tensor([*map(slowly, rows)]), **options)
    assert sorted(flat(loader)) == list(range(24))
