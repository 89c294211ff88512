"""The loader beside the rest of a real program: its threads, its subprocesses, its limits and its subclasses."""

import gc
import gzip
import os
import subprocess
import time
import warnings
import weakref

import numpy as np
import psutil
import pytest
import torch
from support import PROGRAMS, Calling, Sharded, flat, run
from torch.utils.data import get_worker_info

from surefeed import DataLoader

PREAMBLE = """
import os, signal, sys, threading, time, torch, surefeed
from support import Calling, flat
"""


def test_a_busy_host():
    assert run(PROGRAMS / "busy_host.py", 5)[0].startswith("ok")


def test_a_batch_that_a_fork_handler_frees_is_not_reused_wrongly():
    program = f"""{PREAMBLE}
batches = iter(surefeed.DataLoader(Calling(lambda i: (torch.full((9000,), i), i), 200), 2, num_workers=1))
kept = [next(batches) for _ in range(3)]
os.register_at_fork(before=kept.clear)
print(flat(surefeed.DataLoader(range(2), num_workers=1)), all((x[:, -1] == y).all() for x, y in batches))
"""
    assert run("-c", program) == ("[0, 1] True\n", "")


def test_a_raw_descriptor_is_shared_for_a_log_and_own_for_reading(tmp_path):
    log, table = (os.open(tmp_path / name, os.O_CREAT | os.O_RDWR) for name in "ab")
    os.write(table, bytes(range(200)))

    def sample(index):
        os.write(log, bytes([index]))
        os.lseek(table, index, os.SEEK_SET), time.sleep(0.0005)
        return os.read(table, 1)[0]

    assert flat(DataLoader(Calling(sample, 200), 8, num_workers=2)) == list(range(200))
    os.close(log), os.close(table)
    assert sorted((tmp_path / "a").read_bytes()) == list(range(200))


def test_a_workers_helper_and_its_atexit_function_finish(tmp_path, context):
    def start(worker):
        import atexit

        command = f"(sleep 0.3; cat) | gzip > {tmp_path}/part; mv {tmp_path}/part {tmp_path}/log.gz"
        get_worker_info().dataset.helper = subprocess.Popen(command, shell=True, stdin=subprocess.PIPE, bufsize=0)
        atexit.register((tmp_path / "ended").touch)

    dataset = Calling(lambda index: get_worker_info().dataset.helper.stdin.write(b"%d " % index))
    list(DataLoader(dataset, num_workers=1, worker_init_fn=start, multiprocessing_context=context))
    assert (tmp_path / "ended").exists()
    while not (tmp_path / "log.gz").exists():
        time.sleep(0.05)
    assert gzip.open(tmp_path / "log.gz").read() == b"0 1 2 3 4 5 6 7 "


@pytest.mark.parametrize("waits", ["next(batches)", "time.sleep(60)"])
def test_ctrl_c_runs_the_datasets_cleanup(tmp_path, waits):
    program = f"""{PREAMBLE}
import socket
def download(index):
    try:
        print("begun", flush=True), os.kill(trainer, signal.SIGINT), (ends := socket.socketpair())[0].recv(1)
    finally:
        print("removed")
trainer = os.getpid()
signal.signal(signal.SIGINT, lambda *_: threading.Timer(0.3, os.kill, (trainer, signal.SIGUSR1)).start())
signal.signal(signal.SIGUSR1, signal.default_int_handler)
batches = iter(surefeed.DataLoader(Calling(download), num_workers=1))
{waits}
"""
    out, err = run("-c", program, status=-2, seconds=40)
    assert out == "begun\nremoved\n" and err.count("Traceback") == 1


def test_an_exit_beside_a_thread_that_reads_is_silent():
    program = f"""{PREAMBLE}
loader = surefeed.DataLoader(Calling(lambda i: time.sleep(0.01) or i, 4000), 4, num_workers=2)
threading.Thread(target=list, args=(loader,), daemon=True).start()
time.sleep(0.5)
"""
    assert run("-c", program) == ("", "")


@pytest.mark.parametrize(
    "setting",
    [
        "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))",
        "os.close(0), os.close(1), os.close(2); sys.stdout = sys.stderr = None",
        "os.close(0), sys.stdout.close(), os.close(1); sys.stdout = None",
    ],
)
def test_limits_and_closed_streams(setting, context):
    program = f"""{PREAMBLE}
out = os.dup(1)
{setting}
dataset = Calling(lambda i: print(i, file=sys.stdout and open(os.devnull, "w")) or torch.full((30_000,), i), 6)
loader = surefeed.DataLoader(dataset, 2, num_workers=2, multiprocessing_context={context!r})
os.write(out, b"%a" % flat(batch[:, -1] for batch in loader))
"""
    assert run("-c", program)[0] == "[0, 1, 2, 3, 4, 5]"


