"""Two ranks save through torch.distributed.checkpoint. They resume, and then three ranks resume the shards."""

import itertools
import multiprocessing
import sys
import warnings

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from support import Stateful, flat

import surefeed

FOLDER, SIZES = sys.argv[1], [range(0, 30), range(30, 50), range(50, 90)]


def loaders():
    rank = dist.get_rank()
    return {
        "unseeded": surefeed.DataLoader(range(40), 4, shuffle=True),
        "stream": surefeed.DataLoader(Stateful(lambda index: 100 * rank + index, 40), 4, num_workers=2),
        "shards": surefeed.DataLoader(surefeed.ShardStream([0, 1, 2], SIZES.__getitem__, shuffle_buffer=5), 4),
    }


def work(rank, world, seen):
    warnings.simplefilter("error", surefeed.LoaderWarning)
    dist.init_process_group("gloo", f"file://{FOLDER}/store{world}", rank=rank, world_size=world)
    torch.manual_seed(rank)
    resumed = loaders()
    if world == 2:
        first = loaders()
        batches = {name: iter(loader) for name, loader in first.items()}
        heads = {name: flat(itertools.islice(each, 2 + rank)) for name, each in batches.items()}
        seen.put(heads["shards"])
        dcp.save(first, checkpoint_id=f"{FOLDER}/saved")
        dcp.load(resumed, checkpoint_id=f"{FOLDER}/saved")
        assert all(flat(resumed[name]) == flat(batches[name]) for name in first)
    else:
        dcp.load({"shards": resumed["shards"]}, checkpoint_id=f"{FOLDER}/saved")
        seen.put(flat(resumed["shards"]))
    dist.barrier()
    dist.destroy_process_group()


context = multiprocessing.get_context("fork")
seen = context.SimpleQueue()
for world in (2, 3):
    ranks = [context.Process(target=work, args=(rank, world, seen)) for rank in range(world)]
    [process.start() for process in ranks], [process.join() for process in ranks]
    assert not any(process.exitcode for process in ranks)
assert sorted(row for _ in range(5) for row in seen.get()) == list(range(90))
print("ok")
