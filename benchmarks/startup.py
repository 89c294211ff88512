"""Time to the first batch, and memory, each in a new program."""

import json
import subprocess
import sys
import time
from collections.abc import Iterator
from typing import Any

from . import measure


def in_new_program(*arguments: Any) -> tuple[float, ...]:
    """(seconds to the first batch of epoch 1, the same for later epochs, megabytes that workers add)."""
    line = [sys.executable, "-m", "benchmarks.startup", json.dumps(arguments)]
    return tuple(json.loads(subprocess.run(line, check=True, stdout=subprocess.PIPE).stdout))


def run() -> Iterator[str]:
    measure.compile_package()
    found = measure.interleaved({k: lambda k=k: in_new_program(k, "jpeg", 2) for k in ("surefeed", "fork", "spawn")})
    rows = [[name, first, later] for name, (first, later, _) in found.items()]
    ratios = [
        f"**{found['surefeed'][i].median / found[peer][i].median:.2f}× {peer}**"
        for i, peer in enumerate(("spawn", "fork"))
    ]
    header = ["workers", "first epoch", "later epochs"]
    yield measure.table("Seconds to the first batch, on jpeg", header, [*rows, ["**surefeed**", *ratios]])


def _measure_here(kind: str, data: str, workers: int) -> list[float]:
    import torch

    from . import holders

    if kind == "surefeed":
        from surefeed import DataLoader

        options = {}
    else:
        DataLoader, options = torch.utils.data.DataLoader, {"multiprocessing_context": kind}
    dataset = holders.make(data)
    before, began = measure.tree_megabytes(), time.perf_counter()
    loader = DataLoader(dataset, dataset.batch_size, num_workers=workers, **options)
    waits, most = [], 0.0
    for _ in range(4):
        batches = iter(loader)
        batch = next(batches)
        waits.append(time.perf_counter() - began)
        dataset.check(batch, True)
        if data != "jpeg":
            for batch in batches:  # touch it all, and weigh before the workers end
                if dataset.indices_of(batch)[-1] == len(dataset) - 1:
                    most = max(most, measure.tree_megabytes() - before)
        del batches, batch
        began = time.perf_counter()
    return [waits[0], sorted(waits[1:])[1], most]


if __name__ == "__main__":
    print(json.dumps(_measure_here(*json.loads(sys.argv[1]))))
