import os
import random
import signal
import threading

import numpy as np
import pytest
import torch
from PIL import Image
from support import Calling, assert_same, first_time, flat

from surefeed import DataLoader, LoaderWarning, cached
from surefeed._data.shared_memory import SharedFile


def test_values_are_equal_and_the_callers_own():
    table = np.arange(12).reshape(3, 4)
    frozen = np.frombuffer(b"abcd", "u1")
    value = {"row": table[1], "parts": (torch.arange(3.0), b"bytes", [table.T, frozen])}
    load = cached(lambda _: value, max_bytes=1e6)
    for _ in range(3):
        assert_same(found := load("a"), value)
        found["row"].fill(0), found["parts"][0].zero_(), found["parts"][2][1].fill(0)
    assert table[1, 0] == 4 and load.usage()[:2] == (2, 1)


@pytest.mark.parametrize(
    ("mode", "suffix"), [("RGB", "jpg"), ("L", "jpg"), ("P", "png"), ("RGBA", "png"), ("1", "png"), ("I;16", "tif")]
)
def test_pictures_are_equal_bit_for_bit(tmp_path, mode, suffix):
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 256, (9, 13, 3), dtype="u1"))
    (
        noise.quantize(7)
        if mode == "P"
        else noise.convert("L").convert(mode)
        if mode == "I;16"
        else noise.convert(mode)
    ).save(path := tmp_path / f"a.{suffix}")
    load = cached(Image.open, max_bytes=10**6)
    with Image.open(path) as expected:
        for _ in range(3):
            picture = load(path)
            assert (picture.mode, picture.size, picture.format) == (mode, expected.size, expected.format)
            assert (picture.tobytes(), picture.getpalette()) == (expected.tobytes(), expected.getpalette())
            picture.paste(0, (0, 0, 9, 9))


def test_keys_as_people_type_them():
    calls = []
    load = cached(lambda *given, **more: calls.append(given) or len(calls), max_bytes=10**5)
    same = [load(1, a=2, b=3), load(np.int64(1), b=3, a=2)]
    assert same + [load(key) for key in (1, 1.0, True, "1", b"1", (1,), np.ones(1))] == [1, *range(1, 9)]
    with pytest.raises(TypeError, match="can't tell one object"):
        load(object())


def test_all_workers_share_it_across_epochs_and_it_keeps_what_fits(Loader, cluster):
    if cluster:
        return  # each machine has its own
    load = cached(lambda index: np.full(10_000, index + 1000 * os.getpid()), max_bytes=500_000)
    loader = Loader(Calling(lambda index: load(index)[0], 10), shuffle=True, num_workers=2)
    first, second = (set(flat(loader)) for _ in range(2))
    stats = loader.stats()
    assert len(first & second) == stats.cache_hits == 6 and stats.cache_misses == 14
    assert 480_000 < stats.cache_bytes <= 500_000 and "6 hits" in str(stats)


@pytest.mark.parametrize("draw", [random.random, np.random.rand, lambda: torch.rand(1)])
def test_a_function_that_draws_is_refused(draw):
    for concurrency in (1, 2):
        with pytest.raises(RuntimeError, match="draws from a random generator"):
            list(DataLoader(Calling(cached(lambda _: draw(), max_bytes=10**5)), concurrency=concurrency))


def test_another_threads_draws_are_no_fault():
    def decode(index):
        (other := threading.Thread(target=random.random)).start(), other.join()
        return index

    assert flat(DataLoader(Calling(cached(decode, max_bytes=10**5)), concurrency=2)) == list(range(8))


def test_a_worker_that_is_killed_in_mid_write_leaves_no_torn_entry(tmp_path, monkeypatch):
    write = SharedFile.write

    def half(file, offset, parts):
        if first_time(tmp_path / "once"):
            write(file, offset, [b"".join(parts)[:5000]])
            os.kill(os.getpid(), signal.SIGKILL)
        return write(file, offset, parts)

    monkeypatch.setattr(SharedFile, "write", half)
    load = cached(lambda index: np.full(2000, index + 1), max_bytes=10**6)
    with pytest.warns(LoaderWarning, match="SIGKILL"):
        list(DataLoader(Calling(load), num_workers=2))
    assert all((load(index) == index + 1).all() for index in range(8)) and load.usage().hits >= 8


def test_a_function_that_draws_from_a_generator_of_its_own_is_refused():
    rng = np.random.default_rng(0)
    with pytest.raises(RuntimeError, match="draws from a random generator"):
        cached(lambda index: index + rng.random(), max_bytes=1 << 20)(0)
