import ctypes
import platform
import shutil
import subprocess

import numpy as np
import pytest
import torch
from support import Calling, assert_same

from surefeed import DataLoader, default_collate
from surefeed._base import memory, streaming

on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="elsewhere memmove copies")


@on_x86
def test_it_copies_exactly_its_bytes_at_every_alignment_and_size():
    source = np.random.default_rng(0).integers(1, 256, 1024, "u1")
    for size in range(300):
        copy = streaming.copier(streaming.BATCH_BYTES, size)
        assert (copy is ctypes.memmove) == (size < 128)
        for offset in range(64):
            target = np.zeros(512, "u1")
            copy(memory.address_of(target) + offset, memory.address_of(source) + size % 17, size)
            assert target.tobytes() == bytes(offset) + source[size % 17 :][:size].tobytes() + bytes(512 - offset - size)


@on_x86
@pytest.mark.skipif(not (shutil.which("as") and shutil.which("objcopy")), reason="it needs binutils")
def test_its_bytes_are_the_instructions_beside_them(tmp_path):
    text = "\n".join([".intel_syntax noprefix", *(line for _, line in streaming._X86_64), ""])
    subprocess.run(["as", "-o", "copy.o"], input=text, text=True, cwd=tmp_path, check=True)
    subprocess.run(["objcopy", "-O", "binary", "-j", ".text", "copy.o", "copy.bin"], cwd=tmp_path, check=True)
    assert (tmp_path / "copy.bin").read_bytes() == bytes.fromhex("".join(code for code, _ in streaming._X86_64))


def unusual_parts(index):
    values = torch.arange(2 * 40_001, dtype=torch.float32) + index
    pairs = torch.view_as_complex(values.view(-1, 2))
    return {
        "plain": values[1:],
        "array": values.numpy()[3:],
        "medium": values[:5_001],
        "strided": values[::2] if index % 2 else values[:40_001],
        "conjugate": pairs.conj() if index % 3 else pairs,
        "zeros": torch._efficientzerotensor(40_001) if index == 5 else values[:40_001],
    }


@pytest.mark.parametrize("collate_fn", [None, lambda samples: default_collate(samples), lambda s: torch.ones(1 << 20)])
def test_large_batches_are_those_of_torch(collate_fn):
    dataset = Calling(unusual_parts, 256)
    expected = torch.utils.data.DataLoader(dataset, 128, collate_fn=collate_fn)
    assert_same(list(DataLoader(dataset, 128, num_workers=1, collate_fn=collate_fn)), list(expected))
