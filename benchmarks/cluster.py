"""Workers on Ray: a head with no CPU, and two nodes with one each, all on this machine's loopback."""

import functools
import itertools
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

import surefeed

from . import measure, peers
from .workloads import Jpeg, Workload


class Blank(Workload):
    batch_size = 1

    def __init__(self, size: int) -> None:
        self.size = size

    def __getitem__(self, index: int) -> Any:
        return torch.zeros(self.size, dtype=torch.uint8), index


def _ray_data(dataset: Jpeg) -> Iterator[Any]:
    import ray.data

    def load(batch: dict[str, Any]) -> dict[str, Any]:
        pictures, indices = torch.utils.data.default_collate([dataset[index] for index in batch["id"].tolist()])
        return {"pictures": pictures.numpy(), "indices": indices.numpy()}

    ray.data.DataContext.get_current().enable_progress_bars = False
    rows = ray.data.range(len(dataset), override_num_blocks=len(dataset) // 128).map_batches(load, batch_size=32)
    for batch in rows.iter_torch_batches(batch_size=32, prefetch_batches=2):
        yield [batch["pictures"], batch["indices"]]


def _milliseconds_on_core(size: int) -> float:
    batches = peers.ours(Blank(size), cluster=surefeed.RayCluster(), prefetch_factor=2)
    count = 1000 if size < 1000 else 100
    assert sum(1 for _ in itertools.islice(batches, 20)) == 20
    began = time.process_time()
    assert sum(len(batch[0][0]) for batch in itertools.islice(batches, count)) == size * count
    spent = time.process_time() - began
    batches.close()
    return 1000 * spent / count


def _tables() -> Iterator[str]:
    dataset = Jpeg()
    on_head = surefeed.RayCluster(num_cpus=0, resources={"node:__internal_head__": 0.01})
    loaders = {
        "surefeed, local": peers.ours,
        "surefeed, on Ray, on the trainer's node": functools.partial(peers.ours, cluster=on_head),
        "surefeed, on Ray, on two other nodes": functools.partial(peers.ours, cluster=surefeed.RayCluster()),
        "Ray Data, on two other nodes": _ray_data,
    }
    trials = {
        n: lambda make=make: measure.steady_rate(make(dataset), dataset.check, 2, 5) for n, make in loaders.items()
    }
    rates = measure.interleaved(trials, 3)
    rows = [[name, rate, f"{rate.median / rates['surefeed, local'].median:.0%}"] for name, rate in rates.items()]
    yield measure.table("Jpeg, with two workers", ["loader", "samples/s", "of local"], rows)
    costs = measure.interleaved({size: lambda size=size: _milliseconds_on_core(size) for size in (100, 20_000_000)}, 3)
    small, large = costs.values()
    rows = [["a batch of 100 bytes", small], ["a batch of 20 MB", large]]
    rows.append(["each further MB", measure.number((large.median - small.median) / 20)])
    yield measure.table("The training process's cost on Ray", ["for", "CPU milliseconds"], rows)


def run() -> Iterator[str]:
    tests = Path(__file__).parent.parent / "tests"
    line = [
        sys.executable,
        str(tests / "loopback.py"),
        sys.executable,
        "-m",
        "benchmarks.cluster",
        str(measure.REPEATS),
    ]
    yield (
        subprocess.run(line, check=True, stdout=subprocess.PIPE, text=True)
        .stdout.partition("TABLES\n")[2]
        .partition("END\n")[0]
    )


if __name__ == "__main__":
    sys.path.append(str(Path(__file__).parent.parent / "tests"))
    from loopback import ray_cluster

    measure.REPEATS = int(sys.argv[1])
    torch.set_num_threads(1)
    with ray_cluster(cpus_on_node=1):
        print("TABLES\n" + "\n".join(_tables()) + "END")
