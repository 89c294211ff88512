import asyncio
import decimal
import random
import threading
import time

import pytest
from support import Calling, Sharded, flat
from torch.utils.data import IterableDataset

import surefeed
from surefeed import DataLoader

WORKERS = pytest.mark.parametrize("workers", [0, 1])


class Meeting:
    """Lets no sample end until `size` are in flight, and notes the most that ever were."""

    def __init__(self, size):
        self.size, self.inside, self.most, self.lock = size, 0, 0, threading.Lock()

    def _count(self, step):
        with self.lock:
            self.inside += step
            self.most = max(self.most, self.inside)

    def attend(self, index):
        self._count(1)
        while self.most < self.size:
            time.sleep(0.001)
        time.sleep(0.001 * (index % 3))
        self._count(-1)
        return index, self.most

    async def attend_async(self, index):
        self._count(1)
        while self.most < self.size:
            await asyncio.sleep(0.001)
        await asyncio.sleep(0.001 * (index % 3))
        self._count(-1)
        return index, self.most


class Async(Calling):
    async def __getitem__(self, index):
        return await self.function(index)


@WORKERS
@pytest.mark.parametrize("kind", ["threads", "tasks", "stream"])
def test_n_samples_are_in_flight_across_batches_and_arrive_in_order(Loader, kind, workers):
    meeting = Meeting(12)
    dataset = {
        "threads": Calling(meeting.attend, 50),
        "tasks": Async(meeting.attend_async, 50),
        "stream": Sharded(meeting.attend_async, 50),
    }[kind]
    indices, most = zip(*Loader(dataset, batch_size=4, num_workers=workers, concurrency=12, timeout=60))
    assert flat(indices) == list(range(50)) and set(flat(most)) == {12}


@WORKERS
@pytest.mark.parametrize("concurrency", [1, 3])
def test_async_datasets_and_iterators(workers, concurrency):
    class Rows:
        async def __aiter__(self):
            for index in range(7):
                yield await asyncio.sleep(0, index)

    class Subclassed(IterableDataset):
        __iter__ = Rows.__aiter__

    for dataset in (Rows(), Subclassed(), Async(lambda index: asyncio.sleep(0, index), 7)):
        assert flat(DataLoader(dataset, 2, num_workers=workers, concurrency=concurrency)) == list(range(7))


@WORKERS
@pytest.mark.parametrize("kind", [Async, Sharded])
def test_errors_and_skips_name_the_right_sample(kind, workers):
    async def sample(index):
        await asyncio.sleep(0.002 * (8 - index))
        return 1 // (index - 5) * 0 + index

    options = {"batch_size": 3, "num_workers": workers, "concurrency": 8}
    with pytest.raises(ZeroDivisionError) as caught:
        list(DataLoader(kind(sample, 8), **options))
    assert "sample 5" in caught.value.__notes__[0]
    with pytest.warns(surefeed.LoaderWarning, match="Skipped sample 5"):
        assert flat(DataLoader(kind(sample, 8), max_skipped_samples=1, **options)) == [0, 1, 2, 3, 4, 6, 7]


@WORKERS
def test_racing_draws_warn_only_with_a_seed(workers):
    dataset = Calling(lambda _: random.random(), 16)
    assert len(flat(DataLoader(dataset, 2, num_workers=workers, concurrency=4))) == 16
    with pytest.warns(surefeed.LoaderWarning, match="no fixed order"):
        list(DataLoader(dataset, 2, num_workers=workers, concurrency=4, seed=0))
    assert flat(DataLoader(range(16), 2, num_workers=workers, concurrency=4, seed=0)) == list(range(16))


@WORKERS
def test_threads_have_the_callers_decimal_context(workers):
    thirds = Calling(lambda _: str(decimal.Decimal(1) / 3), 2)
    with decimal.localcontext(decimal.Context(prec=2)):
        assert flat(DataLoader(thirds, num_workers=workers, concurrency=2)) == ["0.33"] * 2
