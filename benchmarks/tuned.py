"""JPEG with `seed`, and `num_workers="auto"`."""

import functools
from collections.abc import Iterator
from typing import Any

from . import measure, peers
from .throughput import THREADS
from .workloads import Jpeg, Rows, Sleeping


def _rate(make: Any, dataset: Any, warm: float = 0.4, seconds: float = 1.2, **options: Any) -> float:
    return measure.steady_rate(make(dataset, **options), dataset.check, warm, seconds)


def _jpeg(title: str) -> str:
    dataset = Jpeg()
    trials = {"surefeed, seed=0": functools.partial(_rate, peers.ours, dataset, seed=0)}
    trials["two bare processes"] = functools.partial(peers.bare_rate, dataset, 1.2)
    trials |= {name: functools.partial(_rate, make, dataset) for name, make in THREADS.items()}
    found = measure.interleaved(trials, times=4)
    rows = [[name, rate, f"{found['surefeed, seed=0'].median / rate.median:.2f}×"] for name, rate in found.items()]
    return measure.table(title, ["loader", "samples/s", "surefeed ÷ it"], rows)


def _auto(title: str) -> str:
    rows = []
    for name, dataset, counts in (
        ("rows", Rows(), (0, 2)),
        ("jpeg", Jpeg(), (2, 4)),
        ("10 ms of waiting", Sleeping(), (32, 64)),
    ):
        dataset.length = 20_000_000
        # Many workers deliver in waves, which a shorter stretch than auto's would miscount.
        trials = {n: functools.partial(_rate, peers.ours, dataset, 2, 3, num_workers=n, seed=0) for n in counts}
        trials["auto"] = functools.partial(_rate, peers.ours, dataset, 7, 3, num_workers="auto", seed=0)
        found = measure.interleaved(trials)
        best = max(counts, key=lambda count: found[count].median)
        rows.append([name, found["auto"], best, found[best], f"{found['auto'].median / found[best].median:.0%}"])
    return measure.table(title, ["workload", "auto", "best fixed number", "with it", "auto ÷ best"], rows)


def run() -> Iterator[str]:
    with peers.single_threaded():
        for title, make in (
            ("Jpeg, with seed", _jpeg),
            ('Samples/s of "auto", from the 7th second to the 10th', _auto),
        ):
            if measure.wanted(title):
                yield make(title)
