"""Video clips in Zarr, and the ways to read them."""

import os
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
import zarr

import surefeed

from . import measure

CLIP, CHUNK, CACHE_BYTES = (20, 64, 64), 64, 256_000_000
_DISTINCT_CHUNKS = 128


def cast(clips: torch.Tensor) -> torch.Tensor:
    return clips.float() / 255


def write(folder: str, count: int) -> str:
    """Bright moving squares on black, like moving digits. Past 8,192 clips, the chunks' files repeat."""
    array = zarr.create_array(folder, shape=(count, *CLIP), chunks=(CHUNK, *CLIP), dtype="uint8")
    random = np.random.default_rng(0)
    for chunk in range(count // CHUNK):
        if chunk >= _DISTINCT_CHUNKS:
            shutil.copytree(f"{folder}/c/{chunk % _DISTINCT_CHUNKS}", f"{folder}/c/{chunk}")
            continue
        clips = np.zeros((CHUNK, *CLIP), "u1")
        for clip in clips:
            for square in random.integers(0, 256, (2, 16, 16), "u1"):
                x, y = random.integers(0, 28, 2)
                for time_step, frame in enumerate(clip):
                    frame[y + time_step :, x + time_step :][:16, :16] = square
        clips[:, 0, 0, 0], clips[:, 0, 0, 1] = chunk, np.arange(CHUNK)
        array[chunk * CHUNK : (chunk + 1) * CHUNK] = clips
    return folder


def open_with(library: str, folder: str) -> Any:
    """A function from a key to a NumPy array."""
    if library == "TensorStore":
        import tensorstore

        store = tensorstore.open({"driver": "zarr3", "kvstore": f"file://{folder}"}).result()
        return lambda key: store[key].read().result()
    if library == "Dask":
        import dask.array

        lazy = dask.array.from_zarr(folder)
        return lambda key: lazy[key].compute(scheduler="synchronous")
    return zarr.open_array(folder, mode="r").__getitem__


class BySample(torch.utils.data.Dataset):
    def __init__(self, library: str, folder: str, count: int) -> None:
        self.library, self.folder, self.count, self.read = library, folder, count, None

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> torch.Tensor:
        self.read = self.read or open_with(self.library, self.folder)  # in the worker, or it would not survive the fork
        return cast(torch.from_numpy(self.read(index)))


def limit(library: str, folder: str, count: int) -> float:
    """Clips/s of two threads that only decode each chunk once and cast it, in a child that may start threads."""
    read_end, write_end = os.pipe()
    if not (pid := os.fork()):
        measure.keep_freed_memory()
        read = open_with(library, folder)
        with ThreadPoolExecutor(2) as pool:
            for _ in range(2):
                began = time.perf_counter()
                starts = range(0, count, CHUNK)
                total = sum(pool.map(lambda at: len(cast(torch.from_numpy(read(slice(at, at + CHUNK))))), starts))
        os.write(write_end, str(total / (time.perf_counter() - began)).encode())
        os._exit(0)
    os.close(write_end)
    with open(read_end) as file:
        os.waitpid(pid, 0)
        return float(file.read())


def epochs(address: str, count: int, transform: Any = cast, **options: Any) -> tuple[float, float, float, float]:
    """(clips/s, decodes for each chunk and epoch, different chunks in a batch, megabytes), over whole epochs."""
    clips = surefeed.ArrayDataset(address, batch_transform=transform, cache_bytes=CACHE_BYTES)
    sampler = surefeed.ChunkSampler(clips, seed=0)
    store, seconds, marks = clips._table.caches[0].store, 0.0, []
    with surefeed.DataLoader(clips, batch_size=32, sampler=sampler, num_workers=2, **options) as loader:
        for number, _ in enumerate(loader):  # a part of an epoch, to start the server and to weigh
            if number == 200:
                megabytes = measure.tree_megabytes()
                break
        decodes = int(store.head["decodes"])
        for _ in range(count):
            began = time.perf_counter()
            marks += [batch[:, 0, 0, :2].clone() for batch in loader]
            seconds += time.perf_counter() - began
    seen = (torch.stack(marks) * 255).round().long()
    counts = torch.bincount((seen[..., 0] * CHUNK + seen[..., 1]).flatten())
    assert torch.equal(counts, count * torch.bincount(torch.arange(len(clips)) % (_DISTINCT_CHUNKS * CHUNK)))
    mixed = float(np.mean([len(batch[:, 0].unique()) for batch in seen]))
    per_chunk = (int(store.head["decodes"]) - decodes) / (count * len(clips) / CHUNK)
    return count * len(clips) / seconds, per_chunk, mixed, megabytes
