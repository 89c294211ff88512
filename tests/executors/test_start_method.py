import queue
import threading
from concurrent.futures import ThreadPoolExecutor

import dask.array
import polars
import pytest
import torch
from support import Calling, Sharded, flat, run

from surefeed import DataLoader, FallbackWarning, PerWorker
from surefeed._base import system
from surefeed._executors import evidence
from surefeed._executors.evidence import Evidence
from surefeed._executors.ladder import WorkerOptions, choose
from surefeed._executors.protocol import StartMethod
from surefeed._loader import read

LINUX = system.abilities()
MAC, LEARNT = LINUX._replace(safe_fork=False), StartMethod("fresh", "learnt")


@pytest.mark.parametrize(
    ("workers", "context", "learnt", "found", "can", "name"),
    [
        (0, None, LEARNT, Evidence(), LINUX, "none"),
        (2, None, None, Evidence(), LINUX, "fork"),
        (2, None, LEARNT, Evidence(), LINUX, "fresh"),
        (2, None, None, Evidence(for_fresh="x"), LINUX, "fresh"),
        (2, None, None, Evidence(for_none="x"), LINUX, "none"),
        (2, None, None, Evidence(), MAC, "fresh"),
        (2, "forkserver", None, Evidence(), LINUX, "fresh"),
        (2, "fork", LEARNT, Evidence(for_fresh="x"), LINUX, "fork"),
    ],
)
def test_the_choice(workers, context, learnt, found, can, name):
    assert choose(WorkerOptions(workers, context, None), learnt, found, can).name == name


def evidence_of(thing, kind=Calling):
    dataset = kind(int)
    dataset.parts = [thing]
    return evidence.gather(read(DataLoader(dataset)).spec, 2)


def test_what_merely_might_deadlock_is_no_evidence():
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        harmless = pool, dask.array.ones(3), polars.DataFrame([1]), threading.current_thread(), PerWorker(open, "a")
        assert not any(any(evidence_of(thing)[:2]) for thing in harmless)
        assert evidence_of(queue.Queue(), Sharded).for_none
    assert evidence_of(torch.zeros(1).share_memory_()) == Evidence(shares_memory=True)


def test_what_cannot_be_shipped_is_forked_with_no_warning():
    dataset = Calling(int)
    dataset.things = (i for i in range(3)), threading.current_thread(), dask.array.ones(3)
    loader = DataLoader(dataset, num_workers=2)
    assert flat(loader) == list(range(8)) and loader.stats().start_method == "fork"


def test_a_stream_over_a_pipe_is_read_once():
    import os

    ends = os.pipe()
    with open(ends[1], "w") as writer:
        writer.write("1\n2\n3\n")

    class Lines(Sharded):
        def __iter__(self):
            return map(int, self.function)

    with open(ends[0]) as reader, pytest.warns(FallbackWarning, match="dataset.function .* one process only"):
        assert flat(DataLoader(Lines(reader), num_workers=2)) == [1, 2, 3]


def test_a_job_that_needs_no_fresh_worker_starts_no_server():
    program = """
import psutil, surefeed, threading, time
threading.Thread(target=time.sleep, args=(60,), daemon=True).start()
loader = surefeed.DataLoader(range(8), num_workers=2)
print(len(list(loader)), loader.stats().start_method, psutil.Process().children())
"""
    assert run("-c", program) == ("8 fork []\n", "")
