"""Readers of video, reads and slides that the script has used: right data as they are, and workers with PerWorker."""

import warnings

import cv2
import numba
import numpy as np
import openslide
import pysam
import tifffile
import torch
from support import Calling, assert_same

import surefeed

import decord  # isort: skip  # it must come after torch

noise = np.random.default_rng(0)
video = cv2.VideoWriter("clip.mp4", cv2.VideoWriter_fourcc(*"mp4v"), 10, (64, 48))
for frame in noise.integers(0, 255, (32, 48, 64, 3), dtype="u1"):
    video.write(frame)
video.release()
with pysam.AlignmentFile("reads.bam", "wb", header={"SQ": [{"SN": "c", "LN": 99_000}]}) as file:
    for number in range(4000):
        read = pysam.AlignedSegment()
        read.query_name, read.query_sequence = f"r{number}", "".join(noise.choice(list("ACGT"), 40))
        read.reference_id, read.reference_start, read.cigarstring = 0, 20 * number, "40M"
        file.write(read)
pysam.index("reads.bam")
tifffile.imwrite("slide.tif", noise.integers(0, 255, (512, 512, 3), dtype="u1"), tile=(64, 64), photometric="rgb")

READERS = [
    (decord.VideoReader, "clip.mp4", {}, lambda clip, i: clip[i * 5 % 32].asnumpy()),
    (pysam.AlignmentFile, "reads.bam", {"threads": 2}, lambda bam, i: bam.count("c", i * 4001, i * 4001 + 20 * i)),
    (openslide.OpenSlide, "slide.tif", {}, lambda slide, i: np.array(slide.read_region((i * 20, i), 0, (32, 32)))),
]


class Samples(Calling):
    def __getitem__(self, index):
        return self.function(self.reader, index)


def load(dataset, **options):
    loader = surefeed.DataLoader(dataset, 4, **options)
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always", surefeed.LoaderWarning)
        batches = list(loader)
    return (
        batches,
        loader.stats().start_method,
        [str(each.message) for each in said if "surefeed" in str(each.category)],
    )


for kind, path, options, sample in READERS:
    dataset = Samples(sample, 16)
    dataset.reader = kind(path, **options)
    expected, _, _ = load(dataset)
    batches, method, said = load(dataset, num_workers=2)
    assert_same(batches, expected)
    if kind is openslide.OpenSlide:
        assert (method, said) == ("fork", [])
    else:
        cure = f"set dataset.reader to surefeed.PerWorker({kind.__module__.partition('.')[0]}.{kind.__name__}, ...)"
        assert method == "none" and len(said) == 1 and cure in said[0], said
    dataset.reader = surefeed.PerWorker(kind, path, **options)
    assert torch.equal(torch.as_tensor(dataset[0]), expected[0][0])
    for concurrency in (1, 3):
        batches, method, said = load(dataset, num_workers=2, concurrency=concurrency)
        assert_same(batches, expected)
        assert method in ("fork", "fresh") and not said, (method, said)


@numba.njit(parallel=True)
def doubled(values):
    found = np.empty_like(values)
    for at in numba.prange(len(values)):
        found[at] = 2 * values[at]
    return found


kernel = Calling(lambda index: doubled(np.arange(100) + index))
assert_same(load(kernel)[0], load(kernel, num_workers=2)[0])
print("ok")
