"""Training jobs on a CUDA device, in turns with torch's loader, and the copy into pinned memory."""

import functools
import importlib.util
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import nn

import surefeed
from surefeed._base import cuda
from surefeed._epoch.device import Pinner
from surefeed._plans.floats import Deferred, Table

from . import measure

Step = Callable[[torch.Tensor, torch.Tensor], None]


def _pinning() -> str:
    """Ordinary memory that is used again stands for torch's pinned allocator."""
    floats, out, pinner = torch.rand(256, 3, 224, 224), torch.rand(256, 3, 224, 224), Pinner()
    pictures = Deferred(floats.mul(255).byte(), Table(torch.rand(3, 16, 16)))
    torch.set_num_threads(1)  # as under torchrun

    def milliseconds(copy: Callable[[], Any]) -> float:
        began = time.perf_counter()
        copy()
        return 1000 * (time.perf_counter() - began)

    ways = {
        "floats, by one thread": lambda: out.copy_(floats),
        "floats, spread": lambda: pinner.pinned(floats),
        "bytes to floats, spread (`pin_memory`)": lambda: pinner.looked_up(pictures),
        "bytes, by one thread (`device`)": lambda: out.view(torch.uint8)[..., :224].copy_(pictures.pixels),
    }
    with mock.patch.multiple(cuda.runtime, empty_pinned=lambda *_: out, is_pinned=lambda _: False):
        found = measure.interleaved({name: functools.partial(milliseconds, way) for name, way in ways.items()}, times=5)
    pinner.close(wait=True)
    return measure.table("Pinning 256 pictures, with ordinary memory in its place", ["copy", "ms"], found.items())


def _trainer(model: nn.Module) -> Step:
    optimizer = torch.optim.SGD(model.cuda().parameters(), 0.01)

    def step(x: torch.Tensor, y: torch.Tensor) -> None:
        with torch.autocast("cuda", torch.bfloat16):
            nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def _rate(make: Callable[[], Any], step: Step) -> float:
    torch.cuda.synchronize()
    began, seen = time.perf_counter(), 0
    for x, y in make():
        step(x.cuda(non_blocking=True), y.cuda(non_blocking=True))
        seen += len(y)
    torch.cuda.synchronize()
    return seen / (time.perf_counter() - began)


def _job(name: str, dataset: Any, size: int, workers: int, step: Step) -> list[Any]:
    """The limit is the same step on a batch that lies on the GPU, or for `feed` in pinned memory."""
    options = {"batch_size": size, "shuffle": True, "drop_last": True, "num_workers": workers}
    batch = next(iter(torch.utils.data.DataLoader(dataset, size)))
    ready = [[part.pin_memory() if name == "feed" else part.cuda() for part in batch]] * 50
    ways = {
        "limit": lambda: ready,
        "torch": lambda: torch.utils.data.DataLoader(dataset, pin_memory=True, **options),
        "pinned": lambda: surefeed.DataLoader(dataset, pin_memory=True, **options),
        "device": lambda: surefeed.DataLoader(dataset, device="cuda", **options),
    }
    _rate(ways["limit"], step)
    return [
        name,
        *measure.interleaved({way: functools.partial(_rate, make, step) for way, make in ways.items()}).values(),
    ]


def _jobs(folder: Path) -> Iterator[list[Any]]:
    workers = max(2, len(os.sched_getaffinity(0)) - 2)
    pictures = torch.utils.data.TensorDataset(torch.rand(512, 3, 224, 224), torch.arange(512))
    yield _job("feed", torch.utils.data.Subset(pictures, [*range(512)] * 75), 256, min(8, workers), lambda *_: None)
    rows = torch.utils.data.TensorDataset(torch.randn(400_000, 128), torch.randint(10, (400_000,)))
    yield _job("table", rows, 1024, 0, _trainer(nn.Sequential(nn.Linear(128, 512), nn.ReLU(), nn.Linear(512, 10))))
    if importlib.util.find_spec("torchvision"):
        from torchvision.models import resnet18

        from . import recipe_datasets

        layers = [each for a, b in ((3, 64), (64, 128), (128, 256)) for each in (nn.Conv2d(a, b, 3, 2, 1), nn.ReLU())]
        small = nn.Sequential(*layers, nn.Flatten(), nn.Linear(4096, 10))
        yield _job("cifar", recipe_datasets.cifar(folder).dataset, 128, 2, _trainer(small))
        recipe_datasets.write_files(folder, 256 * 84)
        yield _job("resnet18", recipe_datasets.imagenet(folder).dataset, 256, workers, _trainer(resnet18()))


def run() -> Iterator[str]:
    if torch.cuda.is_available():
        header = ["job", "limit", "torch, `pin_memory`", "surefeed, `pin_memory`", "surefeed, `device`"]
        with tempfile.TemporaryDirectory() as folder:
            yield measure.table(f"Samples/s on {torch.cuda.get_device_name()}", header, _jobs(Path(folder)))
    else:
        yield "The training jobs are not measured: this run had no CUDA device.\n"
    yield _pinning()
