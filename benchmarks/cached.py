"""Photographs with torchvision's transforms, with and without `surefeed.cached`."""

import functools
import importlib.util
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

import surefeed

from . import measure, peers
from .throughput import THREADS
from .workloads import Jpeg

COUNT = 1280


def _folder(root: str, *, is_cached: bool = False) -> Any:
    from torchvision import datasets, transforms

    steps = [transforms.RandomResizedCrop(224), transforms.RandomHorizontalFlip(), transforms.ToTensor()]
    augment = transforms.Compose([*steps, transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))])
    load = datasets.folder.default_loader
    dataset = datasets.ImageFolder(
        root, augment, loader=surefeed.cached(load, max_bytes=2 << 30) if is_cached else load
    )
    dataset.batch_size = 32
    return dataset


def _epochs(make: Any, root: str, **options: Any) -> tuple[float, ...]:
    dataset, rates = _folder(root, **options), []
    for _ in range(2):
        began = time.perf_counter()
        assert sum(len(labels) for _, labels in make(dataset)) == COUNT
        rates.append(COUNT / (time.perf_counter() - began))
    return tuple(rates)


def run() -> Iterator[str]:
    if not importlib.util.find_spec("torchvision"):
        yield "Not measured: this run had no torchvision.\n"
        return
    with tempfile.TemporaryDirectory() as root, peers.single_threaded():
        (folder := Path(root, "class")).mkdir()
        files = Jpeg().files
        for number in range(COUNT):
            (folder / f"{number}.jpg").write_bytes(files[number % len(files)])
        ours = functools.partial(peers.ours, seed=0)
        others = {
            "surefeed": ours,
            "torch, forked": functools.partial(peers.torch_loader, multiprocessing_context="fork"),
        }
        trials = {"surefeed, cached": functools.partial(_epochs, ours, root, is_cached=True)}
        trials |= {name: functools.partial(_epochs, make, root) for name, make in (others | THREADS).items()}
        found = measure.interleaved(trials)
    best = found["surefeed, cached"][1].median
    rows = [[name, first, second, f"{best / second.median:.2f}×"] for name, (first, second) in found.items()]
    header = ["loader", "first epoch", "second epoch", "cached ÷ it, in the second"]
    yield measure.table(f"Pictures/s, with torch {torch.__version__}", header, rows)
