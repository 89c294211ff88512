"""Train with a weighted sampler and MixUp on a folder of JPEGs, one of them corrupt and one greyscale.

With no argument it makes its own folder. `surefeed doctor --scan examples/dirty_images.py` lists the two.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from PIL import Image

import surefeed

BATCH = 8


def write_pictures(folder: Path) -> Path:
    random = np.random.default_rng(0)
    for number in range(96):
        label = int(number % 4 == 0)
        path = folder / ("dark", "light")[label] / f"{number}.jpg"
        path.parent.mkdir(exist_ok=True)
        Image.fromarray(random.integers(0, 128, (32, 32, 3), np.uint8) + 100 * label).save(path)
    (folder / "light" / "8.jpg").write_bytes(b"cut short by a failed download")
    Image.new("L", (32, 32)).save(folder / "light" / "12.jpg")
    return folder


class Pictures(torch.utils.data.Dataset):
    def __init__(self, folder: Path) -> None:
        self.paths = sorted(folder.glob("*/*.jpg"))
        names = sorted({path.parent.name for path in self.paths})
        self.labels = torch.tensor([names.index(path.parent.name) for path in self.paths])

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        with Image.open(self.paths[index]) as picture:
            return torch.from_numpy(np.array(picture.resize((32, 32)))) / 255, self.labels[index]


def train(folder: Path) -> None:
    torch.manual_seed(0)
    pictures = Pictures(folder)
    counts = pictures.labels.bincount()
    sampler = torch.utils.data.WeightedRandomSampler(1 / counts[pictures.labels], 3 * len(pictures))
    loader = surefeed.DataLoader(
        pictures,
        BATCH,
        sampler=sampler,
        drop_last=True,
        num_workers=2,
        seed=0,
        max_skipped_samples=5,
        refill_skipped=True,
    )
    model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(32 * 32 * 3, len(counts)))
    optimizer = torch.optim.SGD(model.parameters(), 0.002)
    for images, labels in loader:
        share, partners = torch.rand(()), torch.randperm(BATCH)  # MixUp counts on whole batches
        targets = torch.nn.functional.one_hot(labels, len(counts))
        mixed, targets = (share * each + (1 - share) * each[partners] for each in (images - 0.5, targets))
        optimizer.zero_grad()
        (loss := torch.nn.functional.cross_entropy(model(mixed), targets)).backward()
        optimizer.step()
    print(f"last loss {loss.item():.2f}")
    for sample, error in loader.stats().skipped:
        print(f"skipped sample {sample}: {error}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        train(Path(sys.argv[1]) if sys.argv[1:] else write_pictures(Path(scratch)))
