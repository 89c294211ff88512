"""ArrayDataset and ChunkSampler on video clips, and how well a model trains on their order."""

import tempfile
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import zarr

import surefeed

from . import clips, measure, servers

COUNT = 8192


def _by_sample(library: str, folder: str) -> float:
    dataset = clips.BySample(library, folder, COUNT)
    sampler = torch.utils.data.RandomSampler(dataset, num_samples=100 * COUNT)  # more than any machine reads in time
    loader = torch.utils.data.DataLoader(dataset, 32, sampler=sampler, num_workers=2)
    return measure.steady_rate(loader, lambda batch, _: len(batch))


def _speed(root: str) -> Iterator[str]:
    small, large = clips.write(f"{root}/small", COUNT), clips.write(f"{root}/large", 10 * COUNT)
    with servers.serving(0.02, root) as port:
        ours = {
            "8,192 clips": lambda: clips.epochs(small, 3),
            "8,192 clips, with persistent workers": lambda: clips.epochs(small, 3, persistent_workers=True),
            "81,920 clips": lambda: clips.epochs(large, 1),
            "8,192 clips over HTTP with 20 ms of delay": lambda: clips.epochs(f"http://127.0.0.1:{port}/small", 3),
            "8,192 clips, cast in place: `x.float().div_(255)`": lambda: clips.epochs(
                small, 3, lambda x: x.float().div_(255)
            ),
        }
        limits = {
            f"limit: decode with {n} and cast": lambda n=n: clips.limit(n, small, COUNT)
            for n in ("Zarr", "TensorStore")
        }
        others = {
            f"{n} by sample, torch's loader": lambda n=n: _by_sample(n, small) for n in ("Dask", "Zarr", "TensorStore")
        }
        found = measure.interleaved(ours | limits | others, 3)
    limit, peer = (max(found[name].median for name in group) for group in (limits, others))
    rows = []
    for name, figures in found.items():
        rate, *rest = figures if name in ours else [figures]
        rest = [measure.number(figure.median) for figure in rest] or [""] * 3
        rows.append([name, rate, f"{rate.median / limit:.0%}", f"{rate.median / peer:.1f}×", *rest])
    header = [
        "reader",
        "clips/s",
        "of the limit",
        "÷ best by sample",
        "decodes a chunk",
        "chunks a batch",
        "memory (MB)",
    ]
    yield measure.table("Shuffled clips", header, rows)


def _accuracy(folder: str, order: str, seed: int, held_out: Any) -> float:
    data = surefeed.ArrayDataset((f"{folder}/x", f"{folder}/y"), cache_bytes=48 * 64 * (32 * 4 + 8))
    whole = surefeed.ArrayDataset(tuple(zarr.open(f"{folder}/{name}")[:] for name in "xy"))
    torch.manual_seed(seed)
    model = torch.nn.Sequential(torch.nn.Linear(32, 64), torch.nn.ReLU(), torch.nn.Linear(64, 10))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, 3 * len(data) // 32)
    if order == "ChunkSampler":
        loader = surefeed.DataLoader(data, 32, sampler=surefeed.ChunkSampler(data, seed=seed))
    else:
        loader = surefeed.DataLoader(whole, 32, shuffle=order == "full shuffle", seed=seed)
    for _ in range(3):
        for x, y in loader:
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(x), y).backward()
            optimizer.step()
            schedule.step()
    return 100 * float((model(held_out[0]).argmax(1) == held_out[1]).float().mean())


def _quality(root: str) -> str:
    random = np.random.default_rng(0)
    centres = random.normal(0, 0.5, (10, 32))

    def draw(count: int) -> tuple[Any, Any]:
        labels = np.arange(count) * 10 // count
        return (centres[labels] + random.normal(size=(count, 32))).astype("f4"), labels

    for name, values in zip("xy", draw(COUNT * 2)):
        zarr.create_array(f"{root}/{name}", data=values, chunks=(64, *values.shape[1:]))
    held_out = [*map(torch.from_numpy, draw(COUNT))]
    orders = ("full shuffle", "ChunkSampler", "stored order")
    rows = [[order, measure.Figure([_accuracy(root, order, seed, held_out) for seed in range(5)])] for order in orders]
    return measure.table("Training on data sorted by class", ["order", "held-out accuracy (%)"], rows)


def run() -> Iterator[str]:
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as root:
        if measure.wanted("Shuffled clips"):
            yield from _speed(root)
        if measure.wanted("Training on data sorted by class"):
            yield _quality(root)
