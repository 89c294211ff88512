"""The paths of other systems, forced on this one."""

import pytest
from support import run

PREAMBLE = """
import os, warnings, numpy as np, torch, surefeed
from support import Calling, first_time, flat, noise, segfault
"""


@pytest.mark.long
def test_macos_runs_each_worker_by_exec_with_no_memfd(tmp_path):
    program = f"""{PREAMBLE}
import zarr
table = np.arange(100_000.0)
def sample(index):
    if index == 5 and first_time({str(tmp_path / "once")!r}):
        segfault()
    return torch.from_numpy(table + index), "memfd:surefeed" in open("/proc/self/maps").read()
with warnings.catch_warnings(record=True) as said:
    batches = list(surefeed.DataLoader(Calling(sample), 2, num_workers=2))
assert "SIGSEGV while loading sample 5" in str(said[0].message)
assert flat(b[0][:, 0] for b in batches) == list(range(8)) and not any(b[1].any() for b in batches)
zarr.create_array({str(tmp_path / "z")!r}, data=np.arange(64), chunks=(4,))
rows = surefeed.ArrayDataset({str(tmp_path / "z")!r}, cache_bytes=256)
print(sorted(flat(surefeed.DataLoader(rows, 4, sampler=surefeed.ChunkSampler(rows), num_workers=1))) == list(range(64)))
"""
    assert run("-c", program, env={"SUREFEED_PLATFORM": "macos"}) == ("True\n", "")


def test_windows_takes_torchs_workers_or_none_with_one_warning():
    program = f"""{PREAMBLE}
for options in ({{}}, {{"seed": 0}}):
    loader = surefeed.DataLoader(range(5), num_workers=1, **options)
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always", surefeed.FallbackWarning)
        print(flat(loader) == flat(loader) == list(range(5)), len(said), loader.stats().start_method)
"""
    assert run("-c", program, env={"SUREFEED_PLATFORM": "windows"}) == ("True 1 torch\nTrue 1 none\n", "")
