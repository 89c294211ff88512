"""Batches on a CUDA device."""

import time
from collections.abc import Iterator
from typing import Any

import torch

from . import measure, peers
from .workloads import Large


def _copied(batches: Iterator[Any]) -> Iterator[Any]:
    for batch in batches:
        yield [part.cuda(non_blocking=True) for part in batch]


def _check(batch: Any, thorough: bool) -> int:
    assert batch[0].is_cuda
    assert not thorough or bool((batch[0] == batch[1].view(-1, 1, 1, 1)).all())
    return len(batch[1])


def _bandwidth() -> float:
    source = torch.ones(64, 3, 224, 224).pin_memory()
    torch.cuda.synchronize()
    began = time.perf_counter()
    for _ in range(200):
        source.cuda(non_blocking=True)
    torch.cuda.synchronize()
    return 200 * 64 / (time.perf_counter() - began)


def run() -> Iterator[str]:
    if not torch.cuda.is_available():
        yield "Not measured: this run had no CUDA device.\n"
        return
    loaders = {
        "surefeed, device='cuda'": lambda: peers.ours(Large(), device="cuda"),
        "surefeed, pin_memory=True": lambda: _copied(peers.ours(Large(), pin_memory=True)),
        "torch, pin_memory=True": lambda: _copied(peers.torch_loader(Large(), pin_memory=True)),
    }
    trials = {name: lambda make=make: measure.steady_rate(make(), _check) for name, make in loaders.items()}
    rates = measure.interleaved(trials | {"limit: copies from pinned memory": _bandwidth})
    yield measure.table(f"Large, onto {torch.cuda.get_device_name()}", ["loader", "samples/s"], rates.items())
