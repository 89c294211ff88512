"""Under `surefeed run`: loaders that start their workers in ways of their own."""

import itertools
import warnings

import torch
from fastai.data.load import DataLoader as FastLoader
from support import Calling, Stateful, flat

from surefeed._base import processes

served = Calling(lambda index: index * bool(processes.current_worker()), 12)
assert sorted(flat(FastLoader(served, bs=2, num_workers=2, shuffle=True))) == list(range(12))

from torchdata.stateful_dataloader import StatefulDataLoader  # noqa: E402

for dataset, options in ((served, {"shuffle": True}), (Stateful(served.function, 12), {})):
    loader, resumed = (StatefulDataLoader(dataset, 2, num_workers=2, **options) for _ in range(2))
    batches = iter(loader)
    head = flat(itertools.islice(batches, 2))
    resumed.load_state_dict(loader.state_dict())
    rest = flat(resumed)
    assert rest == flat(batches) and sorted(head + rest) == sorted(flat(resumed)) == list(range(12))


class OwnIterator(torch.utils.data.dataloader._MultiProcessingDataLoaderIter):
    pass


with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    assert flat(OwnIterator(torch.utils.data.DataLoader(range(3), num_workers=1))) == [0, 1, 2]
print("ok")
