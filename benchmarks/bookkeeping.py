"""What recovery, seeds, checkpoints and `stats()` cost on the rows workload."""

import operator
import statistics
import timeit
from collections.abc import Iterator
from time import perf_counter
from typing import Any

import surefeed
from surefeed._batches.spec import BatchResult
from surefeed._epoch.stats import Counters

from . import measure, peers
from .workloads import Rows


def _saving(dataset: Rows) -> Iterator[Any]:
    with surefeed.DataLoader(dataset, dataset.batch_size, num_workers=2) as loader:
        for batch in loader:
            loader.state_dict()
            yield batch


def _counting_seconds() -> float:
    """Return what the training process spends on `stats()` for each batch, with its readings of the clock."""
    counters, result = Counters(), BatchResult()

    def count() -> None:
        asked = perf_counter()
        began = perf_counter()
        counters.add_sampling(perf_counter() - began)
        counters.add_batch(0, result, asked, asked, perf_counter())

    return statistics.median(timeit.repeat(count, number=10_000, repeat=21)) / 10_000


def _counting() -> str:
    """It is too small to show in a comparison of rates, so it is timed by itself."""
    dataset, rows = Rows(), []
    for workers in (2, 0):
        with surefeed.DataLoader(dataset, dataset.batch_size, num_workers=workers) as loader:
            batch = dataset.batch_size / measure.steady_rate(loader, dataset.check)
        counting = _counting_seconds()
        rows.append([workers, measure.number(batch * 1e6), measure.number(counting * 1e6), f"{counting / batch:.1%}"])
    return measure.table("Counting for `stats()`, on rows", ["workers", "a batch (µs)", "counting (µs)", "share"], rows)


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
    running.clear()
    yield _counting()
