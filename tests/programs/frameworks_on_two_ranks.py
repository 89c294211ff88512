"""Run under torchrun with two ranks: streams and dispatchers as frameworks really use them."""

import contextlib
import random
import sys
import time

import accelerate
import pytest
import torch
import torch.distributed as dist

from surefeed import DataLoader, EvaluationSampler, LoaderWarning, ShardStream
from surefeed._position.validation import Gathering

folder = sys.argv[1]
dist.init_process_group("gloo")
rank = dist.get_rank()


class Shuffled(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(random.sample(range(48), 48))


class Counting(torch.utils.data.IterableDataset):
    at = 0

    def __init__(self, rank):
        self.rank = rank

    def __iter__(self):
        while self.at < 8:
            self.at += 1
            yield self.at - 1

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


class WithLargeState(Counting):
    def state_dict(self):
        return {"at": self.at, "buffer": bytes(100_000)}


def of_both(value):
    dist.all_gather_object(both := [None, None], value)
    return both


def flat(loader):
    return [sample for batch in loader for sample in batch.tolist()]


def prepared(dataset, dispatches, **options):
    settings = accelerate.DataLoaderConfiguration(dispatch_batches=dispatches)
    accelerator = accelerate.Accelerator(cpu=True, dataloader_config=settings)
    return accelerator, accelerator.prepare(DataLoader(dataset, 4, **options))


def shards():
    return ShardStream(range(6), lambda shard: range(8 * shard, 8 * shard + 8), shuffle_buffer=5)


for seed, are_alike in ((0, True), (rank, False)):
    accelerate.utils.set_seed(seed)
    first, second = of_both(flat(DataLoader(Shuffled(), 4, seed=0)))
    assert (first == second) == are_alike

for dispatches in (False, True):
    for dataset in (Shuffled(), shards()):
        assert sorted(sum(of_both(flat(prepared(dataset, dispatches, seed=0)[1])), [])) == list(range(48))  # noqa: RUF017
    (accelerator, loader), whole = prepared(shards(), dispatches, seed=0), []
    for batch in loader:
        whole += batch.tolist()
        if len(whole) == 8 and not rank:
            accelerator.save_state(f"{folder}/main only")
        if len(whole) == 12:
            time.sleep(rank / 2)
            accelerator.save_state(f"{folder}/all")
    dist.barrier()
    for name, seen in (("main only", 8), ("all", 12)):
        accelerator, loader = prepared(shards(), dispatches, seed=0)
        accelerator.load_state(f"{folder}/{name}")
        assert flat(loader) == whole[seen:], (dispatches, name)

# Rank 1 loads the state of rank 0. A worker does not send a large state with every batch.
for kind, workers in ((Counting, 0), (WithLargeState, 0), (WithLargeState, 1)):
    for own_rank, is_peer in ((0, True), (rank, not rank)):
        loader = DataLoader(kind(own_rank), 2, num_workers=workers)
        next(iter(loader))
        state, loader = of_both(loader.state_dict())[0], DataLoader(kind(own_rank), 2, num_workers=workers)
        if not is_peer:
            with pytest.raises(ValueError, match="its own rank"):
                loader.load_state_dict(state)
            continue
        with pytest.warns(LoaderWarning, match="the state of rank 0") if rank else contextlib.nullcontext():
            loader.load_state_dict(state)
        assert flat(loader) == list(range(2, 8))

with pytest.raises(RuntimeError, match="Accelerate is sharding a sampler"):
    list(prepared(range(48), False, sampler=EvaluationSampler(range(48)))[1])

# Both ranks save twice at one step, and rank 1 is late. Its second state must not pass for the next step's.
gathering = Gathering()
for batches, delays in ((1, (0, 0)), (1, (0, 0.2)), (2, (0.6, 1.2))):
    time.sleep(delays[rank])
    state = gathering.gather({"epoch": 0, "started": True, "batches": batches}, on_every_rank=False)
    assert rank or [each["batches"] for each in state["ranks"]] == [batches] * 2

uneven = ShardStream([3, 40], range)
assert len(set(of_both(len(flat(DataLoader(uneven, uneven_ranks="stop")))))) == 1
dist.destroy_process_group()
