"""What recovery, seeds and checkpoints cost on the rows workload."""

import operator
import statistics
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
    running = {name: make() for name, make in loaders.items()}
    rates: dict[str, list[float]] = {name: [] for name in running}
    for _ in range(40):  # short turns, since the differences are smaller than the machine's drift
        for name, batches in running.items():
            rates[name].append(measure.steady_rate((batch for batch in batches), dataset.check, 0.05, 0.2))
    first = next(iter(rates.values()))
    shares = {name: statistics.median(map(operator.truediv, found, first)) for name, found in rates.items()}
    rows = [[name, measure.Figure(found), f"{shares[name]:.0%}"] for name, found in rates.items()]
    yield measure.table("Bookkeeping, on rows", ["setting", "samples/s", "of the first, turn by turn"], rows)
