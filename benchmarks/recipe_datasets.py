"""Everyday datasets as their users write them. Each recipe also has a loop that makes whole batches by hand."""

import os
import struct
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torchvision import datasets, transforms
from torchvision.transforms import v2

from .workloads import Jpeg

MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
_random = np.random.default_rng(0)


class Recipe(NamedTuple):
    dataset: Any
    batch_size: int
    by_hand: Callable[[torch.Tensor], Any] | None  # from a batch's indices to a batch like the loader's
    epochs: int = 1
    workers: int = 0
    collate_fn: Any = None


class _Sized:
    def __len__(self) -> int:
        return self.length  # type: ignore[attr-defined]


def _floats(pixels: torch.Tensor) -> torch.Tensor:
    channels = pixels.shape[1]
    mean, std = (torch.tensor(each[:channels]).view(-1, 1, 1) for each in (MEAN, STD))
    return pixels.float().div_(255).sub_(mean).div_(std)


def _cropped(pixels: torch.Tensor, size: int) -> torch.Tensor:
    """Take a random square of each picture, and flip half of them."""
    places = pixels.unfold(1, size, 1).unfold(2, size, 1)
    tops, lefts = torch.randint(places.shape[1], (2, len(pixels)))
    squares, flips = places[torch.arange(len(pixels)), tops, lefts], torch.rand(len(pixels)) < 0.5
    squares[flips] = squares[flips].flip(3)
    return squares.contiguous()


def table(_: Path) -> Recipe:
    x, y = torch.randn(300_000, 64), torch.randint(10, (300_000,))
    part = torch.utils.data.random_split(torch.utils.data.TensorDataset(x, y), [0.9, 0.1])[0]
    kept = torch.tensor(part.indices)
    return Recipe(part, 512, lambda at: (x[kept[at]], y[kept[at]]), 3)


def own_rows(_: Path) -> Recipe:
    class Rows(_Sized):
        length = 150_000
        x, y = _random.normal(size=(length, 32)), _random.integers(10, size=length)

        def __getitem__(self, index: int) -> Any:
            return torch.tensor(self.x[index], dtype=torch.float32), torch.tensor(self.y[index]).long()

    x, y = torch.from_numpy(Rows.x), torch.from_numpy(Rows.y)
    return Recipe(Rows(), 256, lambda at: (x[at].float(), y[at]), 2)


def frame(_: Path) -> Recipe:
    import pandas

    class Frame(_Sized):
        length = 20_000
        table = pandas.DataFrame(_random.normal(size=(length, 13)), columns=[*"abcdefghijkl", "target"])

        def __getitem__(self, index: int) -> Any:
            row = self.table.iloc[index]
            return torch.tensor(row.values[:-1], dtype=torch.float32), row["target"]

    values = torch.tensor(Frame.table.to_numpy())
    return Recipe(Frame(), 128, lambda at: (values[at, :-1].float(), values[at, -1]), 3)


def tokens(folder: Path) -> Recipe:
    class Tokens(_Sized):
        data, block = np.memmap(folder / "tokens.bin", np.uint16, "r"), 128
        length = len(data) - block - 1

        def __getitem__(self, index: int) -> Any:
            chunk = torch.from_numpy(self.data[index : index + self.block + 1].astype(np.int64))
            return {"input_ids": chunk[:-1], "labels": chunk[1:]}

    windows = np.lib.stride_tricks.sliding_window_view(Tokens.data, 129)

    def by_hand(at: torch.Tensor) -> Any:
        chunks = torch.from_numpy(windows[at.numpy()].astype(np.int64))
        return chunks[:, :-1].contiguous(), chunks[:, 1:].contiguous()

    return Recipe(Tokens(), 64, by_hand)


def mnist(folder: Path) -> Recipe:
    digits = datasets.MNIST(
        folder, transform=transforms.Compose([transforms.ToTensor(), transforms.Normalize(0.13, 0.3)])
    )
    return Recipe(digits, 64, lambda at: (_floats(digits.data[at, None]), digits.targets[at]))


def cifar(_: Path) -> Recipe:
    pictures = object.__new__(datasets.CIFAR10)  # its constructor would check the sums of the real files
    pictures.data, pictures.targets = _random.integers(256, size=(50_000, 32, 32, 3), dtype="u1"), [*range(10)] * 5000
    moves = transforms.RandomCrop(32, padding=4), transforms.RandomHorizontalFlip()
    pictures.transform = transforms.Compose([*moves, transforms.ToTensor(), transforms.Normalize(MEAN, STD)])
    pictures.target_transform, pixels = None, torch.from_numpy(pictures.data)
    return Recipe(
        pictures, 128, lambda at: _floats(_cropped(torch.nn.functional.pad(pixels[at], (0, 0, 4, 4, 4, 4)), 32)), 1, 2
    )


def own_pictures(_: Path) -> Recipe:
    moves = v2.RandomCrop(56), v2.RandomHorizontalFlip()

    class Pictures(_Sized):
        length = 20_000
        pixels = _random.integers(256, size=(length, 64, 64, 3), dtype="u1")
        transform = v2.Compose([v2.ToImage(), *moves, v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, STD)])

        def __getitem__(self, index: int) -> Any:
            return {"image": self.transform(Image.fromarray(self.pixels[index])), "label": index % 7}

    pixels = torch.from_numpy(Pictures.pixels)
    return Recipe(Pictures(), 128, lambda at: _floats(_cropped(pixels[at], 56)), 1, 2)


def _photographs(folder: Path, *moves: Any) -> Recipe:
    steps = transforms.Compose([*moves, transforms.ToTensor(), transforms.Normalize(MEAN, STD)])
    return Recipe(datasets.ImageFolder(folder / "photographs", steps), 64, None, 1, 2)


def imagenet(folder: Path) -> Recipe:
    return _photographs(folder, transforms.RandomResizedCrop(224), transforms.RandomHorizontalFlip())


def imagenet_eval(folder: Path) -> Recipe:
    return _photographs(folder, transforms.Resize(256), transforms.CenterCrop(224))


RECIPES = {
    each.__name__: each
    for each in (table, own_rows, frame, tokens, mnist, cifar, own_pictures, imagenet, imagenet_eval)
}


def write_files(folder: Path, photographs: int = 2048) -> None:
    _random.integers(50_000, size=200_000, dtype="u2").tofile(folder / "tokens.bin")
    (raw := folder / "MNIST" / "raw").mkdir(parents=True)
    for part, count in (("train", 60_000), ("t10k", 1)):
        pixels = struct.pack(">4I", 2051, count, 28, 28) + _random.bytes(count * 28 * 28)
        (raw / f"{part}-images-idx3-ubyte").write_bytes(pixels)
        (raw / f"{part}-labels-idx1-ubyte").write_bytes(struct.pack(">2I", 2049, count) + bytes(count))
    (inner := folder / "photographs" / "class").mkdir(parents=True)
    files = Jpeg().files
    for number in range(photographs):
        if number < len(files):
            (inner / f"{number}.jpg").write_bytes(files[number])
        else:
            os.link(inner / f"{number % len(files)}.jpg", inner / f"{number}.jpg")
