"""The usual training recipe on JPEGs of two sizes, beside the fastest peers and the limit, which is decoding alone."""

import functools
import importlib.util
import io
import os
import tarfile
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

import surefeed
from surefeed._pictures import library, pixels

from . import measure, peers
from .workloads import Jpeg

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
SETS = {"500×375": ((500, 375), 3072, 64), "12 megapixels": ((4000, 3000), 96, 8)}  # size, files, batch size


def _write(root: Path, size: tuple[int, int], count: int) -> list[Path]:
    (folder := root / "class").mkdir()
    paths, sources = [folder / f"{number}.jpg" for number in range(count)], Jpeg().files[:4]
    for number, path in enumerate(paths):
        if number >= len(sources):
            os.link(paths[number % len(sources)], path)
        elif (picture := Image.open(io.BytesIO(sources[number]))).size == size:
            path.write_bytes(sources[number])
        else:  # with the noise of a camera's sensor, without which the file would be too small
            noise = np.random.default_rng(number).integers(-6, 7, (*size[::-1], 1), np.int16)
            Image.fromarray((np.array(picture.resize(size)) + noise).clip(0, 255).astype("u1")).save(path, quality=92)
    with tarfile.open(root / "all.tar", "w", dereference=True) as archive:
        for path in paths:
            archive.add(path, path.name)
    return paths


def _by_ffmpeg(size: tuple[int, int], path: str) -> torch.Tensor:
    import spdl.io
    from torchvision.transforms import RandomResizedCrop

    top, left, height, width = RandomResizedCrop.get_params(Image.new("1", size), (0.08, 1), (3 / 4, 4 / 3))
    steps = f"crop={width}:{height}:{left}:{top},scale=224:224:flags=bilinear,{'hflip,' * (top % 2)}format=rgb24"
    return spdl.io.to_torch(spdl.io.load_image(path, filter_desc=steps)).permute(2, 0, 1)


def _decode_only(paths: list[Path], size: tuple[int, int]) -> Iterator[list[int]]:
    decode = functools.partial(pixels.decode_jpeg, library.get().decoder, size=size, box=(0, 0, *size))
    with ThreadPoolExecutor(peers.WORKERS) as pool:
        yield list(pool.map(lambda path: len(decode(path.read_bytes())), paths))


def _loaders(root: Path, paths: list[Path], size: tuple[int, int], batch_size: int) -> dict[str, Callable[[], Any]]:
    """Each function gives an epoch's batches of pictures."""
    import torchvision
    from torchvision import transforms as v1
    from torchvision.transforms import v2

    def epoch(kind: Any, dataset: Any, workers: int = peers.WORKERS) -> Iterable[Any]:
        return (pictures for pictures, _ in kind(dataset, batch_size, shuffle=True, num_workers=workers))

    def by_spdl() -> Iterable[Any]:
        dataset = folder(loader=functools.partial(_by_ffmpeg, size), transform=v2.Compose(to_floats))
        dataset.batch_size = batch_size
        with peers.single_threaded():
            yield from (pictures for pictures, _ in peers.spdl_pipeline(dataset))

    def by_turboloader() -> Iterable[Any]:
        import turboloader

        options = {"image_size": 224, "output_format": "pytorch", "train_aug": True, "antialias": True, "shuffle": True}
        loader = turboloader.DataLoader(
            str(root / "all.tar"), batch_size, transform=turboloader.ImageNetNormalize(), **options
        )
        return (pictures for pictures, _ in loader)

    folder = functools.partial(torchvision.datasets.ImageFolder, root)
    moves = [v1.RandomResizedCrop(224), v1.RandomHorizontalFlip()]
    usual = folder(v1.Compose([*moves, v1.ToTensor(), v1.Normalize(MEAN, STD)]))
    to_floats = [v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, STD)]
    on_tensors = v2.Compose([v2.RandomResizedCrop(224), v2.RandomHorizontalFlip(), *to_floats])
    tensors = folder(on_tensors, loader=lambda path: torchvision.io.decode_jpeg(torchvision.io.read_file(path), "RGB"))
    found = {
        "torch": lambda: epoch(torch.utils.data.DataLoader, usual),
        "surefeed": lambda: epoch(surefeed.DataLoader, usual),
        "surefeed, no workers": lambda: epoch(surefeed.DataLoader, usual, 0),
        "torch, `decode_jpeg` and v2 on tensors": lambda: epoch(torch.utils.data.DataLoader, tensors),
        "SPDL, FFmpeg on 2 threads": by_spdl if importlib.util.find_spec("spdl") else None,
        "TurboLoader, from a tar file": by_turboloader if importlib.util.find_spec("turboloader") else None,
        "limit: decoding whole files on 2 threads": lambda: _decode_only(paths, size),
    }
    return {name: make for name, make in found.items() if make}


def _rate(make: Callable[[], Any], count: int) -> float:
    began = time.perf_counter()
    assert sum(map(len, make())) == count
    return count / (time.perf_counter() - began)


def run() -> Iterator[str]:
    if not importlib.util.find_spec("torchvision"):
        yield "Not measured: this run had no torchvision.\n"
        return
    while not library.get() and "being compiled" in library.summary():
        time.sleep(1)
    columns = []
    for size, count, batch_size in SETS.values():
        with tempfile.TemporaryDirectory() as root:
            loaders = _loaders(Path(root), _write(Path(root), size, count), size, batch_size)
            columns.append(
                measure.interleaved({n: functools.partial(_rate, make, count) for n, make in loaders.items()})
            )
    rows = [
        [name, *(cell for each in columns for cell in (each[name], f"{each[name].median / each['torch'].median:.1f}×"))]
        for name in columns[0]
    ]
    yield measure.table("Pictures/s", ["loader", *(cell for title in SETS for cell in (title, "÷ torch"))], rows)
