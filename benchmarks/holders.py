"""Datasets that hold much: one large array, or many small objects."""

import tempfile
from typing import Any

import numpy as np
import torch

from .workloads import Jpeg, Workload

_SHAPE = (5000, 100_000)  # 2 GB of float32


class Table(Workload):
    def __init__(self, values: Any) -> None:
        self.values, self.length = values, len(values)

    def __getitem__(self, index: int) -> Any:
        return float(self.values[index][::1024].sum()), index  # one value of every page


class Listing(Workload):
    batch_size = 4096

    def __init__(self, length: int) -> None:
        self.length = length
        self.items = [(f"/data/train/n{i % 1000:08}/image_{i:08}.jpeg", i % 1000) for i in range(length)]

    def __getitem__(self, index: int) -> Any:
        path, label = self.items[index]
        return len(path) + label, index


_files = []


def make(name: str) -> Workload:
    if name == "jpeg":
        return Jpeg()
    if name.endswith("tuples"):
        return Listing(int(name.split()[0].replace(",", "")))
    if "map" in name:
        _files.append(tempfile.NamedTemporaryFile())
        np.ones(_SHAPE, "f4").tofile(_files[-1].name)
        values = np.memmap(_files[-1].name, "f4", "r", shape=_SHAPE)
        assert values[:, ::1024].all()  # in memory already, as an array is
        return Table(values)
    return Table(
        torch.ones(_SHAPE) if "tensor" in name else np.ones(_SHAPE, "f4") if "2 GB" in name else np.ones((5000, 1))
    )
