"""surefeed's own datasets keep caches and counts in shared memory. Those are no change that needs new workers."""

import os

import numpy as np
import pytest
from support import Calling, flat

import surefeed


def workers_of(batch):
    return np.full(len(batch), os.getpid())


def chunked(folder):
    pytest.importorskip("zarr", "3").create_array(folder, data=np.arange(400), chunks=(10,))
    rows = surefeed.ArrayDataset(folder, cache_bytes=800)
    return rows, {"sampler": surefeed.ChunkSampler(rows)}


def sharded(_):
    return surefeed.ShardStream([30, 40, 50], range, shuffle_buffer=8), {}


def cached(_):
    return Calling(surefeed.cached(abs, max_bytes=1 << 20), 40), {}


@pytest.mark.parametrize("make", [chunked, sharded, cached])
def test_workers_go_on(make, tmp_path, context):
    dataset, options = make(tmp_path)
    options |= {"num_workers": 2, "persistent_workers": True, "multiprocessing_context": context}
    with surefeed.DataLoader(dataset, 4, collate_fn=workers_of, **options) as loader:
        first, *later = (set(flat(loader)) for _ in range(3))
    assert len(first) == 2 and later == [first, first]


def test_workers_go_on_after_the_program_has_read_a_sample(tmp_path, context):
    """Zarr's codecs note things on their first use."""
    dataset, options = chunked(tmp_path)
    options |= {"num_workers": 2, "persistent_workers": True, "multiprocessing_context": context}
    with surefeed.DataLoader(dataset, 4, collate_fn=workers_of, **options) as loader:
        first = set(flat(loader))
        assert dataset[7] == 7
        assert set(flat(loader)) == first
