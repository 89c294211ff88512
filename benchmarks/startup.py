"""Time to the first batch, each in a new program."""

import functools
import importlib
import itertools
import json
import random
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from typing import Any

from . import measure

WAYS = {
    "surefeed": ("surefeed", None),
    "torch": ("torch.utils.data", None),
    'surefeed, "spawn" (fresh workers)': ("surefeed", "spawn"),
    'torch, "spawn"': ("torch.utils.data", "spawn"),
}


def _in_new_program(way: Any) -> tuple[float, ...]:
    line = [sys.executable, "-m", "benchmarks.startup", json.dumps(way)]
    return tuple(json.loads(subprocess.run(line, check=True, stdout=subprocess.PIPE).stdout))


def run() -> Iterator[str]:
    measure.compile_package()
    found = measure.interleaved({name: lambda way=way: _in_new_program(way) for name, way in WAYS.items()})
    rows = [[name, *figures] for name, figures in found.items()]
    yield measure.table("Seconds to the first batch, on jpeg", ["workers", "first epoch", "later epochs"], rows)
    rows = []
    for name, (build, sizes) in CROWDS.items():
        for size in sizes:
            dataset = build(size)
            modules = "surefeed", "torch.utils.data"
            found = measure.interleaved({each: functools.partial(_first_batch, each, dataset) for each in modules})
            rows.append([name, f"{size:,}", *found.values()])
    yield measure.table("Seconds to the first batch, of many objects", ["dataset", "size", "surefeed", "torch"], rows)


class _Node:
    def __init__(self, following: Any = None) -> None:
        self.number, self.following = 0, following


class _Objects:
    def __init__(self, objects: list[_Node]) -> None:
        self.objects = objects

    def __len__(self) -> int:
        return len(self.objects)

    def __getitem__(self, index: int) -> int:
        return self.objects[index].number


def _graph(size: int) -> _Objects:
    nodes = [_Node() for _ in range(size)]
    for node in nodes:
        node.following = random.sample(nodes, 4)
    return _Objects(nodes)


def _parts(size: int) -> Any:
    from torch.utils.data import ConcatDataset

    return ConcatDataset([_Objects([_Node()]) for _ in range(size)])


CROWDS = {
    "a graph": (_graph, (20_000, 200_000)),
    "linked frames": (
        lambda size: _Objects([*itertools.accumulate(range(size), lambda last, _: _Node(last), initial=_Node())]),
        (12_000, 120_000),
    ),
    "objects": (lambda size: _Objects([_Node() for _ in range(size)]), (1_000_000, 10_000_000)),
    "a ConcatDataset": (_parts, (20_000, 200_000)),
}


def _first_batch(module: str, dataset: Any) -> float:
    kind, began = importlib.import_module(module).DataLoader, time.perf_counter()
    next(batches := iter(kind(dataset, 64, num_workers=2)))
    seconds = time.perf_counter() - began
    del batches
    return seconds


def _measure_here(module: str, context: str | None) -> list[float]:
    from .workloads import Jpeg

    kind, dataset = importlib.import_module(module).DataLoader, Jpeg()
    waits, began = [], time.perf_counter()
    loader = kind(dataset, dataset.batch_size, num_workers=2, multiprocessing_context=context)
    for _ in range(4):
        batch = next(batches := iter(loader))
        waits.append(time.perf_counter() - began)
        dataset.check(batch, True)
        del batches, batch
        began = time.perf_counter()
    return [waits[0], statistics.median(waits[1:])]


if __name__ == "__main__":
    print(json.dumps(_measure_here(*json.loads(sys.argv[1]))))
