import io
import multiprocessing
import os
import time

import numpy as np
import pytest
import torch
from support import Calling, assert_same

from surefeed import DataLoader


def picture(index):
    return torch.full((3, 100, 100), float(index)), index


def slabs_mapped():
    with open("/proc/self/maps") as maps:
        return maps.read().count("surefeed-slab")


def test_kept_batches_views_and_arrays_are_never_overwritten(Loader):
    kept = []
    with Loader(Calling(picture, 200), batch_size=2, num_workers=2, persistent_workers=True) as loader:
        for _ in range(2):
            for number, (pictures, _) in enumerate(loader):
                if number % 7 < 3:
                    kept.append((2 * number + 1, [pictures[1], pictures[1, 2, 5:], pictures.numpy()[1]][number % 7]))
    assert len(kept) == 88 and all((part == index).all() for index, part in kept)


def test_slabs_are_reused_and_a_label_pins_none():
    before = slabs_mapped()
    labels = [(labels, slabs_mapped() - before) for _, labels in DataLoader(Calling(picture, 200), 2, num_workers=2)]
    assert max(count for _, count in labels) <= 16 and slabs_mapped() <= before


def test_idle_slabs_are_given_back():
    sizes = Calling(lambda i: torch.zeros(1_000_000 if i < 8 else 1), 200)
    loader = DataLoader(sizes, num_workers=1, prefetch_factor=2)
    in_use = [loader.stats().shared_memory_bytes for _ in loader]
    assert in_use[7] > 4e6 > 1e6 > in_use[-1]


def test_batches_are_ordinary_tensors(Loader):
    for part in next(iter(Loader(Calling(picture), batch_size=2, num_workers=1))):
        part += 1
        torch.save(part, file := io.BytesIO())
        assert len(file.getvalue()) < part.nbytes * 1.3 + 2000
        assert torch.equal(part.clone(), part.share_memory_()) and part.is_shared()


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_keeps_its_batch_while_the_parent_goes_on():
    batches, (ours, theirs) = iter(DataLoader(Calling(picture, 60), num_workers=1)), multiprocessing.Pipe()
    batch = next(batches)[0]
    child = multiprocessing.get_context("fork").Process(
        target=lambda held: theirs.send([theirs.recv(), float(held.max())]), args=(batch,)
    )
    child.start()
    del batch
    assert sum(1 for _ in batches) == 59
    ours.send(None)
    assert ours.recv() == [None, 0.0]
    child.join()


def test_odd_things_arrive_as_they_left(Loader):
    base = torch.arange(200_000.0)
    things = [
        base[5:9],
        base[::2],
        base.view(400, 500).T,
        base[:6].expand(30_000, 6),
        torch.rand(2, 3, 80, 80).to(memory_format=torch.channels_last),
        torch.ones(3, requires_grad=True),
        torch.nn.Parameter(torch.ones(2)),
        np.arange(50_000).reshape(500, 100).T,
        np.array(["a", None], dtype=object),
        "x" * 300_000,
        [torch.full((10_000,), i) for i in range(40)],
        {1: torch.tensor(1.5)},
        [],
        None,
    ]
    arrived = list(Loader(things, batch_size=None, collate_fn=lambda thing: thing, num_workers=1))
    assert_same(arrived, things)
    assert arrived[4].is_contiguous(memory_format=torch.channels_last)


def test_a_batch_that_the_dataset_keeps_is_not_changed_by_the_loop():
    kept = []

    def collate(samples):
        kept.append(torch.utils.data.default_collate(samples))
        return kept[-1], float(kept[0].max())

    found = [most for _, most in DataLoader(Calling(lambda i: picture(i)[0], 30), collate_fn=collate, num_workers=1)]
    assert found == [0.0] * 30


def test_with_no_shared_memory_batches_take_the_slow_way():
    def forbid_large_files(_):
        import resource

        resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))

    loader = DataLoader(Calling(picture, 6), batch_size=2, num_workers=1, worker_init_fn=forbid_large_files)
    before = slabs_mapped()
    batches = list(loader)
    assert slabs_mapped() <= before
    assert_same(batches, list(DataLoader(Calling(picture, 6), batch_size=2)))


def test_huge_lists_of_indices_do_not_deadlock():
    loader = DataLoader(
        range(900_000), batch_size=300_000, num_workers=1, collate_fn=lambda some: time.sleep(0) or some
    )
    assert [batch[-1] for batch in loader] == [299_999, 599_999, 899_999]


def test_nothing_is_put_in_dev_shm():
    def mapped():
        with open("/proc/self/maps") as maps:
            return {line.split()[5] for line in maps if "/dev/shm/" in line}

    before = mapped()  # by other tests, and inherited

    def sample(index):
        return picture(index)[0], bool(mapped() - before), os.getpid()

    collate = lambda samples: torch.utils.data.default_collate(samples)
    batches = list(DataLoader(Calling(sample), batch_size=2, num_workers=1, collate_fn=collate))
    assert not any(used.any() for _, used, _ in batches) and batches[3][0][1].eq(7).all()


@pytest.mark.parametrize("width", [4, 40_000])
def test_a_dimension_of_size_one_keeps_its_stride(width):
    rows = [torch.ones(width, 1).T, torch.ones(3, width)[:1, :2], torch.ones(1, 4)[:, 2]]
    found = list(DataLoader(rows, None, num_workers=1))
    assert [(each.stride(), each.tolist()) for each in found] == [(each.stride(), each.tolist()) for each in rows]
