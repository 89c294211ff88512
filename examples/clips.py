"""Shuffled video clips from Zarr, as (inputs, targets): each clip's first and last ten frames.

Pass the path of an array of shape (clips, 20, 64, 64), or nothing to try it on a small one.
"""

import sys
import tempfile

import numpy as np
import zarr
from tqdm import tqdm

import surefeed


def split(clips):
    return clips[:, :10].float().div_(255), clips[:, 10:].float().div_(255)


with tempfile.TemporaryDirectory() as folder:
    if len(sys.argv) == 1:
        values = np.random.default_rng(0).integers(0, 256, (512, 20, 64, 64), "uint8")
        zarr.create_array(folder, data=values, chunks=(64, 20, 64, 64))
    clips = surefeed.ArrayDataset(sys.argv[1] if len(sys.argv) > 1 else folder, batch_transform=split)
    loader = surefeed.DataLoader(clips, batch_size=32, sampler=surefeed.ChunkSampler(clips, seed=0), num_workers=2)
    shapes = [(tuple(inputs.shape), tuple(targets.shape)) for inputs, targets in tqdm(loader)]
    print(f"{len(shapes)} batches of inputs {shapes[0][0]} and targets {shapes[0][1]}")
    print(loader.stats())
