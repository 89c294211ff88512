"""Streams that torch's workers read wrongly give each sample once, however they are written."""

import itertools
import logging
import os
import random
import time

import numpy as np
import pytest
import torch
from support import Sharded, flat, own_share
from torch.utils.data import ChainDataset, IterableDataset, get_worker_info

from surefeed import DataLoader, LoaderWarning
from surefeed._batches import digests
from surefeed._epoch import sharing


class From(IterableDataset):
    def __init__(self, function):
        self.function = function

    def __iter__(self):
        return iter(self.function())


def logged(rows):
    logging.debug("worker %d", get_worker_info().id)
    return rows


def buffered(rows):
    buffer = []
    for row in rows:
        buffer.append(row)
        if len(buffer) > 16:
            yield buffer.pop(random.randrange(len(buffer)))
    yield from buffer


def share(rows):
    info = get_worker_info()
    return itertools.islice(rows, info.id, None, info.num_workers)


def files(count, size):
    return [range(size * file, size * file + size) for file in np.random.permutation(count)]


def locally_noisy():
    rng = np.random.default_rng()
    for row in range(120):
        yield row, rng.random()


def seed_over_three_lines(worker):
    info = get_worker_info()
    seed = info.seed % 2**32 + worker
    np.random.seed(seed)


WRONG = {
    "in order": lambda: range(120),
    "logs": lambda: logged(range(120)),
    "shuffled": lambda: random.sample(range(120), 120),
    "shuffled, logs": lambda: logged(torch.randperm(120).tolist()),
    "unseeded": lambda: iter(np.random.default_rng().permutation(120).tolist()),
    "buffer": lambda: buffered(range(120)),
    "noise": lambda: ({"id": row, "x": torch.rand(3)} for row in range(120)),
    "local noise": locally_noisy,
    "process": lambda: ((row, os.getpid()) for row in range(120)),
    "shuffled noise": lambda: ((row, random.random()) for row in random.sample(range(120), 120)),
    "rows, then share": lambda: share(random.sample(range(120), 120)),
    "files, then share": lambda: (row for file in share(files(12, 10)) for row in file),
    "three files, then share": lambda: (row for file in share(files(3, 40)) for row in file),
    "share with noise": lambda: ((row, random.random()) for row in share(random.sample(range(120), 120))),
    "buffer, then share": lambda: share(buffered(range(120))),
}


def ids(batches):
    return [s["id"] if type(s) is dict else s[0] if type(s) is tuple else s for batch in batches for s in batch]


@pytest.mark.parametrize("options", [{}, {"persistent_workers": True}, {"seed": 1}], ids=str)
@pytest.mark.parametrize("name", WRONG)
def test_each_sample_comes_once(name, options):
    chance = random.Random(name + str(options))
    torch.manual_seed(0)
    options = options | {"num_workers": chance.choice([2, 3]), "batch_size": chance.choice([1, 7, 50])}
    with DataLoader(From(WRONG[name]), collate_fn=list, worker_init_fn=seed_over_three_lines, **options) as loader:
        for _ in range(3):
            assert sorted(ids(loader)) == list(range(120))


@pytest.mark.filterwarnings("ignore:This stream has no exact state")
@pytest.mark.parametrize("name", ["in order", "shuffled", "noise", "rows, then share", "files, then share"])
def test_a_resume_at_any_step_gives_the_rest(name):
    make = lambda: DataLoader(From(WRONG[name]), 20, collate_fn=list, num_workers=2, seed=3)
    loader, seen, states = make(), [], []
    for batch in loader:
        seen += ids([batch])
        states.append((len(seen), loader.state_dict()))
    for count, state in states:
        resumed = make()
        resumed.load_state_dict(state)
        assert ids(resumed) == seen[count:]


def test_fresh_workers_and_ray_are_cured_too(Loader):
    for name in ("shuffled", "rows, then share"):
        assert sorted(flat(Loader(From(WRONG[name]), 8, num_workers=2))) == list(range(120))


