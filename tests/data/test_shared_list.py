import copy
import dataclasses
import pickle

import numpy as np
import pytest
import torch
from support import assert_same, flat

from surefeed import SharedList

ITEMS = [{"name": "é", "boxes": [[1.5, 2]]}, np.arange(3), torch.arange(10.0)[2:4], None, b""]


def test_it_reads_as_a_list_and_every_item_is_the_callers_own():
    shared = SharedList(iter(ITEMS))
    shared[0]["boxes"].clear(), shared[1].fill(0), shared[2].zero_()
    for each in (shared, copy.deepcopy(shared), pickle.loads(pickle.dumps(shared))):
        assert_same(list(each), ITEMS)
    assert_same([shared[np.int8(-1)], shared[torch.tensor(1)], shared[3:0:-2]], [b"", ITEMS[1], ITEMS[3:0:-2]])
    assert len(shared) == 5 and list(SharedList([])) == []


def test_bad_use_is_named():
    shared = SharedList(range(3))
    with pytest.raises(IndexError, match=r"index 3 .* length 3"):
        shared[3]
    with pytest.raises(TypeError, match="not str"):
        shared["a"]
    with pytest.raises(TypeError):
        shared[0] = 1
    with pytest.raises(TypeError) as caught:
        SharedList([1, (i for i in "ab")])
    assert "item 1" in caught.value.__notes__[0]


def test_workers_read_it_and_none_gets_a_copy(Loader, cluster):
    @dataclasses.dataclass
    class Record:
        text: str

    shared = SharedList(Record(f"{i:010000}") for i in range(500))
    with Loader(shared, 50, collate_fn=lambda some: some[:1], num_workers=2, persistent_workers=True) as loader:
        assert flat(loader) == shared[::50]
        assert (loader.stats().shared_memory_bytes > 5e6) == bool(cluster)


def test_under_torchs_spawned_workers():
    loader = torch.utils.data.DataLoader(SharedList(range(5)), num_workers=1, multiprocessing_context="spawn")
    assert flat(loader) == list(range(5))
