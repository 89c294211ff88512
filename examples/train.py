"""Train a small model from a TensorStore array that is open in the training process.

With torch's loader, the first worker would crash. Here only the import differs.
"""

import tempfile

import numpy as np
import tensorstore
import torch
from tqdm import tqdm

from surefeed import DataLoader

COUNT, SIDE, CLASSES = 4096, 16, 4


def make_pictures(folder):
    """Noise, with a brighter band whose place is the picture's class."""
    random = np.random.default_rng(0)
    labels = random.integers(CLASSES, size=COUNT)
    bands = np.arange(SIDE) * CLASSES // SIDE == labels[:, None]
    pictures = random.normal(size=(COUNT, SIDE, SIDE)) + 0.4 * bands[:, :, None]
    spec = {"driver": "zarr3", "kvstore": {"driver": "file", "path": folder}}
    chunks = tensorstore.ChunkLayout(chunk_shape=(16, SIDE, SIDE))
    store = tensorstore.open(spec, create=True, dtype="float32", shape=pictures.shape, chunk_layout=chunks).result()
    store[:] = pictures.astype("float32")
    return store, labels


class Pictures(torch.utils.data.Dataset):
    def __init__(self, store, labels):
        self.store, self.labels = store, labels

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        return self.store[index].read().result(), self.labels[index]


with tempfile.TemporaryDirectory() as folder:
    loader = DataLoader(Pictures(*make_pictures(folder)), batch_size=64, shuffle=True, num_workers=2)
    model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(SIDE * SIDE, CLASSES))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    for epoch in range(3):
        right = 0
        for pictures, labels in tqdm(loader, desc=f"epoch {epoch}"):
            scores = model(pictures)
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(scores, labels).backward()
            optimizer.step()
            right += int((scores.argmax(1) == labels).sum())
        print(f"training accuracy {right / COUNT:.0%}")
    print(loader.stats())
