"""Even shares, seeking, transforms, and states that are damaged or whose shards have moved."""

import copy
import random

import pytest
import torch
from support import flat

from surefeed import DataLoader, ShardStream


def numbered(shard):
    number, size = shard
    return [10_000 * number + row for row in range(size)]


@pytest.mark.parametrize("seed", range(20))
def test_shares_are_even_and_complete(seed):
    chance = random.Random(seed)
    sizes = [chance.choice([5, 60, 300, 4000]) + chance.randrange(50) for _ in range(chance.randint(2, 30))]
    shards, replicas = list(enumerate(sizes)), chance.randint(2, 5)
    streams = [
        ShardStream(shards, numbered, sizes=sizes, seed=seed, rank=n, num_replicas=replicas) for n in range(replicas)
    ]
    for _ in range(2):
        shares = [list(stream) for stream in streams]
        assert sorted(flat(shares)) == flat(map(numbered, shards))
        assert max(map(len, shares)) - min(map(len, shares)) <= 0.02 * sum(sizes) / replicas + len(sizes)


@pytest.mark.parametrize("buffer", [0, 40])
def test_uneven_shards_resume_on_other_ranks_from_where_they_were(buffer):
    sizes, starts, made = [900, 30, 200, 7], [], []

    def read(shard, start=0):
        starts.append(start)
        return numbered(shard)[start:]

    def loader(rank, replicas):
        options = {"sizes": sizes, "shuffle_buffer": buffer, "rank": rank, "num_replicas": replicas}
        return DataLoader(
            ShardStream(list(enumerate(sizes)), read, transform=lambda x: made.append(x) or x, **options), 10
        )

    first = [loader(rank, 2) for rank in range(2)]
    running = [iter(each) for each in first]
    seen = flat(next(batches) for batches in running for _ in range(45))
    states, rests = [each.state_dict() for each in first], [flat(batches) for batches in running]
    for replicas in (2, 3):
        starts.clear(), made.clear()
        resumed = [loader(rank, replicas) for rank in range(replicas)]
        for each in resumed:
            each.load_state_dict(states)
        found = [flat(each) for each in resumed]
        assert sorted(seen + flat(found)) == flat(map(numbered, enumerate(sizes)))
        assert (found == rests or replicas == 3) and made == flat(found) and max(starts) > 300


def test_paths_in_no_order_in_another_folder(tmp_path):
    def loader(folder, order):
        (tmp_path / folder).mkdir()
        for number in range(12):
            (tmp_path / folder / f"{number:02}.txt").write_text(" ".join(map(str, range(5 * number, 5 * number + 5))))
        shards = order(tmp_path / folder)
        return DataLoader(ShardStream(shards, lambda path: map(int, open(path).read().split()), shuffle=False), 4)

    assert flat(loader("a", lambda folder: folder.glob("*.txt"))) == list(range(60))
    assert flat(loader("b", lambda folder: f"{folder}/{{00..11}}.txt")) == list(range(60))
    unsorted = loader("c", lambda folder: sorted(folder.iterdir(), reverse=True))
    batches, resumed = iter(unsorted), loader("d", lambda folder: folder.glob("*.txt"))
    next(batches)
    resumed.load_state_dict(unsorted.state_dict())
    assert flat(resumed) == flat(batches)


def test_a_column_of_one_row_is_a_sample():
    stream = ShardStream([1], lambda _: [torch.arange(5.0).reshape(1, 5)[:, 2], torch.ones(0, 5)[:, 0]])
    assert [each.tolist() for each in stream] == [[2.0], []]


@pytest.mark.parametrize(
    "damage", [{"pass": 1}, {"begun": 9}, {"given": 99}, {"blocks": 7}, {"runs": [[3, 0, 1]]}, {"read": 1}]
)
def test_a_damaged_state_is_refused_as_it_is_loaded(damage):
    loader = DataLoader(ShardStream([50, 60], range, shuffle_buffer=8), 4)
    next(iter(loader))
    state = copy.deepcopy(loader.state_dict())
    state["details"][0]["workers"][0]["state"][1].update(damage)
    with pytest.raises(ValueError, match="damaged"):
        loader.load_state_dict(state)
