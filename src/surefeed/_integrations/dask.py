"""Dask: its share of the cores in a fresh worker, and its arrays."""

import os
import sys
from typing import Any

import numpy as np

from surefeed._base.integrations import Integration, is_instance
from surefeed._data.arrays.grid import Grid
from surefeed._data.arrays.readers import Reader


class Support(Integration):
    def after_arrival(self) -> None:
        """Dask reads its variable at import, which the server has done."""
        config, share = sys.modules.get("dask.config"), os.environ.get("DASK_NUM_WORKERS", "")
        if config and share.isdigit() and config.get("num_workers", None) is None:
            config.set(num_workers=int(share))

    def array_reader(self, source: Any, name: str) -> Reader | None:
        return DaskReader(name, source) if is_instance(source, "dask.array", "Array") else None


class DaskReader(Reader):
    def __init__(self, name: str, array: Any) -> None:
        if any(size != size for size in array.shape):
            raise ValueError(f"{name} has chunks of unknown size. Call compute_chunk_sizes() on it first.")
        super().__init__(name, array.shape, array.dtype)
        self._array, self.grid = array, Grid(self.length, sizes=array.chunks[0])

    def read(self, start: int, stop: int, out: np.ndarray) -> None:
        out[...] = self._array[start:stop].compute(scheduler="synchronous")  # chunks run side by side already
