"""Time windows of a Zarr array, and many files against one."""

import functools
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
import zarr

import surefeed

from . import measure

ROWS, CHUNK, FRAME, WINDOW, BATCH, FILES = 65_536, 64, (32, 32), 20, 32, 128
ALONG_FILES = (1, 10, 80)
CACHE_BYTES = 128 << 20  # half of the data


def _write(root: str) -> None:
    values = np.random.default_rng(0).integers(0, 64, (ROWS, *FRAME), "u1").astype("f4")
    values[:, 0, 0] = np.arange(ROWS)
    store = functools.partial(zarr.create_array, chunks=(CHUNK, *FRAME), dimension_names=("time", "y", "x"))
    store(f"{root}/one.zarr", name="v", data=values)
    np.save(f"{root}/one.npy", values)
    for number, part in enumerate(np.split(values, FILES)):
        store(f"{root}/part{number}.zarr", name="v", data=part)
        np.save(f"{root}/part{number}.npy", part)


def _check(batch: torch.Tensor, thorough: bool) -> int:
    assert not thorough or bool((batch[:, :, 0, 0].diff() == 1).all())
    return len(batch)


def _epoch(source: str, **options: Any) -> tuple[float, float]:
    """(windows/s with the workers' start, decodes for each chunk)."""
    make = surefeed.ArrayDataset.concatenate if "*" in source else surefeed.ArrayDataset
    dataset = make(source, window=WINDOW, cache_bytes=CACHE_BYTES, **options)
    began, seen = time.perf_counter(), 0
    for number, batch in enumerate(
        surefeed.DataLoader(dataset, BATCH, sampler=surefeed.ChunkSampler(dataset), num_workers=2)
    ):
        seen += _check(batch, number % 64 == 0)
    assert seen == len(dataset)
    decodes = sum(int(cache.store.head["decodes"]) for cache in dataset._table.caches.values())
    return seen / (time.perf_counter() - began), decodes / (ROWS / CHUNK)


class _BySample(torch.utils.data.Dataset):
    def __init__(self, library: str, root: str) -> None:
        if library == "xbatcher":
            import xarray
            import xbatcher

            array = xarray.open_zarr(f"{root}/one.zarr", chunks=None, consolidated=False)["v"]
            sizes = {"time": WINDOW, "y": FRAME[0], "x": FRAME[1]}
            windows = xbatcher.BatchGenerator(array, sizes, {"time": WINDOW - 1})
            self.read = lambda index: windows[index].values
        else:
            array = zarr.open(f"{root}/one.zarr/v", mode="r")
            self.read = lambda index: array[index : index + WINDOW]

    def __len__(self) -> int:
        return ROWS - WINDOW + 1

    def __getitem__(self, index: int) -> torch.Tensor:
        return torch.from_numpy(self.read(index))


def _by_sample(dataset: _BySample) -> float:
    return measure.steady_rate(torch.utils.data.DataLoader(dataset, BATCH, shuffle=True, num_workers=2), _check, 0.3, 1)


def _limit(root: str) -> float:
    """Two threads decode each chunk once, and copy its windows to a buffer that they keep."""
    array = zarr.open(f"{root}/one.zarr/v", mode="r")

    def half(first: int) -> None:
        out, places = np.empty((BATCH * WINDOW, *FRAME), "f4"), np.arange(BATCH)[:, None] + np.arange(WINDOW)
        for start in range(first, ROWS, 32 * CHUNK):
            rows = array[start : start + 16 * CHUNK]
            for at in range(0, len(rows), BATCH):
                np.take(rows, (places + at).ravel(), axis=0, out=out, mode="wrap")

    began = time.perf_counter()
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(half, (0, 16 * CHUNK)))
    return ROWS / (time.perf_counter() - began)


def _write_days(root: str) -> None:
    """Write the same 1,920 hours as one NetCDF file, as 10, and as 80."""
    import xarray

    values = np.random.default_rng(0).integers(0, 64, (1920, 96, 96), "u1").astype("f4")
    values[:, 0, 0] = np.arange(len(values))
    hours = np.datetime64("2020-01-01", "ns") + np.arange(len(values)) * np.timedelta64(1, "h")
    whole = xarray.Dataset({"v": (("time", "y", "x"), values)}, {"time": hours, "y": range(96), "x": range(96)})
    for files in ALONG_FILES:
        for number, part in enumerate(np.split(np.arange(len(values)), files)):
            encoding = {"v": {"zlib": True, "chunksizes": (24, 96, 96)}}
            whole.isel(time=part).to_netcdf(f"{root}/{files}_{number}.nc", encoding=encoding)


def _along() -> str:
    with tempfile.TemporaryDirectory() as root:
        _write_days(root)
        options = {"variables": "v", "along": "time"}
        trials = {str(files): functools.partial(_epoch, f"{root}/{files}_*.nc", **options) for files in ALONG_FILES}
        found = {files: rate for files, (rate, _) in measure.interleaved(trials, times=3).items()}
    rows = [[files, rate, f"{rate.median / found['1'].median:.0%}"] for files, rate in found.items()]
    return measure.table("NetCDF files along one time axis", ["files", "windows/s", "of one file"], rows)


def run() -> Iterator[str]:
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as root:
        _write(root)
        ours = {
            "one Zarr array": functools.partial(_epoch, f"{root}/one.zarr/v"),
            f"{FILES} Zarr files": functools.partial(_epoch, f"{root}/part*.zarr", variables="v"),
            "one .npy file": functools.partial(_epoch, f"{root}/one.npy"),
            f"{FILES} .npy files": functools.partial(_epoch, f"{root}/part*.npy"),
        }
        others = {
            f"{n}, torch's loader": functools.partial(_by_sample, _BySample(n, root)) for n in ("xbatcher", "Zarr")
        }
        found = measure.interleaved(ours | others | {"limit": functools.partial(_limit, root)})
    peer, rows = max(found[name].median for name in others), []
    for name, figures in found.items():
        rate, decodes = figures if name in ours else (figures, None)
        ratios = f"{rate.median / found['limit'].median:.0%}", f"{rate.median / peer:.1f}×"
        rows.append([name, rate, *ratios, f"{decodes.median:.2f}" if decodes and decodes.median else ""])
    yield measure.table(
        "Shuffled windows", ["source", "windows/s", "of the limit", "÷ best peer", "decodes a chunk"], rows
    )
    yield _along()
