import itertools
import json
import os
import random

import pytest
import torch
from support import first_time, flat, run, segfault, write

from surefeed import DataLoader, LoaderWarning, ShardStream


def read(shard):
    number, size = shard
    yield from range(1000 * number, 1000 * number + size)


def shards_of(*sizes):
    return list(enumerate(sizes))


def everything(shards):
    return sorted(sample for shard in shards for sample in read(shard))


def loaders(shards, replicas, workers, buffer, reader=read, **options):
    streams = [
        ShardStream(shards, reader, shuffle_buffer=buffer, rank=r, num_replicas=replicas) for r in range(replicas)
    ]
    return [DataLoader(stream, 3, num_workers=workers, **options) for stream in streams]


def stopped_after(loader, batches):
    iterator = iter(loader)
    seen = flat(itertools.islice(iterator, batches))
    return seen, json.loads(json.dumps(loader.state_dict()))


@pytest.mark.parametrize("seed", range(25))
def test_each_sample_comes_once_over_any_resumes(seed):
    chance = random.Random(seed)
    shards = shards_of(*(chance.choice([0, 1, 9, 60]) for _ in range(chance.choice([1, 2, 7, 20]))))
    seen, states, buffer = [], {}, chance.choice([0, 5, 40])
    for batches in (chance.randrange(6), chance.randrange(6), None):
        ranks = loaders(shards, chance.choice([1, 2, 3]), chance.choice([0, 0, 2, 3]), buffer)
        for loader in ranks:
            loader.load_state_dict(states)
        results = [stopped_after(loader, batches) for loader in ranks]
        seen += [sample for samples, _ in results for sample in samples]
        states = [state for _, state in results]
        if not all(state["started"] for state in states):
            break
    if any(state["started"] for state in states):
        ranks = loaders(shards, 1, 0, buffer)
        ranks[0].load_state_dict(states)
        seen += flat(ranks[0])
    assert sorted(seen) == everything(shards)


@pytest.mark.parametrize(("workers", "buffer"), [(0, 0), (0, 16), (2, 0), (2, 16)])
def test_a_resume_gives_the_same_batches_and_later_epochs(workers, buffer):
    def make():
        return loaders(shards_of(*[7, 30, 2] * 4), 2, workers, buffer)[1]

    whole, first, second = make(), make(), make()
    epochs = [flat(whole) for _ in range(3)]
    flat(first)
    seen, state = stopped_after(first, 9)
    second.load_state_dict(state)
    assert [seen + flat(second), flat(second)] == epochs[1:] and epochs[1] != epochs[2]
    third = make()
    third.load_state_dict(first.state_dict() | {})
    assert flat(third) == epochs[1][len(seen) :]


def test_a_resume_reads_only_the_open_shards():
    opened = []
    shards, reader = shards_of(*[20] * 200), lambda shard: opened.append(shard) or read(shard)
    _, state = stopped_after(loaders(shards, 1, 0, 32, reader)[0], 1200)
    (loader,) = loaders(shards, 1, 0, 32, reader)
    loader.load_state_dict(state)
    opened.clear()
    assert len({sample // 1000 for sample in flat(itertools.islice(loader, 4))}) > 1 and len(opened) <= 10


@pytest.mark.parametrize("kind", [DataLoader, torch.utils.data.DataLoader])
@pytest.mark.parametrize("persistent", [False, True])
def test_each_epoch_has_another_order_under_either_loader(kind, persistent):
    shards = shards_of(*[5] * 9)
    loader = kind(ShardStream(shards, read), 5, num_workers=2, persistent_workers=persistent)
    epochs = [flat(loader) for _ in range(3)]
    assert len(set(map(tuple, epochs))) == 3 and all(sorted(each) == everything(shards) for each in epochs)
    loader.dataset.set_epoch(1)
    assert flat(loader) == epochs[1]


@pytest.mark.long
def test_under_torchs_spawned_workers(tmp_path):
    script = """
    import surefeed, torch
    if __name__ == "__main__":
        stream = surefeed.ShardStream(range(9), range)
        loader = torch.utils.data.DataLoader(stream, None, num_workers=2, multiprocessing_context="spawn")
        first, second = list(loader), list(loader)
        assert first != second and sorted(first) == sorted(second) and len(first) == 36
    """
    run(write(tmp_path / "train.py", script))


def test_ranks_that_split_a_shard_see_one_order_of_it():
    ranks = loaders([(0, 50)], 3, 0, 0, lambda shard: random.sample(list(read(shard)), 50))
    assert sorted(sample for loader in ranks for sample in flat(loader)) == list(range(50))


def test_a_change_names_the_shard():
    shards = shards_of(30, 30)
    _, state = stopped_after(loaders(shards, 1, 0, 8)[0], 4)
    with pytest.raises(ValueError, match=r"\(2, 5\) is new"):
        loaders([*shards, (2, 5)], 1, 0, 8)[0].load_state_dict(state)
    for workers in (0, 2):
        (loader,) = loaders(shards, 1, workers, 8, lambda shard: reversed(list(read(shard))))
        loader.load_state_dict(state)
        with pytest.raises(ValueError, match=r"The shard \(., 30\) gives other samples"):
            flat(loader)


def test_other_ranks_need_every_state():
    _, state = stopped_after(loaders(shards_of(30, 30), 2, 0, 0)[0], 2)
    with pytest.raises(ValueError, match="all_gather_object"):
        loaders(shards_of(30, 30), 1, 0, 0)[0].load_state_dict(state)


def test_a_death_and_a_passing_failure_lose_nothing(Loader, tmp_path):
    def flaky(shard):
        for sample in read(shard):
            if sample == 2017 and first_time(tmp_path / "died"):
                segfault()
            if sample == 3011 and first_time(tmp_path / "reset"):
                raise ConnectionResetError
            yield sample

    shards = shards_of(*[30] * 6)
    loader = Loader(ShardStream(shards, flaky, shuffle_buffer=8), 3, num_workers=2, max_retries=1)
    with pytest.warns(LoaderWarning, match="SIGSEGV"):
        assert flat(loader) == flat(DataLoader(ShardStream(shards, read, shuffle_buffer=8), 3, num_workers=2))


def test_a_corrupt_shard_is_named_and_a_pattern_must_match(tmp_path):
    (tmp_path / "a.jsonl").write_text("1\n2\n")
    (tmp_path / "b.jsonl").write_text("3\n{\n")

    def lines(path):
        with open(path) as file:
            yield from map(json.loads, file)

    with pytest.raises(ValueError) as caught:
        list(DataLoader(ShardStream(tmp_path / "*.jsonl", lines), num_workers=1))
    assert f"{os.sep}b.jsonl, after 1 of its samples" in " ".join(caught.value.__notes__)
    with pytest.raises(FileNotFoundError, match="No file matches"):
        ShardStream(tmp_path / "*.parquet", lines)


def test_a_dataset_around_it_has_a_new_order_in_each_epoch():
    class Doubled(torch.utils.data.IterableDataset):
        inner = None

        def __iter__(self):
            return (2 * sample for sample in self.inner)

    dataset = Doubled()
    dataset.inner = ShardStream(shards := shards_of(*[4] * 9), read)
    loader = DataLoader(dataset, 2, num_workers=2)
    first, second = flat(loader), flat(loader)
    assert first != second and sorted(first) == sorted(second) == [2 * each for each in everything(shards)]
