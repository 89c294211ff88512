import os
import random
import signal

import numpy as np
import pytest
import xarray
import zarr
from support import run

from surefeed import ArrayDataset, ChunkSampler, DataLoader


def windows(values, width, stride):
    return np.stack([values[start : start + width] for start in range(0, len(values) - width + 1, stride)])


@pytest.mark.filterwarnings("ignore:One chunk of", "ignore:This order decodes")
@pytest.mark.parametrize("seed", range(24))
def test_windows_equal_slices_for_any_chunks_stride_cache_and_cut(tmp_path, seed):
    chance = random.Random(seed)
    width, stride, length = chance.randint(1, 12), chance.choice([1, 1, 2, 5, 17]), chance.randint(120, 200)
    x, y = np.arange(length * 3).reshape(length, 3), -np.arange(length)
    stored = [zarr.create_array({}, data=v, chunks=(chance.randint(1, 20), *v.shape[1:])) for v in (x, y)]
    source = {"x": stored[0], "y": stored[1], "plain": y}
    dataset = ArrayDataset(source, window=np.int64(width), stride=stride, cache_bytes=chance.choice([0, 2500, 1 << 20]))
    cut = chance.choice([slice(None), slice(2, -1), slice(1, None, 3), slice(None, None, -2)])
    dataset, x, y = dataset[cut], windows(x, width, stride)[cut], windows(y, width, stride)[cut]
    assert len(dataset) == len(x) and dataset[-1]["x"].tolist() == x[-1].tolist()
    order = list(ChunkSampler(dataset, seed=seed))
    assert sorted(order) == list(range(len(x)))
    batches = list(DataLoader(dataset, 7, sampler=ChunkSampler(dataset, seed=seed), num_workers=seed % 3))
    for name, values in (("x", x), ("y", y), ("plain", y)):
        np.testing.assert_array_equal(np.concatenate([batch[name] for batch in batches]), values[order], strict=True)


def test_an_xarray_dataset_gives_windows_of_each_variable():
    data = xarray.Dataset({"a": (("time", "x"), np.arange(12).reshape(6, 2)), "b": ("time", np.arange(6))})
    sample = ArrayDataset(data.chunk(time=2), window=3, stride=2)[1]
    assert sample["a"].tolist() == [[4, 5], [6, 7], [8, 9]] and sample["b"].tolist() == [2, 3, 4]


@pytest.mark.parametrize(("width", "workers"), [(20, 0), (20, 2), (100, 0)])
def test_each_chunk_is_decoded_about_once_and_batches_mix(tmp_path, width, workers):
    zarr.create_array(tmp_path, data=np.arange(64 * 400), chunks=(64,))
    dataset = ArrayDataset(tmp_path, window=width, cache_bytes=64 * 8 * 150)
    firsts = [batch[:, 0] for batch in DataLoader(dataset, 32, sampler=ChunkSampler(dataset), num_workers=workers)]
    assert sorted(np.concatenate(firsts)) == list(range(len(dataset)))
    assert dataset._table.caches[0].store.head["decodes"] <= 1.3 * 400
    assert np.mean([len(set((batch // 64).tolist())) for batch in firsts]) > 20


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"window": 0}, "window"),
        ({"window": 9}, "longer.*8 rows"),
        ({"stride": 2}, "needs window"),
        ({"window": 2, "stride": 0}, "stride"),
    ],
)
def test_bad_windows(options, words):
    with pytest.raises(ValueError, match=words):
        ArrayDataset(np.ones(8), **options)


MANY_AT_ONCE = """
import os, sys, warnings, numpy as np, surefeed, zarr
from surefeed._arrays.zarrs import ZarrReader
warnings.simplefilter("ignore")
folder, values = sys.argv[1], np.arange(2048 * 16, dtype="f4").reshape(2048, 16)
for n, rows in enumerate((16, 24, 7, 40)):
    zarr.create_array(f"{folder}/{n}", data=values + n, chunks=(rows, 16))
read, parent = ZarrReader.read, os.getpid()
def dying(self, start, stop, out):
    if os.getpid() != parent and start in (336, 960) and not os.path.exists(mark := f"{folder}/died{start}"):
        out[...] = -1
        open(mark, "w").close()
        os.kill(os.getpid(), %d)
    read(self, start, stop, out)
ZarrReader.read = dying
for seed, window in enumerate((None, 5, None)):
    dataset = surefeed.ArrayDataset(tuple(f"{folder}/{n}" for n in range(4)), cache_bytes=200_000, window=window)
    sampler = surefeed.ChunkSampler(dataset, seed=seed)
    loader = surefeed.DataLoader(dataset, 32, sampler=sampler, num_workers=3, max_restarts=8)
    rows = []
    for batch in loader:
        assert all((part == batch[0] + n).all() for n, part in enumerate(batch))
        rows += (batch[0].flatten(1)[:, 0] / 16).tolist()
    assert sorted(rows) == list(range(len(dataset)))
print(sum(name.startswith("died") for name in os.listdir(folder)))
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs workers")
def test_many_sources_workers_and_threads_with_workers_killed_while_they_hold_a_chunk(tmp_path):
    assert run("-c", MANY_AT_ONCE % signal.SIGKILL, tmp_path)[0] == "2\n"


def test_a_failure_of_the_cache_in_a_thread_is_raised(tmp_path, monkeypatch):
    zarr.create_array(tmp_path, data=np.arange(4096), chunks=(16,))
    dataset = ArrayDataset(tmp_path, cache_bytes=16 * 8 * 40)
    store = dataset._table.caches[0].store
    count = store.count_served
    monkeypatch.setattr(store, "count_served", lambda slots, rows: count(slots, rows) if len(slots) else 1 / 0)
    with pytest.raises(ZeroDivisionError):
        list(DataLoader(dataset, 8, sampler=ChunkSampler(dataset)))
