"""The datasets that every loader gets. Each sample holds its index, so that its values can be checked."""

import io
import time
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils.data import default_collate


class Workload(torch.utils.data.Dataset):
    batch_size = 32
    length = 2_000_000

    def __len__(self) -> int:
        return self.length

    def indices_of(self, batch: Any) -> torch.Tensor:
        return batch[1]

    def check(self, batch: Any, thorough: bool) -> int:
        indices = self.indices_of(batch)
        if thorough:
            torch.testing.assert_close(batch, default_collate([self[i] for i in indices.tolist()]), rtol=0, atol=0)
        return indices.shape[0]


class Rows(Workload):
    length = 40_000_000

    def __init__(self) -> None:
        self.rows = torch.rand(4096, 32, generator=torch.Generator().manual_seed(0))

    def __getitem__(self, index: int) -> Any:
        return self.rows[index % 4096], index


class Fields(Rows):
    batch_size = 16
    names = [f"field{i}" for i in range(12)]

    def __getitem__(self, index: int) -> Any:
        return {name: self.rows[(index + i) % 4096] for i, name in enumerate(self.names)} | {"index": index}

    def indices_of(self, batch: Any) -> torch.Tensor:
        return batch["index"]


class Large(Workload):
    batch_size = 64

    def __getitem__(self, index: int) -> Any:
        return torch.full((3, 224, 224), float(index)), index


class Jpeg(Workload):
    length = 200_000

    def __init__(self) -> None:
        self.files, random = [], np.random.default_rng(0)
        for _ in range(16):  # smooth shapes with some grain, about as large as a photograph's file
            smooth = Image.fromarray(random.integers(0, 256, (12, 16, 3), dtype="u1")).resize((500, 375), Image.BICUBIC)
            pixels = np.clip(np.asarray(smooth) + random.normal(0, 10, (375, 500, 3)), 0, 255).astype("u1")
            Image.fromarray(pixels).save(file := io.BytesIO(), "JPEG", quality=90)
            self.files.append(file.getvalue())

    def __getitem__(self, index: int) -> Any:
        picture = Image.open(io.BytesIO(self.files[index % 16])).convert("RGB").resize((224, 224), Image.BILINEAR)
        return torch.from_numpy(np.array(picture)).permute(2, 0, 1).contiguous().float().div_(255), index


class Sleeping(Workload):
    def __getitem__(self, index: int) -> Any:
        time.sleep(0.010)
        return float(index), index

    def check(self, batch: Any, thorough: bool) -> int:
        assert torch.equal(batch[0].long(), batch[1])
        return len(batch[1])


MAIN = {"rows": Rows, "fields": Fields, "large": Large, "jpeg": Jpeg}