def test_long_streams_are_cured_without_being_read_to_their_end(monkeypatch):
    monkeypatch.setattr(sharing, "_AHEAD_SAMPLES", 4000)
    torch.manual_seed(0)
    for stream in lambda: torch.randperm(60_000).tolist(), lambda: (r for f in share(files(12, 30_000)) for r in f):
        rows = flat(DataLoader(From(stream), 500, num_workers=2))
        assert sorted(rows) == list(range(len(rows))) and len(rows) in (60_000, 360_000)


def test_samples_that_the_data_holds_twice_come_twice():
    rows = [*range(200), 0, 0, 7]
    assert sorted(flat(DataLoader(From(lambda: random.sample(rows, len(rows))), 16, num_workers=2))) == sorted(rows)


def test_one_copy_is_given_for_as_long_as_the_workers_agree():
    chain = ChainDataset([From(lambda: range(100, 140)), Sharded(int, 40)])
    assert sorted(flat(DataLoader(chain, 10, num_workers=2))) == [*range(40), *range(100, 140)]


@pytest.mark.parametrize("mark", [lambda place: place, lambda place: place % 4, lambda place: place == 0])
@pytest.mark.parametrize("workers", [2, 3])
def test_a_sample_that_carries_its_position_comes_once_from_a_stream_that_shuffles_first(mark, workers):
    def marked():
        for place, row in enumerate(share(random.sample(range(400), 400))):
            yield mark(place), row

    for seed in range(3):
        torch.manual_seed(seed)
        loader = DataLoader(From(marked), 16, num_workers=workers)
        assert sorted(flat(rows for _, rows in loader)) == list(range(400))


def unequal_clips():
    return list(itertools.starmap(range, itertools.pairwise([0, 40, 90, 150, 220, 300, 390, 490, 600])))


@pytest.mark.parametrize("in_order", [True, False])
@pytest.mark.parametrize("same_first_clip", [True, False])
def test_workers_that_begin_alike_by_chance_give_each_sample_once(same_first_clip, in_order):
    def frames():
        clips = unequal_clips()
        if same_first_clip:  # the generator is gone before the first sample, so nothing shows that the workers draw
            clips[1:] = random.Random().sample(clips[1:], 7)
        else:
            random.shuffle(clips)
        for clip in clips:
            yield from enumerate(clip)

    for seed in range(5):
        torch.manual_seed(seed)
        loader = DataLoader(From(frames), 4, num_workers=2, in_order=in_order)
        assert sorted(flat(rows for _, rows in loader)) == list(range(600))


