"""The datasets of the whole jobs. A sample ends with its index, so that each batch can be checked."""

import time
from typing import Any

import numpy as np
import torch
from PIL import Image


class Job(torch.utils.data.Dataset):
    batch_size, workers, epochs, length = 64, 2, 5, 0
    steps: int | None = None  # after which an epoch is cut short
    step_seconds = 0.0

    def __len__(self) -> int:
        return self.length

    def value(self, index: int) -> Any:
        raise NotImplementedError

    def __getitem__(self, index: int) -> Any:
        return self.value(index), index


class Tiny(Job):
    batch_size, epochs, length = 8, 1, 64

    def value(self, index: int) -> Any:
        return torch.full((4,), float(index))


class Digits(Job):
    epochs, length = 3, 60_000

    def __init__(self) -> None:
        self.pictures = torch.randint(256, (self.length, 28, 28), dtype=torch.uint8)

    def value(self, index: int) -> Any:
        pixels = np.array(Image.fromarray(self.pictures[index].numpy()))
        return torch.from_numpy(pixels)[None].float().div(255).sub(0.13).div(0.31)


class Array(Job):
    batch_size, length = 256, 100_000

    def __init__(self) -> None:
        self.rows = np.arange(self.length * 5000, dtype="f4").reshape(self.length, 5000)

    def value(self, index: int) -> Any:
        return self.rows[index]


class Paths(Job):
    steps, length = 200, 1_281_167

    def __init__(self) -> None:
        self.files = [(f"train/n{i % 1000:08}/n{i % 1000:08}_{i}.JPEG", i % 1000) for i in range(self.length)]

    def value(self, index: int) -> Any:
        path, label = self.files[index]
        return torch.tensor([len(path), label])


class Annotations(Job):
    batch_size, workers, epochs, length = 256, 8, 2, 60_000

    def __init__(self, keep: Any = list) -> None:
        self.records = keep({"file_name": f"{i:012}.jpg", "boxes": self._boxes(i)} for i in range(self.length))

    @staticmethod
    def _boxes(index: int) -> list[Any]:
        outlines = [[float(index + box + point) for point in range(24)] for box in range(7)]
        return [{"bbox": o[:4], "category_id": n, "segmentation": [o], "iscrowd": 0} for n, o in enumerate(outlines)]

    def value(self, index: int) -> Any:
        return torch.tensor([box["bbox"] + box["segmentation"][0] for box in self.records[index]["boxes"]])


class Tensors(Job):
    length = 100_000

    def __init__(self) -> None:
        self.tensors = [torch.full((64,), i) for i in range(self.length)]

    def value(self, index: int) -> Any:
        return self.tensors[index]


class Uneven(Job):
    batch_size, epochs, length = 8, 2, 2400

    def value(self, index: int) -> Any:
        time.sleep(0.2 if index % 100 == 37 else 0.002)
        return torch.tensor([index])


class Short(Job):
    batch_size, epochs, length, step_seconds = 16, 20, 96, 0.05

    def value(self, index: int) -> Any:
        time.sleep(0.005)
        return torch.tensor([index])


JOBS = {kind.__name__.lower(): kind for kind in Job.__subclasses__()}
