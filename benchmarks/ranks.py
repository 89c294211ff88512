"""What `uneven_ranks="stop"` costs two gloo ranks at 100 steps a second."""

import functools
import tempfile
import time
from collections.abc import Iterator
from typing import Any

import torch

import surefeed

from . import measure

STEPS, CHOICES = 100, (None, "stop")


def _rate(choice: str | None, reduces: bool) -> float:
    batches = iter(surefeed.DataLoader(range(STEPS + 1), num_workers=1, uneven_ranks=choice))
    next(batches)
    torch.distributed.barrier()
    began = ended = time.perf_counter()
    for _ in batches:
        time.sleep(0.01)
        if reduces:
            torch.distributed.all_reduce(torch.ones(1))
        ended = time.perf_counter()
    return STEPS / (ended - began)


def _rank(rank: int, folder: str, repeats: int, results: Any) -> None:
    torch.distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    measure.REPEATS, rows = repeats, []
    for step, reduces in (("10 ms", False), ("10 ms and an all-reduce", True)):
        found = measure.interleaved({str(each): functools.partial(_rate, each, reduces) for each in CHOICES}, times=4)
        rows.append([step, *map(str, found.values()), f"{1 - found['stop'].median / found['None'].median:.1%}"])
    if not rank:
        results.put(rows)
    torch.distributed.destroy_process_group()


def run() -> Iterator[str]:
    results = torch.multiprocessing.get_context("spawn").SimpleQueue()
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(_rank, (folder, measure.REPEATS, results), nprocs=2)
    yield measure.table("Steps/s of two ranks", ["a step is", "uneven_ranks=None", '"stop"', "cost"], results.get())
