"""The wait between epochs, and what the loader takes from a training step."""

import contextlib
import operator
import resource
import statistics
import time
from collections.abc import Iterator
from typing import Any

import torch

import surefeed

from . import measure
from .workloads import Jpeg, Rows


def _first_batch_milliseconds(kind: Any, dataset: Any, persistent: bool) -> float:
    loader, waits = kind(dataset, dataset.batch_size, num_workers=2, persistent_workers=persistent), []
    for _ in range(8):
        began = time.perf_counter()
        for number, _ in enumerate(loader):
            if not number:
                waits.append(time.perf_counter() - began)
    return 1000 * statistics.median(waits[1:])


def _with_open_files(kind: Any, count: int) -> float:
    """The program holds the files open, and each worker of surefeed's gets an offset of its own in each."""
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    dataset = Rows()
    dataset.length = 4 * dataset.batch_size
    with contextlib.ExitStack() as files:
        for _ in range(count):
            files.enter_context(open(__file__, "rb"))
        return _first_batch_milliseconds(kind, dataset, persistent=False)


def _step() -> None:
    total = 0
    for number in range(100_000):
        total += number * number


def _step_ratio(kind: Any) -> tuple[float, ...]:
    """Steps with a batch and steps beside a loader at rest take turns, so that both meet the same machine."""
    batches, steps, loops = iter(kind(Rows(), 32, num_workers=1)), ([], []), ([], [])
    for turn in range(200):
        for _ in range(3):
            asked = time.perf_counter()
            if turn % 2:
                next(batches)
            began = time.perf_counter()
            _step()
            ended = time.perf_counter()
            steps[turn % 2].append(ended - began)
            loops[turn % 2].append(ended - asked)
    return tuple(100 * statistics.median(map(operator.truediv, *times)) for times in (steps, loops))


def run() -> Iterator[str]:
    kinds, rows = {"surefeed": surefeed.DataLoader, "torch": torch.utils.data.DataLoader}, []
    for dataset in (Rows(), Jpeg()):
        dataset.length = 4 * dataset.batch_size
        for persistent in (True, False):
            trials = {
                n: lambda k=k, d=dataset, p=persistent: _first_batch_milliseconds(k, d, p) for n, k in kinds.items()
            }
            ours, theirs = measure.interleaved(trials, 3).values()
            rows.append(
                [type(dataset).__name__.lower(), persistent, ours, theirs, f"{ours.median / theirs.median:.2f}×"]
            )
    trials = {name: lambda kind=kind: _with_open_files(kind, 10_000) for name, kind in kinds.items()}
    ours, theirs = measure.interleaved(trials, 3).values()
    rows.append(["rows, beside 10,000 open files", False, ours, theirs, f"{ours.median / theirs.median:.2f}×"])
    yield measure.table(
        "Milliseconds to a later epoch's first batch", ["workload", "persistent", *kinds, "ratio"], rows
    )
    ratios = measure.interleaved({name: lambda kind=kind: _step_ratio(kind) for name, kind in kinds.items()})
    yield measure.table(
        "A pure-Python step of about 5 ms, with one worker",
        ["loader", "the step (% of its speed with no loading)", "step and next() together (%)"],
        [[n, *r] for n, r in ratios.items()],
    )
