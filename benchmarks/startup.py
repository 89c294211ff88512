"""Time to the first batch, each in a new program."""

import importlib
import json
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
