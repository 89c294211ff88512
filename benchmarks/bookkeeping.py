"""What recovery, seeds and checkpoints cost on the rows workload."""

from collections.abc import Iterator
from typing import Any

import surefeed

from . import measure, peers
from .workloads import Rows


def _saving(dataset: Rows) -> Iterator[Any]:
    with surefeed.DataLoader(dataset, dataset.batch_size, num_workers=2) as loader:
        for batch in loader:
            loader.state_dict()
            yield batch


def run() -> Iterator[str]:
    dataset = Rows()
    loaders = {
        "max_restarts=0, stall_warning_seconds=None": lambda: peers.ours(
            dataset, max_restarts=0, stall_warning_seconds=None
        ),
        "defaults": lambda: peers.ours(dataset),
        "max_skipped_samples=10": lambda: peers.ours(dataset, max_skipped_samples=10),
        "seed=0": lambda: peers.ours(dataset, seed=0),
        "state_dict() at every step": lambda: _saving(dataset),
        "torch's loader": lambda: peers.torch_loader(dataset),
    }
    rates = measure.interleaved(
        {n: lambda make=make: measure.steady_rate(make(), dataset.check) for n, make in loaders.items()}
    )
    first = next(iter(rates.values())).median
    rows = [[name, rate, f"{rate.median / first:.0%}"] for name, rate in rates.items()]
    yield measure.table("Bookkeeping, on rows", ["setting", "samples/s", "of the first"], rows)
