"""Under `torchrun -m surefeed run`, with two gloo ranks."""

import warnings

import accelerate
import dask.array
import torch
import torch.distributed as dist
from support import Calling, Stateful, flat, noise
from torch.utils.data import DataLoader, DistributedSampler

import surefeed

dist.init_process_group("gloo")
rank = dist.get_rank()


def everyones(value):
    dist.all_gather_object(found := [None, None], value)
    return found


class Stock(DataLoader):
    """Gets torch's own workers back, below."""


def losses(kind):
    torch.manual_seed(0)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1).double())
    optimizer, found = torch.optim.SGD(model.parameters(), 0.001), []
    dataset = Calling(lambda index: noise(index) + dist.get_rank() * dist.get_world_size(), 16)
    loader = kind(dataset, 2, sampler=DistributedSampler(dataset), num_workers=2)
    for epoch in range(2):
        loader.sampler.set_epoch(epoch)
        for batch in loader:
            optimizer.zero_grad()
            (loss := model(batch).square().mean()).backward()
            optimizer.step()
            found.append(loss.item())
    return found


assert type(iter(DataLoader(range(1)))).__module__.startswith("surefeed")
Stock._get_iterator = surefeed._base.torch_internals.stock_iterator
with warnings.catch_warnings():
    warnings.filterwarnings("ignore", "Stock starts workers")
    assert losses(DataLoader) == losses(Stock)

with warnings.catch_warnings():
    warnings.filterwarnings("ignore", "All 2 ranks get the same batches")
    one, other = everyones(flat(surefeed.DataLoader(Calling(noise), shuffle=True, seed=0)))
assert one == other

bad = Calling(lambda index: 1 // (index not in (0, 2, 8, 10)) * index, 12)
with warnings.catch_warnings():
    warnings.filterwarnings("ignore", "Skipped sample")
    loader = surefeed.DataLoader(
        bad, 2, sampler=DistributedSampler(bad, shuffle=False), num_workers=1, max_skipped_samples=4
    )
    assert everyones([batch.tolist() for batch in loader]) == [[[4, 6]] * 3, [[1, 3], [5, 7], [9, 11]]]

with warnings.catch_warnings():
    warnings.filterwarnings("ignore", "Skipped sample")
    for order, expected in (([0, 2, 8, 10, 3, 4], [[3, 4]] * 3), ([0, 2], [[1]])):
        loader = surefeed.DataLoader(bad, 2, sampler=order, max_skipped_samples=4)
        assert [batch.tolist() for batch in loader] == expected

rows = surefeed.ArrayDataset(dask.array.arange(40, chunks=4))
accelerator = accelerate.Accelerator(cpu=True)
try:
    list(accelerator.prepare(DataLoader(rows, 4, sampler=surefeed.ChunkSampler(rows))))
    raise AssertionError("it was sharded twice")
except RuntimeError as error:
    assert "num_replicas=1" in str(error)
loader = accelerator.prepare(DataLoader(rows, 4, sampler=surefeed.ChunkSampler(rows, num_replicas=1)))
assert sorted(flat(everyones(flat(loader)))) == list(range(40))


def prepared(dataset, **options):
    accelerator = accelerate.Accelerator(cpu=True)
    return accelerator, accelerator.prepare(surefeed.DataLoader(dataset, 2, seed=0, num_workers=1, **options))


for dataset, options in ((Calling(noise, 24), {"shuffle": True}), (Stateful(noise, 24), {})):
    (accelerator, loader), whole = prepared(dataset, **options), []
    for batch in (batch for _ in range(3) for batch in loader):
        whole.append(batch.tolist())
        if len(whole) == 8:
            accelerator.save_state("saved")
            dist.barrier()
    accelerator, loader = prepared(dataset, **options)
    accelerator.load_state("saved")
    assert [batch.tolist() for _ in range(2) for batch in loader] == whole[8:] and len(whole) == 18
    assert sorted(row[0] for row in flat(flat(everyones(whole[:6])))) == list(range(24))
dist.barrier()
dist.destroy_process_group()
print("ok")
