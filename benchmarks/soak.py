"""Kill 200 of the loader's own workers at random moments. Every batch must equal an undisturbed run's."""

import contextlib
import os
import random
import signal
import threading
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import psutil
import torch

import surefeed

from . import measure

KILLS = 200


class Noisy(torch.utils.data.Dataset):
    def __len__(self) -> int:
        return 100_000_000

    def __getitem__(self, index: int) -> Any:
        return torch.rand(4096) + np.random.rand() + random.random(), index, os.getpid()


def run() -> Iterator[str]:
    warnings.simplefilter("ignore", surefeed.LoaderWarning)
    options = {"batch_size": 16, "shuffle": True, "seed": 0}
    loader = surefeed.DataLoader(Noisy(), num_workers=3, max_restarts=KILLS, **options)
    chance, killed, rows, killer = random.Random(0), set(), [], None
    descriptors: list[int] = []

    def kill(process: psutil.Process) -> None:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(signal.SIGKILL)

    for number, (batch, expected) in enumerate(zip(loader, surefeed.DataLoader(Noisy(), **options))):
        assert torch.equal(batch[0], expected[0]) and torch.equal(batch[1], expected[1]), f"batch {number} differs"
        restarts, pid = loader.stats().restarts, int(batch[2][0])
        if number % 50 or restarts < len(killed) or pid in killed:
            continue
        descriptors.append(psutil.Process().num_fds())
        if restarts % 50 == 0 and number:
            # The least of the last few, since a slab that is on its way holds a descriptor for a moment.
            rows.append([restarts, number, measure.number(measure.tree_megabytes()), min(descriptors[-5:])])
        if restarts == KILLS:
            break
        killed.add(pid)
        killer = threading.Timer(chance.uniform(0, 0.05), kill, [psutil.Process(pid)])
        killer.start()
    assert rows[-1][3] <= rows[0][3], "descriptors grew"
    yield measure.table("Soak", ["workers killed", "batches, all equal", "memory (MB)", "descriptors"], rows)
