"""Many datasets at once, and Ctrl-C at the worst moment."""

import numpy as np
import pytest
import zarr
from support import run

from surefeed import ArrayDataset
from surefeed._arrays.cache import SharedChunkStore

MANY = """
import resource, sys, torch, surefeed
resource.setrlimit(resource.RLIMIT_NOFILE, (400, 400))
parts = [surefeed.ArrayDataset(f"{sys.argv[1]}/{n % 3}.{kind}") for kind in ("zarr", "npy") for n in range(450)]
whole = torch.utils.data.ConcatDataset(parts)
for options in ({}, {"num_workers": 2}, {"num_workers": 1, "multiprocessing_context": "spawn"}):
    found = torch.cat(list(surefeed.DataLoader(whole, 64, **options)))
    assert found.tolist() == [n % 3 * 10 + row for n in range(900) for row in range(4)]
"""


def test_there_may_be_more_datasets_than_descriptors(tmp_path):
    for number in range(3):
        zarr.create_array(tmp_path / f"{number}.zarr", data=np.arange(4) + 10 * number, chunks=(2,))
        np.save(tmp_path / f"{number}.npy", np.arange(4) + 10 * number)
    assert run("-c", MANY, tmp_path) == ("", "")


@pytest.mark.timeout(30)
def test_ctrl_c_just_after_a_chunk_is_claimed(monkeypatch):
    dataset, claim = ArrayDataset(zarr.create_array({}, data=np.arange(8), chunks=(4,))), SharedChunkStore.claim

    def interrupted(*arguments, **keywords):
        claim(*arguments, **keywords)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(SharedChunkStore, "claim", interrupted)
        dataset[1]
    assert dataset[1] == 1
