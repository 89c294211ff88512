"""`torchrun many_ranks.py`, first with 3 ranks and then with 2, which go on from the checkpoints of the 3."""

import itertools
import os
import warnings

import pytest
import torch
import torch.distributed as dist
from support import Calling, Stateful, flat
from torch.utils import data

import surefeed
from surefeed._epoch import agreement

dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()


def everyones(value):
    dist.all_gather_object(found := [None] * world, value)
    return found


def sharded(size):
    return surefeed.DataLoader(
        range(60), size, sampler=data.DistributedSampler(range(60)), seed=0, num_workers=world - 2
    )


if world == 3:
    loader = sharded(2)
    seen = flat(everyones(flat(itertools.islice(loader, 4))))
    if rank == 0:
        torch.save([seen, loader.state_dict()], "three.pt")
    assert flat(everyones(list(surefeed.EvaluationSampler(range(10))))) == list(range(10))
    # A rank that dies is an error on the others.
    batches = iter(surefeed.DataLoader(range(9), uneven_ranks="stop"))
    next(batches), dist.barrier()
    if rank == 1:
        print("ok", flush=True)
        os._exit(0)
    with pytest.raises(RuntimeError, match="lost contact with another rank"):
        list(batches)
    print("ok", flush=True)
    os._exit(0)

seen, state = torch.load("three.pt")
(loader := sharded(3)).load_state_dict(state)
assert sorted(seen + flat(everyones(flat(loader)))) == list(range(60))

for seed, is_alike in ((0, True), (rank, False)):
    torch.manual_seed(seed)
    make = lambda: surefeed.DataLoader(range(40), 4, sampler=data.WeightedRandomSampler(torch.ones(40), 40), seed=1)
    batches, resumed = iter(loader := make()), make()
    head = next(batches).tolist()
    resumed.load_state_dict(everyones(loader.state_dict())[0])
    one, other = everyones(head)
    assert (one == other) == is_alike and [flat(resumed), flat(resumed)] == [flat(batches), flat(loader)]

with pytest.warns(surefeed.LoaderWarning, match="All 2 ranks get the same batches"):
    list(surefeed.DataLoader(range(8), shuffle=True, seed=0))


warnings.filterwarnings("ignore", "Another rank's data have ended")  # the shares below are uneven on purpose


def steps(loader, limit=None):
    found = []
    for batch in itertools.islice(loader, limit):
        dist.all_reduce(torch.ones(1))  # as the model's gradients are
        found.append(batch.tolist())
    return found


class Skipping(data.IterableDataset):
    def __iter__(self):
        return map(lambda index: 1 // (index != 2 * rank) * index, range(5 + 4 * rank))


for options in ({}, {"num_workers": 2}, {"num_workers": 1, "persistent_workers": True}):
    agreement._MOST_MESHED = 0 if "persistent_workers" in options else 16  # through gloo, as between machines
    make = lambda: surefeed.DataLoader(Stateful(int, 12 + 8 * rank), 2, uneven_ranks="stop", **options)  # noqa: B023
    whole, loader, resumed = steps(make()), make(), make()
    head = steps(loader, 2)
    resumed.load_state_dict(everyones(loader.state_dict())[rank])
    assert len(whole) == 6 and head + steps(resumed) == whole == steps(loader)
    if options == {"num_workers": 2}:
        assert loader.stats().batches_left == 4 * rank
    if rank == 0:
        assert len(list(itertools.islice(loader, 2))) == 2
    else:
        with pytest.raises(RuntimeError, match="Rank 0 has left its loop"):
            list(loader)
    dist.barrier()
with warnings.catch_warnings():
    warnings.filterwarnings("ignore", "Skipped sample")
    loader = surefeed.DataLoader(Skipping(), max_skipped_samples=1, uneven_ranks="stop")
    assert len(steps(loader)) == 4 and loader.stats().batches_left == 4 * rank
loader = surefeed.DataLoader(Calling(int, 3 + 2 * rank), uneven_ranks="stop")
assert len(steps(loader)) == 3 and loader.stats().batches_left == 2 * rank
dist.destroy_process_group()
print("ok")