@pytest.mark.parametrize("before", [True, False])
def test_a_subclass_keeps_its_own_seed_and_device(before):
    class Own(DataLoader):
        def __init__(self, rows, **options):
            if before:
                self.seed, self.device = "mine", "meta"
            super().__init__(rows, 8, shuffle=True, **options)
            if not before:
                self.seed, self.device = "mine", "meta"

    loader = Own(range(8), seed=3)
    assert flat(loader) == flat(DataLoader(range(8), 8, shuffle=True, seed=3))
    assert (loader.seed, loader.device) == ("mine", "meta")
    assert len(flat(Own(range(8), generator=torch.Generator()))) == 8


@pytest.mark.parametrize("options", [{"num_workers": False}, {"num_workers": True, "timeout": np.float32(9)}])
def test_arguments_that_torch_takes(options):
    assert flat(DataLoader(range(4), **options)) == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("first", "other", "dtype"), [("f4", "f8", torch.float32), ("i4", "i8", torch.int64), ("i4", "f4", torch.float32)]
)
def test_mixed_dtypes_give_the_first_unless_a_whole_number_would_change(first, other, dtype):
    (batch,) = DataLoader([np.ones(2, first), np.full(2, 2**40, other)], 2, num_workers=1)
    assert batch.dtype == dtype and batch[1, 0] == 2**40


def test_a_warning_that_shows_once_is_not_shown_again():
    with warnings.catch_warnings(record=True) as shown:
        warnings.simplefilter("default", FutureWarning)
        for _ in range(3):
            list(DataLoader([torch.eye(2).to_sparse_csr()] * 2, 2, num_workers=1))
            warnings.warn("once", FutureWarning, stacklevel=1)
    assert sum(each.category is FutureWarning for each in shown) == 1


@pytest.mark.parametrize("replacement", [True, False])
def test_weights_for_more_rows_than_torch_takes(replacement):
    weights = torch.zeros(2**24 + 9, dtype=torch.float64)
    weights[[0, 7, -1]] = torch.tensor([1.0, 2.0, 7.0], dtype=torch.float64)
    sampler = torch.utils.data.WeightedRandomSampler(weights, 4000 if replacement else 3, replacement)
    rows = flat(DataLoader(range(len(weights)), 100, sampler=sampler, seed=0))
    assert set(rows) == {0, 7, len(weights) - 1}
    assert not replacement or (abs(rows.count(0) - 400) < 80 and abs(rows.count(7) - 800) < 110)


class Rows:
    def __init__(self):
        self.rows = np.ones((1000, 4), np.float32)

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[index]


@pytest.mark.parametrize("make", [Rows, lambda: Calling(lambda i: np.random.rand(), 1000), Sharded])
@pytest.mark.parametrize("options", [{}, {"seed": 0}, {"max_retries": 1}, {"num_workers": 1}], ids=str)
def test_a_dataset_goes_with_its_loader_without_the_collector(make, options):
    gc.disable()
    try:
        dataset = make()
        list(DataLoader(dataset, 100, **options))
        dataset = weakref.ref(dataset)
        assert dataset() is None
    finally:
        gc.enable()


def test_a_field_that_is_kept_does_not_keep_the_others():
    def collate(samples):
        return [picture for picture, _ in samples], {"masks": [mask for _, mask in samples]}

    dataset = Calling(lambda index: (torch.zeros(100_000), torch.zeros(10_000)), 24 * 10)
    shared = lambda: sum(each.size for each in psutil.Process().memory_maps(False) if each.perms == "rw-s")
    before = shared()
    kept = [targets["masks"] for _, targets in DataLoader(dataset, 24, num_workers=1, collate_fn=collate)]
    assert shared() - before < 2 * sum(mask.nbytes for masks in kept for mask in masks)


def test_a_generator_is_found_at_the_far_end_of_many_linked_objects():
    class Link:
        def __init__(self, following):
            self.following = following

    chain = last = Link(None)
    last.generator = np.random.default_rng(0)
    for _ in range(12_000):
        chain = Link(chain)

    def draw(_):
        link = chain
        while link.following:
            link = link.following
        return link.generator.random()

    assert len(set(flat(DataLoader(Calling(draw), num_workers=2)))) == 7
