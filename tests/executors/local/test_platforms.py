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


# What a Mac does, as its manual pages and CPython's notes on passing descriptors describe it.
AS_ON_A_MAC = """
import errno, socket, sys
sys.platform = "darwin"
send, sendmsg = socket.socket.send, socket.socket.sendmsg
def small_control_messages(self, data, ancillary=(), *rest):
    if sum(len(bytes(part[2])) for part in ancillary) > 100:
        raise OSError(errno.EMSGSIZE, "Message too long")
    return sendmsg(self, data, ancillary, *rest)
socket.socket.sendmsg = small_control_messages
socket.socket.send = lambda self, data, flags=0: send(self, data, flags & ~socket.MSG_DONTWAIT)
"""


@pytest.mark.long
def test_macos_shares_shared_memory_and_no_file_offset(tmp_path):
    (tmp_path / "rows").write_bytes(b"".join(b"%09d" % i * 100 for i in range(2000)))
    program = f"""{PREAMBLE}
import psutil, sysconfig, time
from multiprocessing import shared_memory
sysconfig.get_config_vars()  # while the platform still has its real name
{AS_ON_A_MAC}
block = shared_memory.SharedMemory(create=True, size=32)
seen, others = np.ndarray(4, "i8", block.buf), [torch.zeros(1).share_memory_() for _ in range(40)]
list(surefeed.DataLoader(Calling(lambda i: seen.__setitem__(i, i + 1) or len(others), 4), num_workers=1))
print(seen.tolist())
block.unlink(), others.clear()
file, unshippable = open({str(tmp_path / "rows")!r}, "rb", 0), (i for i in range(3))
def row(i):
    file.seek(i * 900), time.sleep(0), unshippable
    return file.read(900) == b"%09d" % i * 100
del seen
block.close()
for context in (None, "fork"):
    with warnings.catch_warnings(record=True) as said:
        loader = surefeed.DataLoader(Calling(row, 2000), 8, num_workers=2, multiprocessing_context=context)
        is_right, shown = all(flat(loader)), None if context else 27
        print(is_right, loader.stats().start_method, *(str(each.message)[:shown] for each in said))
many = surefeed.DataLoader(range(900_000), 300_000, num_workers=1, collate_fn=list, multiprocessing_context="fork")
print([batch[-1] for batch in many], flush=True)
"""
    lines = ["[1, 2, 3, 4]", "True none The dataset can't be copied", "True fork", "[299999, 599999, 899999]"]
    assert run("-c", program)[0].splitlines() == lines


def test_windows_takes_torchs_workers_or_none_with_one_warning():
    program = f"""{PREAMBLE}
for options in ({{}}, {{"seed": 0}}):
    loader = surefeed.DataLoader(range(5), num_workers=1, **options)
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always", surefeed.FallbackWarning)
        print(flat(loader) == flat(loader) == list(range(5)), len(said), loader.stats().start_method)
"""
    assert run("-c", program, env={"SUREFEED_PLATFORM": "windows"}) == ("True 1 torch\nTrue 1 none\n", "")
