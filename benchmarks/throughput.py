"""Steady-state samples/s with two workers."""

import functools
from collections.abc import Iterator

from . import measure, peers, publish
from .workloads import MAIN

PROCESSES = {
    "torch": peers.torch_loader,
    "torchdata": peers.torchdata,
    "Grain": peers.grain,
    "SPDL, arena": peers.spdl_arena,
    "torchdata nodes": functools.partial(peers.nodes, method="process"),
}
THREADS = {
    "Grain, 2 threads": functools.partial(peers.grain, processes=0, threads=2),
    "SPDL, 2 threads": peers.spdl_by_batch,
    "torchdata nodes, 2 threads": functools.partial(peers.nodes, method="thread"),
}
LOADERS = {"surefeed": peers.ours, **PROCESSES, **THREADS}
LOADERS["torch, no workers"] = functools.partial(peers.torch_loader, num_workers=0)


def run() -> Iterator[str]:
    found = {}
    for name in filter(measure.wanted, MAIN):
        dataset = MAIN[name]()
        with peers.single_threaded():
            found[name] = measure.interleaved(
                {
                    label: lambda make=make, dataset=dataset: measure.steady_rate(make(dataset), dataset.check, 0.4, 1)
                    for label, make in LOADERS.items()
                },
            )
    rows = [[label, *(rates[label] for rates in found.values())] for label in LOADERS]
    groups = {"torch": ["torch"], "best peer with processes": PROCESSES, "best peer with threads": THREADS}
    for label, group in groups.items():
        ratios = [rates["surefeed"].median / max(rates[peer].median for peer in group) for rates in found.values()]
        rows.append([f"**surefeed ÷ {label}**", *(f"**{ratio:.2f}×**" for ratio in ratios)])
    if measure.PUBLISH and not measure.ONLY:
        publish.draw_chart({name: {label: f.median for label, f in rates.items()} for name, rates in found.items()})
    yield measure.table("Samples/s", ["loader", *found], rows)