def test_a_field_that_two_samples_have_in_common_does_not_stand_for_the_sample():
    def pairs():
        rows = (row for file in files(12, 10) for row in file)
        return ((row // 2, row) for row in share(rows))

    for seed in range(4):
        torch.manual_seed(seed)
        assert sorted(flat(rows for _, rows in DataLoader(From(pairs), 4, num_workers=3))) == list(range(120))


def test_workers_that_part_in_one_counter_and_not_in_another_give_each_sample_once():
    def numbered():
        frames = (frame for clip in random.sample(unequal_clips(), 8) for frame in enumerate(clip))
        return ((*frame, place) for place, frame in enumerate(frames))

    for seed in range(4):
        torch.manual_seed(seed)
        assert sorted(flat(rows for _, rows, _ in DataLoader(From(numbered), 4, num_workers=2))) == list(range(600))


def test_a_right_stream_with_a_counter_and_unequal_shares_is_left_alone():
    def numbered():
        rng, rows = random.Random(), list(share(range(153)))
        rng.shuffle(rows)
        for place, row in enumerate(rows):
            yield place, row, random.random()

    for batch_size in (1, 4, 16):
        loader = DataLoader(From(numbered), batch_size, num_workers=2)
        assert sorted(flat(rows for _, rows, _ in loader)) == list(range(153))


def test_out_of_order_the_batches_of_a_shuffled_stream_with_a_counter_come_from_one_worker():
    def numbered():
        for place, row in enumerate(random.sample(range(400), 400)):
            time.sleep(random.random() / 1000)
            yield place, row

    for seed in range(3):
        torch.manual_seed(seed)
        loader = DataLoader(From(numbered), 4, num_workers=3, in_order=False)
        assert sorted(flat(rows for _, rows in loader)) == list(range(400))


def test_a_late_overlap_gets_a_warning_and_torchs_samples():
    chain = ChainDataset([Sharded(int, 40), From(lambda: range(100, 200))])
    with pytest.warns(LoaderWarning, match="get_worker_info"):
        assert len(flat(DataLoader(chain, 10, num_workers=2))) == 240


def test_a_stream_that_starts_afresh_gets_one_warning():
    class Counting(IterableDataset):
        epoch = 0

        def __iter__(self):
            self.epoch += 1
            return (row + 100 * self.epoch for row in own_share(8))

    loader = DataLoader(Counting(), 2, num_workers=2)
    with pytest.warns(LoaderWarning, match="dataset.epoch.*persistent_workers") as warned:
        assert flat(loader) == flat(loader) == flat(loader)
    assert len(warned) == 1


def test_an_epoch_is_not_empty_because_no_share_fills_a_batch():
    assert sorted(flat(DataLoader(Sharded(int, 9), 4, num_workers=3, drop_last=True))) == [0, 1, 2, 3, 4, 5, 6, 7]
    assert len(flat(DataLoader(Sharded(int, 14), 4, num_workers=2, drop_last=True))) == 8


def test_a_samples_digests_do_not_depend_on_its_batch():
    from PIL import Image

    rows = [3, -1, 2**70, 0.5, "é", b"x", None, np.arange(4)[::2], torch.ones(2, dtype=torch.bfloat16), {"a": (1, 2)}]
    rows += [
        (1, "a"),
        [*range(40)],
        {4, 5},
        Image.new("L", (2, 2), 1),
        Image.new("L", (2, 2), 2),
        torch.eye(2).to_sparse(),
    ]
    alone = [digests.columns_of([row, row])[0][:8] for row in rows]
    assert digests.columns_of(rows)[0] == b"".join(alone) and len(set(alone)) == len(rows)
    assert digests.UNKNOWN not in digests.numbers(b"".join(alone))
    with open(os.devnull) as handle:
        assert digests.digest_of((1, handle)) == digests.UNKNOWN


@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize("way", ["each row twice", "one file twice", "worker_init_fn"])
def test_repeats_that_make_the_shares_equal_are_kept(way, persistent):
    rows = [row for row in range(100) for _ in range(2)]

    def set_share(_):
        info = get_worker_info()
        info.dataset.function = rows[info.id :: info.num_workers].copy

    def two_files():
        return itertools.chain.from_iterable(share([range(100), range(100)]))

    dataset = From(two_files if way == "one file twice" else lambda: share(rows))
    init = set_share if way == "worker_init_fn" else None
    loader = DataLoader(dataset, 8, num_workers=2, worker_init_fn=init, persistent_workers=persistent)
    assert [sorted(flat(loader)) for _ in range(2)] == [rows, rows]


def test_a_stream_that_only_logs_the_number_of_workers_gives_each_sample_once():
    def rows():
        logging.debug("one of %d workers", get_worker_info().num_workers)
        return range(100)

    loader = DataLoader(From(rows), 8, num_workers=2)
    assert [flat(loader) for _ in range(2)] == [list(range(100))] * 2


def test_a_cure_after_a_resume_does_not_repeat_a_share_that_was_handed_out_whole():
    loader, resumed = (
        DataLoader(From(lambda: share(np.random.permutation(12))), 4, num_workers=3, seed=1) for _ in "ab"
    )
    first = next(iter(loader)).tolist()
    resumed.load_state_dict(loader.state_dict())
    with pytest.warns(LoaderWarning, match="no exact state"):
        assert sorted(first + flat(resumed)) == list(range(12))


def test_a_replay_that_agrees_only_in_its_noise_gets_a_warning():
    def noisy(rows):
        return DataLoader(From(lambda: ((row, random.random()) for row in rows)), 4, seed=1)

    loader, resumed = noisy(range(40)), noisy(range(40)[::-1])
    next(iter(loader))
    resumed.load_state_dict(loader.state_dict())
    with pytest.warns(LoaderWarning) as given:
        next(iter(resumed))
    assert any("Some fields" in str(each.message) for each in given)
