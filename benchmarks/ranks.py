"""What `uneven_ranks="stop"` costs two gloo ranks at 100 steps a second."""

import tempfile
import time
from collections.abc import Iterator
from typing import Any

import torch

import surefeed

from . import measure

STEPS, CHOICES = 200, (None, "stop")


def _rank(rank: int, folder: str, repeats: int, results: Any) -> None:
    torch.distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    for choice in CHOICES * repeats:
        for step, _ in enumerate(surefeed.DataLoader(range(STEPS + 1), num_workers=1, uneven_ranks=choice)):
            if not step:
                began = time.perf_counter()
            time.sleep(0.01)
            torch.distributed.all_reduce(torch.ones(1))
            ended = time.perf_counter()
        if not rank:
            results.put((STEPS + 1) / (ended - began))
    torch.distributed.destroy_process_group()


def run() -> Iterator[str]:
    results = torch.multiprocessing.get_context("spawn").SimpleQueue()
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(_rank, (folder, measure.REPEATS, results), nprocs=2)
    rates = [results.get() for _ in CHOICES * measure.REPEATS]
    figures = [measure.Figure(rates[first::2]) for first in range(2)]
    rows = [[choice, rate, f"{rate.median / figures[0].median:.1%}"] for choice, rate in zip(CHOICES, figures)]
    yield measure.table("Two ranks, with a step of 10 ms and an all-reduce", ["uneven_ranks", "steps/s", "share"], rows)
